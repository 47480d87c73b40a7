"""Tools and their calls, from each trainer's spelling to the one that chat templates take."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from quantship.data.columns import as_list, decoded
from quantship.errors import refusal

Call = dict[str, Any]

_ARGUMENTS = ("arguments", "parameters", "input", "args")
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_MAY_BE_NULL = ("default", "const")  # anywhere else in a schema, a null is Arrow's padding


def read_tools(given: Any) -> list[Any] | None:
    """Read a `tools` column: one definition or several, as JSON text or not, wrapped or not."""
    return [_definition(decoded(tool)) for tool in as_list(decoded(given) or [])] or None


def _definition(tool: Any) -> Any:
    if not isinstance(tool, dict):
        return tool
    read = {}
    for key, value in tool.items():
        if key == "function" and value is not None:
            read[key] = _definition(decoded(value))
        elif key in ("parameters", "input_schema") and value is not None:
            read["parameters"] = _without_padding(decoded(value))
        elif value is not None:
            read[key] = value
    return read


def _without_padding(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(_without_padding, schema))
    if not isinstance(schema, dict):
        return schema
    return {k: _without_padding(v) for k, v in schema.items() if v is not None or k in _MAY_BE_NULL}


def wrapped(tools: Any) -> list[Any] | None:
    """Write tools in OpenAI's form. Data sets often give only the function."""

    def wrap(tool: Any) -> Any:
        match tool:
            case {"function": _}:
                return tool if "type" in tool else {"type": "function", **tool}
            case {"name": _}:
                return {"type": "function", "function": function_of(tool)}
        return tool

    return list(map(wrap, as_list(tools))) if tools else None


def function_of(entry: Any) -> dict[str, Any]:
    """The function in a tool's definition or in a call, whether or not it is wrapped."""
    inner = entry.get("function") or entry if isinstance(entry, dict) else None
    if not isinstance(inner, dict):
        return {}
    return {key: value for key, value in inner.items() if value is not None and key != "type"}


def arguments_of(function: Mapping[str, Any]) -> Any:
    """A call's arguments, decoded, or as they were written if that is not JSON."""
    return decoded(next((function[key] for key in _ARGUMENTS if function.get(key)), {}))


def read_calls(given: Any, what: str, place: str) -> list[Call]:
    """Read one call or several, each as JSON text or not. `what` names their message."""
    calls = []
    for call in map(decoded, as_list(decoded(given))):
        if not isinstance(name := (function := function_of(call)).get("name"), str) or not name:
            remedy = 'Write each like {"function": {"name": "f", "arguments": {"x": 1}}}.'
            raise refusal(f"{what} has a malformed tool call", place, remedy)
        own = {"id": str(id)} if (id := call.get("call_id") or call.get("id")) else {}
        function = {"name": name, "arguments": arguments_of(function)}
        calls.append({**own, "type": "function", "function": function})
    return calls


def read_call_turn(content: Any, what: str, place: str) -> tuple[str, list[Call]]:
    """Read a turn that is nothing but calls, after any words or thought, as in LLaMA-Factory."""
    if not isinstance(content, str) or isinstance(decoded(content), dict | list):
        return "", read_calls(content, what, place)
    if "</tool_call>" in content and (tagged := _TAGGED_CALL.findall(content)):
        calls = [call for written in tagged for call in read_calls(written, what, place)]
        return _TAGGED_CALL.sub("", content).rstrip(), calls
    thought, end, written = content.rpartition("</think>")
    return thought + end, read_calls(written, what, place)


def without_padded_arguments(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Any]
) -> list[Mapping[str, Any]]:
    """Drop each null argument that only another tool takes, which is Arrow's padding."""
    takes = {}
    for function in map(function_of, tools):
        match function:
            case {"name": str(name), "parameters": {"properties": dict(properties)}}:
                takes[name] = set(properties)

    def unpadded(call: Call) -> Call:
        name, given = call["function"]["name"], call["function"]["arguments"]
        if name not in takes or not isinstance(given, dict):
            return call
        foreign = set().union(*takes.values()) - takes[name]
        kept = {k: v for k, v in given.items() if v is not None or k not in foreign}
        return {**call, "function": {"name": name, "arguments": kept}}

    return [
        {**m, "tool_calls": list(map(unpadded, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def with_ids(messages: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Give calls and their results the shape of OpenAI's API, and the ids that data sets omit."""
    chat: list[Mapping[str, Any]] = []
    unanswered: list[str] = []
    for number, message in enumerate(messages):
        shaped = dict(message)
        if calls := shaped.pop("tool_calls", None):
            # Mistral's templates want ids of nine letters and digits.
            shaped["tool_calls"] = [
                _with_id(call, f"c{number:04}{n:04}") for n, call in enumerate(as_list(calls))
            ]
            unanswered = [call["id"] for call in shaped["tool_calls"]]
        elif shaped["role"] in ("tool", "ipython"):
            oldest = unanswered.pop(0) if unanswered else f"c{number:08}"
            shaped |= {"role": "tool", "tool_call_id": str(shaped.get("tool_call_id") or oldest)}
        chat.append(shaped)
    return chat


def _with_id(call: Mapping[str, Any], default: str) -> Call:
    function = function_of(call)
    function = {"name": function.get("name", ""), "arguments": arguments_of(function)}
    return {"id": str(call.get("id") or default), "type": "function", "function": function}
