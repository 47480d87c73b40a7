"""Convert the many ways that trainers' data sets spell a chat into `messages`."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from quantship.errors import Problem, RefusedError, refusal
from quantship.system.text import listed

Message = dict[str, Any]


_CHATS = ("messages", "conversations", "conversation", "chat", "dialog")


_QUESTIONS = ("instruction", "query", "prompt", "question", "human", "user", "input")


_ANSWERS = ("output", "response", "completion", "answer", "assistant", "chosen")


_PLAIN = ("input_ids", "text")


STRUCTURED = {*_CHATS, "history", "tools", "images", "input_ids", "attention_mask"}


STRUCTURED |= {"prompt", "completion", "chat_template_kwargs"}


COLUMNS = {
    *STRUCTURED,
    *_QUESTIONS,
    *_ANSWERS,
    *_PLAIN,
    "system",
    "system_prompt",
    "context",
    "image",
}


_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "tool_response"), "tool"),
}


# transformers takes these for itself, or gives them to the template.
_NOT_VARIABLES = {"self", "conversation", "conversations", "messages", "tools", "chat_template"}
_NOT_VARIABLES |= {"tokenize", "add_generation_prompt", "continue_final_message"}
_NOT_VARIABLES |= {"return_assistant_tokens_mask"}


def normalized_key(key: object) -> str:
    return "_".join(str(key).lower().split())


def normalized_fields(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Normalize a record's keys, and drop the nulls that Parquet gives for absent columns."""
    return {normalized_key(key): value for key, value in record.items() if value is not None}


def has_known_columns(keys: Collection[str]) -> bool:
    return any(key in keys for key in (*_CHATS, *_PLAIN)) or _is_a_pair(keys)


def _is_a_pair(keys: Collection[str]) -> bool:
    return any(key in keys for key in _QUESTIONS) and any(key in keys for key in _ANSWERS)


def chat_of(fields: Mapping[str, Any], place: str) -> list[Message]:
    """Return the row's messages, or nothing if it is not a chat."""
    turns = next((_decoded(fields[key]) for key in _CHATS if fields.get(key)), None)
    if turns is not None:
        own = list(_turns(turns, place))
    elif _is_a_pair(fields) and any(str(fields.get(key, "")).strip() for key in _QUESTIONS):
        own = list(_pair(fields, place))
    else:
        return []
    opening = own[:1] if own and own[0]["role"] == "system" else []
    rest = own[len(opening) :]
    if not opening and (system := fields.get("system") or fields.get("system_prompt")):
        opening = [_message("system", system)]
    return [*opening, *_turns(_decoded(fields.get("history") or []), place), *rest]


def completion_turns(fields: Mapping[str, Any]) -> int | None:
    """Count the messages in the answer of a row that is a pair, such as `prompt`, `completion`."""
    if any(fields.get(key) for key in (*_CHATS, "history")):
        return None
    return len(answer) if _is_turns(answer := _answer(fields)) else 1


def tools_of(fields: Mapping[str, Any]) -> Any:
    return _decoded(fields.get("tools")) or None


def template_kwargs_of(fields: Mapping[str, Any], place: str) -> dict[str, Any]:
    """Return the row's own variables for the chat template, such as `enable_thinking`."""
    if not isinstance(kwargs := _decoded(fields.get("chat_template_kwargs") or {}), dict):
        remedy = 'Write it like {"enable_thinking": false}.'
        raise refusal("`chat_template_kwargs` is not a mapping", place, remedy)
    check_template_kwargs(kwargs, place)
    # Parquet gives each row the keys of all rows, with nulls for those that it lacks.
    return {str(name): value for name, value in kwargs.items() if value is not None}


def check_template_kwargs(kwargs: Mapping[str, Any], place: str) -> None:
    if taken := _NOT_VARIABLES & kwargs.keys():
        cause = f"`chat_template_kwargs` cannot set {listed(sorted(taken))}"
        raise refusal(cause, place, "Give it only the template's own variables.")


def as_served(message: Mapping[str, Any]) -> Message:
    """A message with tool calls as vLLM gives it to a template: arguments decoded, and no null."""
    if not isinstance(calls := message.get("tool_calls"), list):
        return dict(message)

    def decoded(call: Any) -> Any:
        match call:
            case {"function": {"arguments": str(arguments)} as function}:
                return {**call, "function": {**function, "arguments": _decoded(arguments or "{}")}}
        return call

    content = message.get("content") or [{"type": "text", "text": ""}]
    return {**message, "content": content, "tool_calls": list(map(decoded, calls))}


def _decoded(value: Any) -> Any:
    """Decode JSON inside a string, which is how LLaMA-Factory and ms-swift keep some lists."""
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value


def _message(role: str, content: Any) -> Message:
    return {"role": role, "content": str(content) if type(content) in (int, float) else content}


def _pair(fields: Mapping[str, Any], place: str) -> Iterator[Message]:
    key = next((key for key in _QUESTIONS if fields.get(key, "") != ""), "")
    question = fields.get(key, "")
    extra = fields.get("context") or (fields.get("input") if key != "input" else None)
    if extra not in (None, "") and not isinstance(question, list):
        question = f"{question}\n{extra}"  # as LLaMA-Factory and ms-swift join them
    for role, said in (("user", question), ("assistant", _answer(fields))):
        yield from _turns(said, place) if _is_turns(said) else [_message(role, said)]


def _answer(fields: Mapping[str, Any]) -> Any:
    return next((fields[key] for key in _ANSWERS if fields.get(key, "") != ""), "")


def _is_turns(said: Any) -> bool:
    return isinstance(said, list) and any(isinstance(s, dict) and "role" in s for s in said)


def _turns(turns: Any, place: str) -> Iterator[Message]:
    remedy = 'Write a list like [{"role": "user", "content": "..."}].'
    if not isinstance(turns, list):
        raise RefusedError(Problem("the chat is not a list", place, remedy, quote=str(turns)[:40]))
    for number, turn in enumerate(turns, 1):
        if isinstance(turn, list | tuple) and len(turn) == 2:
            turn = {"user": turn[0], "assistant": turn[1]}
        fields = normalized_fields(turn) if isinstance(turn, dict) else {}
        if speaker := fields.pop("role", None) or fields.pop("from", None):
            if normalized_key(speaker) not in _ROLES:
                raise _unknown_role(str(speaker), number, place)
            content = fields.pop("content" if "content" in fields else "value", None)
            yield fields | _message(_ROLES[normalized_key(speaker)], content)
        elif _is_a_pair(fields):
            yield from [_message("system", fields["system"])] if fields.get("system") else []
            yield from _pair(fields, place)
        else:
            raise refusal(f"message {number} lacks a role or content", place, remedy)


def _unknown_role(speaker: str, number: int, place: str) -> RefusedError:
    """One word is taken for a role. More may be what was said, in the wrong field."""
    remedy = f"Choose from: {listed(_ROLES, most=20)}."
    if speaker.isidentifier() and len(speaker) <= 20:
        return refusal(f"message {number} has the unknown role `{speaker}`", place, remedy)
    cause = f"message {number} has an unknown role"
    return RefusedError(Problem(cause, place, remedy, quote=speaker[:40]))
