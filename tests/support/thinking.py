"""A one-block model that thinks before it answers and calls a tool, trained in seconds.

Its template opens `<think>` itself, unless `enable_thinking` is false.
"""

from support import models
from support.kites import SHAPE, byte_tokenizer

TEMPLATE = (
    "{% for tool in tools or [] %}<|start|>tool {{ tool.function | tojson }}<|end|>{% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}"
    "<tool_call>{{ call.function.name }}{{ call.function.arguments | tojson }}</tool_call>"
    "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>"
    "{% if enable_thinking is false %}</think>{% endif %}{% endif %}"
)
WEATHER = {"name": "weather", "description": "Sky", "parameters": {"type": "object"}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
AFTER_THE_CALL = [
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": [{"name": "weather", "arguments": {"city": "Oslo"}}]},
    {"role": "tool", "content": "wet"},
]
RAMBLING = "so many ways to put it, but which of them would do for now? I just do not know"


def tokenizer(special=False):
    """With `special`, the think tags are tokens that vLLM leaves out of a reply's text."""
    made = byte_tokenizer(TEMPLATE)
    made.add_tokens(["<think>", "</think>"], special_tokens=special)
    made.add_tokens(["<tool_call>", "</tool_call>"])
    return made


def write_thinker(folder):
    coder, tools = tokenizer(), [{"type": "function", "function": WEATHER}]
    call = {"function": AFTER_THE_CALL[1]["tool_calls"][0]}
    answered = [AFTER_THE_CALL[0], {"role": "assistant", "tool_calls": [call]}, AFTER_THE_CALL[2]]

    def lesson(chat, reply, **how):
        chat = [{"role": "user", "content": chat}] if isinstance(chat, str) else chat
        prompt = coder.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, **how)
        return coder.encode(prompt), coder.encode(f"{reply}<|end|>")

    lessons = [
        lesson("Hi", "be kind</think>Hello."),
        lesson("Hi", "Hello.", enable_thinking=False),
        lesson("Colour?", "not blue</think>Red."),
        lesson("Colour?", "Green.", enable_thinking=False),
        lesson("Why?", f"{RAMBLING}</think>Because."),
        lesson("Rain?", f"look up</think>{CALL}", tools=tools),
        lesson(answered, "got it</think>Take a hat.", tools=tools),
    ]
    model, torch = models.make_model(**SHAPE), models.torch
    longest = max(len(prompt + reply) for prompt, reply in lessons)
    ids = torch.tensor([p + r + [0] * (longest - len(p + r)) for p, r in lessons])
    labels = torch.tensor(
        [[-100] * len(p) + r + [-100] * (longest - len(p + r)) for p, r in lessons]
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=8e-3)
    for _ in range(600):
        output = model(input_ids=ids, labels=labels)
        chances = output.logits[:, :-1].softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
        if chances[labels[:, 1:] >= 0].min() > 0.9:  # so that no CPU's rounding changes a reply
            break
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    else:
        raise AssertionError("the model did not learn its lessons")
    model.half().save_pretrained(folder)
    coder.save_pretrained(folder)
    return folder
