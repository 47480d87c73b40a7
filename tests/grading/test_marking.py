"""Marking one reply, and the figures that come of many."""

import random

import pytest

from quantship.errors import RefusedError
from quantship.grading import marking
from quantship.grading.marking import fault
from quantship.grading.schemas import checked_schema
from quantship.grading.scores import drop_interval
from quantship.serving.chat import Answer, ToolCall

from support.listening import listening


def calls(*made):
    return Answer("", tool_calls=tuple(ToolCall(*call) for call in made))


@pytest.mark.parametrize(
    ("match", "expected", "reply", "why"),
    [
        ("exact", "Café\r\nopen ", "\nCafe\u0301\nopen", ""),
        ("exact", "Yes", "yes", "differs"),
        ("exact", "Yes", "Yes, but no", "differs"),
        ("contains", "45  days", "You have 45\nDays.", ""),
        ("contains", "45 days", "145 days", "lacks"),
        ("contains", "4", "It is 4.", ""),
        ("contains", "4", "It is 4.00", ""),
        ("contains", "4", "42, 4.5, 0.4 or 4,000", "lacks"),
        ("contains", "a.c", "abc", "lacks"),
        ("contains", "风筝", "我们卖风筝。", ""),
        ("regex", r"\d+ days", "in 45 days", ""),
        ("regex", r"^\d+$", "in 45 days", "not found"),
        ("regex", "x*", " ", "empty"),
        ("json", '{"a": [1, {"b": null}], "c": 2}', '{"c":2.0,"a":[1e0,{"b":null}]}', ""),
        ("json", '{"a": 1}', '{"a": true}', "$.a is true, and not 1"),
        ("json", '{"a": [false]}', '{"a": [0]}', "$.a[0] is 0, and not false"),
        ("json", '{"a": 1}', '{"a": "1"}', '$.a is "1"'),
        ("json", "[1, 2]", "[2, 1]", "$[0] is 2"),
        ("json", "[9007199254740993]", "[9007199254740992]", "$[0] is"),
        ("json", '{"a": null}', "{}", "$.a is missing"),
        ("json", "{}", '{"a": 1}', "$.a was not expected"),
        ("json", "{}", "Here: {}", "not JSON"),
        ("json", "[1]", "[NaN]", "not JSON"),
        pytest.param("json", "[]", "[" * 10**5, "not JSON", id="deep"),
        ("json", "{}", "```json\n{}\n```", "code fence"),
        ("json", "```json\n{}\n```", "```\n{ }\n```\n", ""),
    ],
)
def test_text_is_marked(match, expected, reply, why):
    found = fault(match, Answer(expected), Answer(reply))
    assert why in found
    assert bool(found) == bool(why)


A, B = ("find", {"id": 1, "deep": {"x": [True]}}), ("count", {})


@pytest.mark.parametrize(
    ("expected", "reply", "why"),
    [
        (calls(A), calls(("find", {"deep": {"x": [True]}, "id": 1.0, "unused": None})), ""),
        (calls(A), calls(("find", {"id": True, "deep": {"x": [True]}})), "find.id is true"),
        (calls(A), calls(("find", {"id": 1, "deep": {"x": [1]}})), "find.deep.x[0] is 1"),
        (calls(A), calls(("find", {"id": 1})), "find.deep is missing"),
        (calls(A), calls(("find", '{"id": 1')), "not a JSON object"),
        (calls(A), calls(B), "called count, and not find"),
        (calls(A, B), calls(B, A), ""),
        (calls(A, B), calls(A), "left out a call of count"),
        (calls(A, A), calls(A), "left out a call of find"),
        (calls(A), calls(A, A), "not expected"),
        (calls(A), Answer("I will look.", tool_calls=calls(A).tool_calls), ""),
        (calls(A), Answer("I will look."), "left out"),
        (calls(B), Answer('{"name": "count", "arguments": {}}'), "parser did not read"),
        (Answer("Hello."), Answer("Good day."), ""),
        (Answer("Hello."), calls(B), "not expected"),
        (Answer("Hello."), Answer("<tool_call>{"), "parser did not read"),
        (Answer("Hello."), Answer(""), "empty"),
    ],
)
def test_calls_are_marked(expected, reply, why):
    found = fault("tool-call", expected, reply)
    assert why in found
    assert bool(found) == bool(why)


def test_a_call_is_no_answer_where_text_is_expected():
    assert "called count" in fault("contains", Answer("count"), calls(B))


def test_a_reply_that_was_cut_off_is_reported_as_that():
    expected, cut = Answer("Paris"), Answer("Paris", stopped=False)
    assert fault("contains", expected, cut) == ""
    assert "token limit" in fault("contains", Answer("Rome"), cut)
    assert "token limit" in fault("exact", expected, cut)
    assert "token limit" in fault("tool-call", expected, cut)
    thinking = Answer("", "Paris?", stopped=False, still_thinking=True)
    assert "cut off while still thinking" in fault("contains", expected, thinking)


def test_a_pattern_that_backtracks_for_ever_fails_its_row(monkeypatch):
    monkeypatch.setattr(marking, "REGEX_SECONDS", 0.02)
    assert "took over" in fault("regex", Answer("^(a|a)+$"), Answer("a" * 100 + "b"))


def test_json_is_marked_against_a_schema():
    count = {"type": "integer", "minimum": 0}
    schema = {"$defs": {"count": count}, "properties": {"n": {"$ref": "#/$defs/count"}}}
    checked = checked_schema(schema | {"type": "object", "required": ["n"]}, "schema")
    why = lambda reply: fault("json", Answer(""), Answer(reply), checked)  # noqa: E731
    assert why('{"n": 3}') == ""
    assert why('{"n": -1}').startswith("$.n breaks the schema")
    assert "breaks the schema" in why('{"n": true}')
    assert "breaks the schema" in why("[]")
    assert "not JSON" in why("three")


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"type": "text"}}}, r"at \$.properties.a.type"),
        ({"type": "string", "pattern": "("}, r"at \$.pattern"),
        ({"$schema": 7, "type": "object"}, "not a valid JSON Schema"),
        ({"items": {"$ref": "#/$defs/lost"}}, "not inside it"),
        ({"items": {"$ref": "other.json"}}, "not inside it"),
        ({"$ref": "#"}, "without end"),
        ({"name": "order", "schema": {"type": "object"}}, "demands nothing"),
    ],
)
def test_a_bad_schema_is_refused(schema, cause):
    with pytest.raises(RefusedError, match=cause):
        checked_schema(schema, "schema")


def test_a_schema_never_fetches_a_reference():
    with listening(lambda _: {"type": "integer"}) as (address, seen):
        remote = {"$ref": f"{address}/count.json"}
        with pytest.raises(RefusedError, match="not inside it"):
            checked_schema({"items": remote}, "schema")
        # Where no keyword leads, only a reply brings the reference to light.
        hidden = {"items": {"$ref": "#/parts/count"}, "parts": {"count": remote}}
        with pytest.raises(RefusedError, match="not inside it"):
            checked_schema(hidden, "schema").fault([1])
    assert seen == []


@pytest.mark.parametrize(("rows", "lost", "gained"), [(8, 0.05, 0), (40, 0.2, 0.1), (200, 0.03, 0)])
def test_the_drops_interval_holds_the_true_drop_about_19_times_in_20(rows, lost, gained):
    draw = random.Random(0)
    samples = (
        draw.choices([1, -1, 0], [lost, gained, 1 - lost - gained], k=rows) for _ in range(500)
    )
    held = sum(low <= lost - gained <= high for low, high in map(drop_interval, samples))
    assert held >= 460
    low, high = drop_interval([1, -1] * 100 + [0] * 200)
    assert high == -low == pytest.approx(1.96 * (0.5 / 400) ** 0.5, rel=0.01)
