"""Write what `vllm serve` takes, as serving/options.json has it. Run it with vLLM's Python.

The arguments are the file to write, then any command lines, in JSON, that vLLM must accept.
"""

import argparse
import json
import sys

SAMPLES = {"text": "word", "number": "0.5", "size": "1k", "integer": "1"}


def accepts(action, text):
    try:
        return (action.type or str)(text) is not None
    except Exception:
        return False


def kind_of(action):
    if isinstance(action, argparse.BooleanOptionalAction):
        return "switch"
    if action.nargs == 0:
        return "flag"
    if action.nargs == "+":
        return "list"
    if action.choices:
        return [str(choice) for choice in action.choices]
    if not accepts(action, "word") and accepts(action, "{}"):
        return "json"
    return next((kind for kind, text in SAMPLES.items() if accepts(action, text)), "json")


def names_of(action):
    names = [flag[2:].replace("-", "_") for flag in action.option_strings if flag[1] == "-"]
    return names[:1] if kind_of(action) == "switch" else names


def main():
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = make_arg_parser(FlexibleArgumentParser())
    kinds = {name: kind_of(action) for action in parser._actions for name in names_of(action)}
    kinds["tool_call_parser"] = sorted(ToolParserManager.list_registered())
    kinds["reasoning_parser"] = sorted(["none", *ReasoningParserManager.list_registered()])
    for flags in map(json.loads, sys.argv[2:]):
        parser.parse_args(flags)
    lines = (f"{json.dumps(name)}: {json.dumps(kinds[name])}" for name in sorted(kinds))
    with open(sys.argv[1], "w") as file:  # noqa: PTH123
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
