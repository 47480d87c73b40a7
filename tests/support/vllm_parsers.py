"""Have vLLM's own parsers read some replies. Run it with vLLM's Python.

It reads a JSON list of [tool-call parser, reasoning parser, prompt, reply, tokens] from one file,
and writes [reasoning, content, calls] for each to another.
"""

import json
import re
import sys
from pathlib import Path

from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


def tokenizer_for(text):
    """Bytes, and a token for each marker in the text, and for the one that opens or closes it."""
    names = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(BPE({name: number for number, name in enumerate(names)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    markers = set(re.findall(r"<[^<>=\s]+>|\[/?[A-Z_]+\]", text))
    markers |= {marker.replace("</", "<") for marker in markers}
    core.add_tokens(sorted(markers | {f"</{m[1:]}" for m in markers if re.match(r"<\w", m)}))
    return PreTrainedTokenizerFast(tokenizer_object=core)


def parsed(tools, reasoning, prompt, reply, tokens):
    tokenizer = tokenizer_for(tokens)
    asked = [{"role": "user", "content": "Hi"}]
    request = ChatCompletionRequest(model="m", messages=asked, tools=TOOLS if tools else None)
    kind = ParserManager.get_parser(tools, reasoning, enable_auto_tools=True, tokenizer=tokenizer)
    parser = kind(tokenizer, request.tools, chat_template_kwargs={})
    parser.set_prompt_token_ids(tokenizer.encode(prompt))
    thought, content, calls = parser.parse(reply, request, True, tokenizer.encode(reply))
    return [thought, content, [[call.name, json.loads(call.arguments)] for call in calls or ()]]


def attempt(case):
    try:
        return parsed(*case)
    except Exception as error:
        return [None, repr(error), []]


if __name__ == "__main__":
    cases = json.loads(Path(sys.argv[1]).read_text())
    Path(sys.argv[2]).write_text(json.dumps(list(map(attempt, cases))))
