"""Put a row's columns together as one chat: a list of turns, a pair, or a preferred answer."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from quantship.data.columns import (
    ANSWERS,
    CHATS,
    CHOSEN,
    LABELS,
    LONE_QUESTIONS,
    LOOSE_ANSWERS,
    LOOSE_QUESTIONS,
    QUESTIONS,
    REJECTED,
    SYSTEMS,
    Columns,
    Fields,
    as_list,
    decoded,
    first_filled,
    is_a_pair,
    is_false,
    is_turns,
    take,
)
from quantship.data.parts import text_part
from quantship.data.turns import Message, joined, read_turn, read_turns
from quantship.errors import RefusedError, refusal
from quantship.system.text import listed

# transformers takes these for itself, or gives them to the template.
_NOT_VARIABLES = {"self", "conversation", "conversations", "messages", "tools", "chat_template"}
_NOT_VARIABLES |= {"tokenize", "add_generation_prompt", "continue_final_message"}
_NOT_VARIABLES |= {"return_assistant_tokens_mask"}
# These answer a chat that ends unanswered. An `answer` or an `output` there may be a mere label.
_REPLIES = ("completion", "response", *CHOSEN)


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    prompt_turns: int = 0  # the messages that are the prompt, even if the assistant's
    pair: tuple[str, str] | None = None  # a prompt and its completion, if that is all there is
    is_bad: bool = False  # a label marks its answer as one to avoid
    is_plain: bool = True  # its columns were only put end to end


def unnested(fields: Fields) -> Fields:
    """Bring out what OpenAI's and Tinker's preference rows keep inside one column."""
    match fields:
        case {"input": {"messages": _} as inner, **rest}:
            return rest | {str(key): value for key, value in inner.items() if value is not None}
        case {"comparison": {"prompt_conversation": prompt} as both, "label": str(best), **rest}:
            chosen, rejected = (both.get(f"completion_{x}", []) for x in "AB")
            if best == "B":
                chosen, rejected = rejected, chosen
            return rest | {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    return fields


def take_chat(fields: Fields, place: str, columns: Columns) -> Chat | None:
    """Take a list of turns or a pair out of a row's columns, if it has either."""
    if turns := take(fields, CHATS):
        chat = Chat(read_turns(decoded(turns), place, columns))
        is_open = chat.messages and chat.messages[-1]["role"] != "assistant"
        if is_open and (name := first_filled(fields, _REPLIES)):
            chat = replace(_answered(chat.messages, name, fields, place, columns), is_plain=False)
        return _completed(chat, fields, place, columns) if chat.messages else None
    if is_a_pair(fields) and any(str(fields.get(key, "")).strip() for key in QUESTIONS):
        answer = first_filled(fields, ANSWERS) or next(key for key in ANSWERS if key in fields)
        return _pair(first_filled(fields, QUESTIONS), answer, fields, place, columns)
    return None


def take_loose_chat(fields: Fields, place: str, columns: Columns) -> Chat | None:
    """Take any other chat: a pair under rarer names, a prompt alone, or an answer's turns."""
    question = first_filled(fields, LOOSE_QUESTIONS)
    if not str(fields.get(question, "")).strip():
        name = first_filled(fields, ANSWERS)
        if not _are_turns(fields.get(name), columns):
            return None
        return _completed(_whole(name, fields, place, columns), fields, place, columns)
    if isinstance(steps := fields.get("completions"), list) and steps:  # TRL's stepwise rows
        fields["completion"] = "\n".join(map(str, fields.pop("completions")))
        fields["kto_tag"] = not any(map(is_false, as_list(fields.pop("labels", []))))
    # Beside turns, as in GRPO, a `solution` is for the reward and is no reply.
    answers = ANSWERS if _are_turns(fields[question], columns) else LOOSE_ANSWERS
    if (answer := first_filled(fields, answers)) or question in LONE_QUESTIONS:
        return _pair(question, answer, fields, place, columns)
    return None


def _pair(asking: str, answering: str, fields: Fields, place: str, columns: Columns) -> Chat:
    """The chat in the columns of these names. With no `answering`, it is a prompt."""
    question, answer = fields.get(asking, ""), fields.get(answering, "")
    if isinstance(question, str) and _has_own_prompt(answer, place, columns):
        return _completed(_whole(answering, fields, place, columns), fields, place, columns)
    fields.pop(asking, None)
    if not isinstance(question, list | dict):
        question = joined(question, take(fields, ["context", "input"]))
    asked = _said("user", question, place, columns)
    if not answering:
        chat = Chat(asked, len(asked))
    else:
        if answering in CHOSEN:
            answer = fields[answering] = _after_prompt(question, answer, fields)
        chat = _answered(asked, answering, fields, place, columns)
    if asking == "prompt" and isinstance(question, str) and isinstance(answer, str | int | float):
        chat = replace(chat, pair=(question, str(answer)))
    return _completed(chat, fields, place, columns)


def _after_prompt(prompt: Any, chosen: Any, fields: Fields) -> Any:
    """A chosen text, less the prompt if it and the rejected text both repeat that."""
    texts = (prompt, chosen, fields.get(first_filled(fields, REJECTED)))
    if all(isinstance(text, str) and text.startswith(prompt) for text in texts):
        return chosen.removeprefix(prompt)
    return chosen


def _answered(
    asked: list[Message], name: str, fields: Fields, place: str, columns: Columns
) -> Chat:
    """A prompt and the answer in this column, with only once whatever of the prompt it repeats."""
    match given := fields.pop(name):
        case [str(first), *others] if not _are_turns(given, columns):  # ms-swift takes the first
            given, fields[f"{name}[1:]"] = first, others
    answer = _said("assistant", given, place, columns)
    ours, theirs = _dialogue(asked), _dialogue(answer)
    if len(theirs) > len(ours) == _shared(ours, theirs):
        system = asked[: -len(ours) or None] or answer[: -len(theirs)]
        return Chat([*system, *theirs], len(system) + len(ours), is_plain=False)
    return Chat([*asked, *answer], len(asked), is_plain=name not in CHOSEN)


def _whole(name: str, fields: Fields, place: str, columns: Columns) -> Chat:
    """An answer that holds its own prompt. That is what it shares with the rejected answer."""
    chat = _said("assistant", fields.pop(name), place, columns)
    rejected = fields.get(first_filled(fields, REJECTED))
    shared = 0
    with suppress(RefusedError):  # being malformed may be why it was rejected
        shared = _shared(chat[:-1], _said("assistant", rejected, place, columns))
    return Chat(chat, shared, is_plain=False)


def _completed(chat: Chat, fields: Fields, place: str, columns: Columns) -> Chat:
    """Add the columns that go with any chat: its system prompt, history, reasoning and label."""
    own = chat.messages[:1] if chat.messages[0]["role"] == "system" else []
    system = own
    if not own and (given := take(fields, SYSTEMS)):
        system = read_turn("system", {"content": given}, "the system prompt", place)
    history = read_turns(decoded(take(fields, ["history"]) or []), place, columns)
    messages = [*system, *history, *chat.messages[len(own) :]]
    if added := len(messages) - len(chat.messages):
        prompt_turns = chat.prompt_turns + added if chat.prompt_turns and not history else 0
        chat = replace(chat, messages=messages, prompt_turns=prompt_turns, pair=None)
    if (last := messages[-1])["role"] != "assistant":
        return chat
    reasoning = fields.get("reasoning_content")
    if reasoning and isinstance(reasoning, str) and "reasoning_content" not in last:
        last["reasoning_content"], chat = fields.pop("reasoning_content"), replace(chat, pair=None)
    if _is_labelled_bad(fields):
        for message in messages[chat.prompt_turns :]:
            message |= {"weight": 0} if message["role"] == "assistant" else {}
        chat = replace(chat, is_bad=True)
    return chat


def _is_labelled_bad(fields: Fields) -> bool:
    """Whether KTO's label is false. A `label` that is a number is a class."""
    name = first_filled(fields, LABELS)
    if name == "label" and str(fields[name]).lower() not in ("true", "false"):
        return False
    return bool(name) and is_false(fields.pop(name))


def _are_turns(said: Any, columns: Columns) -> bool:
    if "role" in columns and isinstance(said, list | dict):
        return any(isinstance(turn, dict) and "type" not in turn for turn in as_list(said))
    return is_turns(said)


def _said(role: str, said: Any, place: str, columns: Columns) -> list[Message]:
    if isinstance(said, str):
        return [{"role": role, "content": [text_part(said)]}]
    if _are_turns(said, columns):
        return read_turns(as_list(said), place, columns)
    what = "the prompt" if role == "user" else "the answer"
    return read_turn(role, {"content": said}, what, place)


def _has_own_prompt(answer: Any, place: str, columns: Columns) -> bool:
    if not _are_turns(answer, columns):
        return False
    return _said("assistant", answer, place, columns)[0]["role"] in ("system", "developer", "user")


def _dialogue(messages: Sequence[Message]) -> list[Message]:
    return list(itertools.dropwhile(lambda m: m["role"] in ("system", "developer"), messages))


def _shared(one: Sequence[Message], other: Sequence[Message]) -> int:
    """How many messages two chats start with in common."""
    keys = ("role", "content", "tool_calls")
    pairs = zip(one, other, strict=False)
    alike = (all(a.get(key) == b.get(key) for key in keys) for a, b in pairs)
    return sum(itertools.takewhile(bool, alike))


def take_template_kwargs(fields: Fields, place: str) -> dict[str, Any]:
    """Take the row's own variables for the chat template, such as `enable_thinking`."""
    if not isinstance(kwargs := decoded(take(fields, ["chat_template_kwargs"]) or {}), dict):
        remedy = 'Write it like {"enable_thinking": false}.'
        raise refusal("`chat_template_kwargs` is not a mapping", place, remedy)
    check_template_kwargs(kwargs, place)
    thinking = take(fields, ["enable_thinking"])  # verl gives it a column of its own
    own = {} if thinking is None else {"enable_thinking": not is_false(thinking)}
    # Parquet gives each row the keys of all rows, with nulls for those that it lacks.
    return own | {str(name): value for name, value in kwargs.items() if value is not None}


def check_template_kwargs(kwargs: Mapping[str, Any], place: str) -> None:
    if taken := _NOT_VARIABLES & kwargs.keys():
        cause = f"`chat_template_kwargs` cannot set {listed(sorted(taken))}"
        raise refusal(cause, place, "Give it only the template's own variables.")
