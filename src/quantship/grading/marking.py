"""Mark a reply against the expected one: as text, as JSON, or as tool calls."""

import json
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import regex

from quantship.grading.schemas import Schema
from quantship.serving.chat import Answer, ToolCall, tool_calls_of
from quantship.system.text import listed

Match = Literal["exact", "contains", "regex", "json", "tool-call"]

REGEX_SECONDS = 5  # a pattern that backtracks can take for ever on a reply that it does not match
LONGEST_SHOWN = 4000  # characters that a mark keeps of each text
CUT_OFF_THINKING = "it was cut off while still thinking"

_FENCED = regex.compile(r"```\w*\n(.*)```", regex.DOTALL)
_TAGGED_CALL = regex.compile(r"<tool_call>(.*?)(?:</tool_call>|$)", regex.DOTALL)


@dataclass(frozen=True)
class Mark:
    """One row's result. `why` is the fault in a reply that did not pass."""

    place: str
    ask: str
    expected: str
    reply: str
    score: float  # 1 or 0, but for harness metrics that give part marks
    why: str = ""
    cut_off: Literal["", "thinking", "answering"] = ""

    def __post_init__(self) -> None:
        for name in ("ask", "expected", "reply", "why"):
            if len(text := getattr(self, name)) > LONGEST_SHOWN:
                half = LONGEST_SHOWN // 2 - 3
                object.__setattr__(self, name, f"{text[:half]} ... {text[-half:]}")

    @property
    def passed(self) -> bool:
        return self.score == 1


def calls_written_in(text: str) -> tuple[ToolCall, ...]:
    """Find calls that are spelled out as text: in <tool_call> tags, or as bare JSON."""
    calls = []
    for written in _TAGGED_CALL.findall(text) or [text]:
        with suppress(ValueError):
            value = parse_json(written)
            for item in value if isinstance(value, list) else [value]:
                match item:
                    case {"name": str(), "arguments": _} | {"name": str(), "parameters": _}:
                        calls.append(item)
    return tool_calls_of({"tool_calls": calls})


def parse_json(text: str) -> Any:
    """Parse strict JSON, which has no NaN, or raise ValueError."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is not a number")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it nests too deep") from None


def unfenced(text: str) -> str:
    """The inside of a text that is one Markdown code block, or else the text."""
    return str(found[1]) if (found := _FENCED.fullmatch(_plain(text))) else text


def fault(match: Match, expected: Answer, reply: Answer, schema: Schema | None = None) -> str:
    """Say what is wrong with a reply, or return nothing if it passes."""
    if reply.still_thinking:
        return "it ended without finishing its reasoning" if reply.stopped else CUT_OFF_THINKING
    found = _content_fault(match, expected, reply, schema)
    # Text that is to be found somewhere may be there already. Other replies must be whole.
    if not reply.stopped and (found or match not in ("contains", "regex")):
        return "it was cut off at the token limit"
    return found


def _content_fault(match: Match, expected: Answer, reply: Answer, schema: Schema | None) -> str:
    if not reply.text.strip():
        return "the reply is empty"
    if match == "tool-call":
        return _call_fault(expected.tool_calls, reply)
    if reply.tool_calls:
        return f"it called {_names(reply.tool_calls)}, where text was expected"
    if match == "json":
        return _json_fault(expected.content, reply.content, schema)
    wanted, text = _plain(expected.content), _plain(reply.content)
    if match == "exact":
        return "" if text == wanted else "it differs from the expected reply"
    if match == "contains":
        return "" if _contains(text, wanted) else "it lacks the expected text"
    try:
        found = regex.search(wanted, text, timeout=REGEX_SECONDS)
    except TimeoutError:
        return f"the pattern took over {REGEX_SECONDS}s on it"
    return "" if found else "the pattern is not found in it"


def _plain(text: str) -> str:
    """Remove differences that nobody can see."""
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def _contains(text: str, part: str) -> bool:
    """Whether the part is there, in any letter case. 4 is not there in 42 or in 4.5."""
    text, part = (" ".join(words.casefold().split()) for words in (text, part))
    before = r"(?<!\d[.,]?)" if part[:1].isdigit() else ""
    after = r"(?!\d|[.,]\d*[1-9]|,000)" if part[-1:].isdigit() else ""
    return bool(regex.search(before + regex.escape(part) + after, text))


def _json_fault(expected: str, text: str, schema: Schema | None) -> str:
    # A code fence breaks a caller's parser, unless the rows show that the caller expects one.
    if unfenced(text) != text and unfenced(expected) == expected:
        return "it is in a code fence, and so is not JSON"
    try:
        value = parse_json(unfenced(text))
    except ValueError as error:
        return f"it is not JSON: {error}"
    if schema:
        return schema.fault(value)
    return _difference(parse_json(unfenced(expected)), value, "$")


def _call_fault(expected: Sequence[ToolCall], reply: Answer) -> str:
    """Parallel calls may come in any order, and each must come as often as it is expected."""
    if not reply.tool_calls and (
        calls_written_in(reply.content) or _TAGGED_CALL.search(reply.content)
    ):
        return "it wrote a call that vLLM's tool-call parser did not read"
    missing, extra = [], list(reply.tool_calls)
    for call in expected:
        same = (n for n, made in enumerate(extra) if not _call_difference(call, made))
        if (found := next(same, None)) is None:
            missing.append(call)
        else:
            del extra[found]
    for call in missing:
        if made := next((made for made in extra if made.name == call.name), None):
            return _call_difference(call, made)
    if missing and extra:
        return f"it called {_names(extra)}, and not {_names(missing)}"
    if missing:
        return f"it left out a call of {_names(missing)}"
    return f"it made a call of {_names(extra)} that was not expected" if extra else ""


def _call_difference(expected: ToolCall, made: ToolCall) -> str:
    if made.name != expected.name:
        return f"it called {made.name}, and not {expected.name}"
    if not isinstance(made.arguments, dict):
        return f"the arguments of {made.name} are not a JSON object"
    # A null argument is one that was left out, which is how Parquet and strict mode write those.
    wanted, given = (
        {name: value for name, value in call.arguments.items() if value is not None}
        for call in (expected, made)
    )
    return _difference(wanted, given, made.name)


def _difference(expected: Any, value: Any, path: str) -> str:
    """The first way in which two JSON values differ. 1 is 1.0, but neither true nor "1"."""
    if isinstance(expected, dict) and isinstance(value, dict):
        if missing := [key for key in expected if key not in value]:
            return f"{path}.{missing[0]} is missing"
        if extra := [key for key in value if key not in expected]:
            return f"{path}.{extra[0]} was not expected"
        inner = (_difference(expected[key], value[key], f"{path}.{key}") for key in expected)
    elif isinstance(expected, list) and isinstance(value, list) and len(expected) == len(value):
        inner = (_difference(item, value[n], f"{path}[{n}]") for n, item in enumerate(expected))
    elif expected == value and isinstance(expected, bool) == isinstance(value, bool):
        return ""
    else:
        return f"{path} is {_written(value)}, and not {_written(expected)}"
    return next(filter(None, inner), "")


def _written(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _names(calls: Sequence[ToolCall]) -> str:
    return listed(call.name for call in calls)
