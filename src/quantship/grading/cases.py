"""Rows as test cases: a prompt, the reply expected, and the way to mark the one that comes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import regex

from quantship.checkpoint.description import ModelInfo
from quantship.data.rows import Row
from quantship.data.template_text import chat_template
from quantship.errors import Problem, RefusedError, refusal, refuse_any
from quantship.grading.marking import Match, calls_written_in, parse_json, unfenced
from quantship.serving.chat import Answer, request_tools, tool_calls_of, without_reasoning
from quantship.serving.options import parses_tools
from quantship.system.text import listed

MOST_PROBLEMS = 10
_OWN_KIND = "Or leave `match` out, to mark each row by its own kind."


@dataclass(frozen=True)
class Case:
    prompt: Row
    expected: Answer
    match: Match

    @property
    def ask(self) -> str:
        """The message that the reply answers."""
        return _text(self.prompt.messages[-1])


def cases_of(rows: Sequence[Row], match: Match | None, has_schema: bool = False) -> list[Case]:
    """Split each row, or refuse those that cannot be marked. With no `match`, each has its own."""
    if not has_schema and all(row.is_bad for row in rows):
        cause = "a label marks every answer as bad, so there is no reply to expect"
        raise refusal(cause, rows[0].place, "Add good answers, or mark by a `schema`.")
    cases: list[Case] = []
    problems: list[Problem] = []
    for row in (row for row in rows if has_schema or not row.is_bad):
        try:
            cases.append(_case(row, match, has_schema))
        except RefusedError as error:
            problems += error.problems
    if (more := len(problems) - MOST_PROBLEMS) > 0:
        problems[MOST_PROBLEMS:] = [Problem(f"and {more} more problems in the rows")]
    refuse_any(problems)
    return cases


def unanswerable(
    cases: Sequence[Case], model: ModelInfo, arguments: Sequence[str]
) -> Iterator[Problem]:
    """Yield what would keep vLLM, started with these arguments, from answering the cases."""
    if not (template := chat_template(model)):
        remedy = "Add chat_template.jinja to the model's or the adapter's folder."
        yield Problem(f"`grade` asks chats, and {model.label} has no chat template", "", remedy)
    elif place := next((case.prompt.place for case in cases if case.prompt.tools), None):
        if not parses_tools(model, arguments):
            remedy = (
                "Add `tool_call_parser` under `target.serve`, as in `{tool_call_parser: hermes}`."
            )
            yield Problem("the row has tools, and vLLM has no parser for calls", place, remedy)
        replaced = any(re.match("--chat[-_]template(=|$)", word) for word in arguments)
        if "tools" not in template and not replaced:
            remedy = "Put the chat_template.jinja that it was trained with in the adapter's folder."
            yield Problem("the row has tools, and the chat template ignores them", place, remedy)


def case_warnings(cases: Sequence[Case]) -> Iterator[str]:
    """Yield a warning for rows that could hardly fail."""
    patterns = (case for case in cases if case.match == "regex")
    if lax := [c for c in patterns if regex.search(c.expected.content.strip(), "", timeout=1)]:
        places = listed(case.prompt.place for case in lax)
        yield f"a pattern is found even in empty text, so nearly any reply may pass: {places}"
    if all(case.match == "tool-call" and not case.expected.tool_calls for case in cases):
        yield "no row expects a call, so a model that never calls a tool passes"


def _case(row: Row, match: Match | None, has_schema: bool) -> Case:
    prompt, expected = _split(row, needs_reply=not has_schema)
    if has_schema:
        return Case(prompt, expected, "json")
    case = Case(prompt, expected, match or _usual_match(row, expected))
    check = _call_problems if case.match == "tool-call" else _text_problems
    refuse_any(replace(problem, place=row.place) for problem in check(case))
    return case


def _split(row: Row, needs_reply: bool) -> tuple[Row, Answer]:
    """Part a chat before its last assistant turn. A tool's results after that turn are dropped."""
    messages = list(row.messages)
    if not messages:
        remedy = "Give it `messages`, or a pair such as `prompt`, `completion`."
        raise refusal("the row is not a chat, so it has no prompt to ask", row.place, remedy)
    while needs_reply and len(messages) > 1 and messages[-1]["role"] in ("tool", "ipython"):
        messages.pop()
    last = messages.pop() if messages[-1]["role"] == "assistant" else {}
    if needs_reply and (not last or len(messages) < row.prompt_turns):
        remedy = (
            "Add the reply that you expect, or name its column with `columns: {completion: NAME}`. "
            "A prompt alone can be marked only by a `schema`."
        )
        raise refusal("the chat does not end with the assistant's turn", row.place, remedy)
    if not any(message["role"] == "user" for message in messages):
        raise refusal("the chat has no user's turn to answer", row.place, "Add the question.")
    shown = sum(part["type"] == "image" for m in messages for part in m["content"] or ())
    return replace(row, messages=tuple(messages), images=row.images[:shown]), _answer(last, row)


def _answer(turn: Mapping[str, Any], row: Row) -> Answer:
    text = without_reasoning(_text(turn))
    calls = tool_calls_of(turn)
    if row.tools and not calls and (written := calls_written_in(text)):
        return Answer("", tool_calls=written)
    return Answer(text, tool_calls=calls)


def _text(message: Mapping[str, Any]) -> str:
    return "\n".join(part.get("text", "<image>") for part in message.get("content") or ())


def _usual_match(row: Row, expected: Answer) -> Match:
    if row.tools or expected.tool_calls:
        return "tool-call"
    try:
        return (
            "json" if isinstance(parse_json(unfenced(expected.content)), dict | list) else "exact"
        )
    except ValueError:
        return "exact"


def _call_problems(case: Case) -> Iterator[Problem]:
    if not case.prompt.tools:
        remedy = "Add its `tools`." if case.expected.tool_calls else f"Add `tools`. {_OWN_KIND}"
        yield Problem("the row offers no tools, so the model could call none", remedy=remedy)
        return
    offered = [tool["function"].get("name") for tool in request_tools(case.prompt.tools)]
    if not all(isinstance(name, str) for name in offered):
        remedy = 'Write them like [{"type": "function", "function": {"name": ...}}].'
        yield Problem("one of its `tools` has no name", remedy=remedy)
        return
    if not case.expected.tool_calls and "<tool_call>" in case.expected.content:
        yield Problem("the expected <tool_call> is not JSON", remedy="Give it as `tool_calls`.")
    for call in case.expected.tool_calls:
        if call.name not in offered:
            quote = f"{call.name} is none of {listed(offered, most=12)}"
            yield Problem("it expects a call of a tool that it lacks", "", "Add it.", quote=quote)
        elif not isinstance(call.arguments, dict):
            cause = "the expected call's arguments are not a JSON object"
            yield Problem(cause, remedy="Correct them.", quote=str(call))


def _text_problems(case: Case) -> Iterator[Problem]:
    text = case.expected.content.strip()
    if case.expected.tool_calls:
        cause = f"the row expects a tool call, which `match: {case.match}` cannot mark"
        yield Problem(cause, remedy=f"Use `match: tool-call`. {_OWN_KIND}")
    elif not text:
        yield Problem("the expected reply is empty", remedy="Write it, or remove the row.")
    elif case.match == "json":
        try:
            parse_json(unfenced(text))
        except ValueError as error:
            remedy = f"Correct it, or give a `schema`. {_OWN_KIND}"
            yield Problem(f"the expected reply is not JSON: {error}", remedy=remedy, quote=text)
    elif case.match == "regex":
        try:
            regex.compile(text)
        except (regex.error, RecursionError, OverflowError, ValueError) as error:
            cause = f"the expected reply is not a regular expression: {error}"
            yield Problem(
                cause, remedy="Escape its brackets and other signs with `\\`.", quote=text
            )
