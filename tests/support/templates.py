"""Small chat templates, each with the habits of a family of real ones."""

from support import models

_CALLS = (
    "{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"


def _turns(body, end="<|end|>\n", prompt=_PROMPT):
    return f"{{% for m in messages %}}<|start|>{{{{ m.role }}}}\n{body}{end}{{% endfor %}}{prompt}"


PLAIN = models.TEMPLATE
TOOLS = _turns("{{ m.content or '' }}" + _CALLS)
# Qwen3-Coder: arguments must be a mapping, and content a text.
STRICT_TOOLS = _turns(
    "{{ m.content + '' }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}</call>{% endfor %}"
)
MARKED = _turns(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)
# Llama 3: trims.
TRIMS = _turns("{{ m.content | trim }}", end="<|end|>")
# Qwen3: only the last turn keeps its reasoning, and thinking can be turned off.
FORGETS = _turns(
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
    "{% endif %}{{ m.content }}",
    prompt="{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
)
# DeepSeek-R1: the generation prompt opens a thought that no finished turn has.
OPENS_A_THOUGHT = _turns(
    "{{ (m.content or '').split('</think>')[-1] }}" + _CALLS,
    prompt="{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}",
)
# Mistral: no generation prompt, and the system prompt moves to the last question.
MOVES_THE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
    "{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
)
NO_GENERATION_PROMPT = _turns("{{ m.content }}", prompt="")
# gpt-oss: the last turn ends with a token of its own.
TWO_ENDS = _turns(
    "{{ m.content }}", end="{{ '<|end|>' if loop.last and not add_generation_prompt else '<eom>' }}"
)
# Phi-3: a finished chat gets one more token.
ENDS_THE_CHAT = _turns(
    "{{ m.content }}",
    prompt="{{ '<|start|>assistant\n' if add_generation_prompt else '<|pad|>' }}",
)
# GLM: the next turn's opening is what stops the model.
STOPS_AT_THE_NEXT_TURN = (
    "{% for m in messages %}{{ '<|end|>' if m.role == 'user' else '<|start|>' }}{{ m.content }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>{% endif %}"
)
# Vicuna: no special tokens.
PROSE = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT: {% endif %}"
)
HINTS_AT_THE_LAST_QUESTION = _turns(
    "{{ m.content }}{% if loop.last and m.role == 'user' %} Be brief.{% endif %}"
)
SHOUTS = _turns("{{ m.content | upper }}")
# ChatGLM: turns are numbered.
COUNTS = _turns(
    "{{ m.content }}",
    prompt="{% if add_generation_prompt %}<|start|>assistant {{ messages | length }}\n{% endif %}",
).replace("{{ m.role }}", "{{ m.role }} {{ loop.index0 }}")
# DeepSeek-V3: arguments are joined to other text.
JOINS_ARGUMENTS = TOOLS.replace(
    "{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"
)
PRINTS_ARGUMENTS = TOOLS.replace(" | tojson", "")
# Qwen3: takes either.
TAKES_ANY_ARGUMENTS = TOOLS.replace(
    "| tojson", "if c.function.arguments is string else c.function.arguments | tojson"
)
# Mistral: a call must have an id.
NEEDS_IDS = TOOLS.replace(
    "<call>", "{% if c.id | length != 9 %}{{ raise_exception('No id') }}{% endif %}<call>"
)
LISTS_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}\n{% endfor %}" + TOOLS
