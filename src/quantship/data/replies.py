"""Find the assistant's replies in the text that a chat template wrote, whatever the template.

A reply is what the served model would generate: from the end of the generation prompt to its end
token. Templates rewrite earlier turns, so a chat's text need not start with that of its first
turns. Each message therefore gets a mark, by which two renderings are lined up at that message.
"""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from operator import itemgetter
from typing import Any

Message = Mapping[str, Any]
# Writes a chat, with or without the generation prompt. None if the template rejects it.
Template = Callable[[Sequence[Message], bool], str | None]

_MARK = "~7350{}0537~"  # nothing in it is trimmed, escaped or changed by letter case
_MARKS = re.compile(_MARK.format(r"(\d+)"))
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_OPEN_TAG_OR_WORD = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")
_THINKING = re.compile(r"</?(?:\w+:)?think>|\[/?THINK\]")
_NO_SPACES = dict.fromkeys(code for code in range(0x3001) if chr(code).isspace())
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Past so many messages, nothing is done for each one that means writing out all the others.
_SHORT_CHAT = 64
_RECENT_MESSAGES = 4
_WAYS_TO_MARK = 3


@dataclass(frozen=True)
class _Rendering:
    """A chat's text without the marks, and where they stood."""

    text: str
    marks: tuple[tuple[int, int], ...]  # each one's message and position, in the text's order

    def positions(self, message: int) -> list[int]:
        first, last = (bisect_left(self._by_message, (n,)) for n in (message, message + 1))
        return [position for _, position in self._by_message[first:last]]

    def next_mark(self, message: int, start: int) -> int:
        """Where the first mark of a later message stands, from `start` on, or else the end."""
        onward = range(bisect_left(self.marks, start, key=itemgetter(1)), len(self.marks))
        later = (self.marks[n][1] for n in onward if self.marks[n][0] > message)
        return next(later, len(self.text))

    @cached_property
    def _by_message(self) -> list[tuple[int, int]]:
        return sorted(self.marks)


@dataclass(frozen=True)
class _Prompt:
    """All that the model is given before a turn. It ends with the turn's `header`."""

    rendering: _Rendering
    header: str = ""


def reply_finder(
    messages: Sequence[Message], text: str, template: Template, end_tokens: Collection[str]
) -> Callable[[int], range]:
    """A function from a turn's number to its characters in the chat's `text`, if it has any."""

    def render(chat: Sequence[Message], prompt: bool = False) -> _Rendering | None:
        return _without_marks(template(chat, prompt)) if chat else None

    marked, whole = _with_marks([_in_parts(message) for message in messages], text, render)
    answers = [n for n, message in enumerate(messages) if message["role"] == "assistant"]

    def span_after(before: Sequence[Message], turn: int) -> range:
        prompts = list(_prompts(before, turn, render))
        start = _start(prompts, whole, is_abridged=len(before) < turn)
        limit = whole.next_mark(turn, start)
        own = next((at for at in whole.positions(turn) if start <= at <= limit), None)
        # What follows the turn's words when the chat ends with it is what closes it.
        closing = None
        if ended := render([*before, marked[turn]]):
            at = _start(prompts, ended)
            at = at if own is None else next((p for p in ended.positions(turn) if p >= at), at)
            closing = ended.text[at:]
        last = start if own is None else own
        return range(start, last + _closed(whole.text[last:limit], closing, end_tokens))

    def abridged(turn: int) -> list[Message] | None:
        """The chat's opening and its last messages before a turn, if those line up with it."""
        recent = range(turn - _RECENT_MESSAGES, answers[0], -1)
        resumed = next((n for n in recent if marked[n]["role"] == "assistant"), None)
        if resumed is None or not any(map(whole.positions, range(resumed, turn))):
            return None
        return [*marked[: answers[0]], *marked[resumed:turn]]

    @cache
    def can_abridge() -> bool:
        """Whether the template writes a turn alike however many came before. Some number them."""
        turn = next(n for n in answers if n >= _SHORT_CHAT and abridged(n))
        return span_after(abridged(turn) or (), turn) == span_after(marked[:turn], turn)

    def span(turn: int) -> range:
        before = abridged(turn) if turn >= _SHORT_CHAT else None
        return span_after(before if before and can_abridge() else marked[:turn], turn)

    return span


def missing_parts(message: Message, written: str) -> frozenset[str]:
    """Which of a message's reasoning, answer and tool calls are not in the text written for it."""
    *thoughts, answer = _THINKING.split("".join(part["text"] for part in _texts(message)))
    parts = {
        "reasoning": [*thoughts, *(message.get(key) for key in REASONING_KEYS)],
        "answer": [answer],
        "tool calls": [_function(call).get("name") for call in _calls(message)],
    }
    found = written.translate(_NO_SPACES)
    return frozenset(
        part
        for part, texts in parts.items()
        if any(isinstance(text, str) and text.translate(_NO_SPACES) not in found for text in texts)
    )


def parts_of(message: Message) -> frozenset[str]:
    """Which of reasoning, an answer and tool calls the message has."""
    return missing_parts(message, "")


def agreeing(one: Sequence[object], other: Sequence[object]) -> int:
    """How many characters or tokens two sequences start with in common."""
    differences = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _with_marks(
    messages: Sequence[Message], text: str, render: Callable[..., _Rendering | None]
) -> tuple[Sequence[Message], _Rendering]:
    """Mark each message where that changes nothing else in the text. Return that rendering too."""

    def attempt(chat: Sequence[Message], numbers: Sequence[int], way: int) -> list[Message]:
        new = list(chat)
        for n in numbers:
            new[n] = next(islice(_marked(messages[n], n), way, None), messages[n])
        return new

    chat = attempt(messages, range(len(messages)), 0)
    if (whole := render(chat)) and whole.text == text:
        return chat, whole
    chat, whole = list(messages), _Rendering(text, ())
    for numbers in _alike(messages):
        for tried in (attempt(chat, numbers, way) for way in range(_WAYS_TO_MARK)):
            if tried != chat and (rendering := render(tried)) and rendering.text == text:
                chat, whole = tried, rendering
                break
    return chat, whole


def _alike(messages: Sequence[Message]) -> list[list[int]]:
    """The numbers of messages that are marked together: in a short chat, each by itself."""
    groups: dict[object, list[int]] = defaultdict(list)
    for n, message in enumerate(messages):
        is_apart = len(messages) <= _SHORT_CHAT or not 2 <= n < len(messages) - 2
        groups[n if is_apart else (message["role"], bool(_calls(message)))].append(n)
    return list(groups.values())


def _marked(message: Message, number: int) -> Iterator[Message]:
    """Yield the message with a mark after its last tool's name, after its text, or inside it."""
    mark, calls = _MARK.format(number), _calls(message)
    if calls and isinstance(name := (function := _function(calls[-1])).get("name"), str):
        renamed = {**function, "name": name + mark}
        call = renamed if function is calls[-1] else {**calls[-1], "function": renamed}
        yield {**message, "tool_calls": [*calls[:-1], call]}
    if written := [part for part in _texts(message) if part["text"].strip()]:
        last, text = written[-1], written[-1]["text"]
        for at in (len(text.rstrip()), len(text) // 2):
            new = {**last, "text": text[:at] + mark + text[at:]}
            yield {**message, "content": [new if p is last else p for p in message["content"]]}


def _without_marks(text: str | None) -> _Rendering | None:
    if text is None:
        return None
    pieces, marks, length = _MARKS.split(text), [], 0
    for before, number in zip(pieces[::2], pieces[1::2], strict=False):
        marks.append((int(number), length := length + len(before)))
    return _Rendering("".join(pieces[::2]), tuple(marks))


def _prompts(
    before: Sequence[Message], turn: int, render: Callable[..., _Rendering | None]
) -> Iterator[_Prompt]:
    """Yield a turn's prompt, and if the template has no generation prompt, what stands for one."""
    prompted, plain = render(before, True), render(before)
    if prompted:
        shared = _shared_length(prompted.text, plain.text) if plain else len(prompted.text)
        yield _Prompt(prompted, prompted.text[shared:])
        if shared < len(prompted.text):
            return
    answered = render([*before, {"role": "assistant", "content": _MARK.format(turn)}])
    if answered and (found := answered.positions(turn)):
        marks = tuple(mark for mark in answered.marks if mark[0] < turn)
        yield _Prompt(_Rendering(answered.text[: found[0]].rstrip(" "), marks))


def _start(prompts: Sequence[_Prompt], chat: _Rendering, is_abridged: bool = False) -> int:
    return max((_after(prompt, chat, is_abridged) for prompt in prompts), default=0)


def _after(prompt: _Prompt, chat: _Rendering, is_abridged: bool) -> int:
    """Where a prompt ends in a longer chat, whose earlier turns may be written otherwise."""
    text = prompt.rendering.text
    if not is_abridged and chat.text.startswith(text):
        return len(text)
    in_both = (mark for mark in reversed(prompt.rendering.marks) if chat.positions(mark[0]))
    message, own = next(in_both, (-1, 0))
    at, length = _best_match(text[own:], chat.text, chat.positions(message) or [0])
    end = at + length
    if own + length >= len(text) - len(prompt.header) or not (header := prompt.header.lstrip()):
        return end
    # The template adds something to the last message alone, so look beyond that for the header.
    starts = [p for p in range(end, chat.next_mark(message, end)) if chat.text[p] == header[0]]
    at, length = _best_match(header, chat.text, starts or [end])
    return at + length if length else end


def _best_match(piece: str, text: str, starts: Sequence[int]) -> tuple[int, int]:
    """The first of these places where the text goes on most like the piece, and for how long."""
    matches = ((at, _shared_length(text[at : at + len(piece)], piece)) for at in starts)
    return max(matches, key=lambda match: match[1])


def _closed(text: str, closing: str | None, end_tokens: Collection[str]) -> int:
    """How much of the text after a turn's last mark belongs to the turn."""
    length = _shared_length(text, closing) if closing is not None else 0
    reach = len(text) if closing is None else len(text) - len(text[length:].lstrip())
    ends = [at + len(token) for token in end_tokens if 0 <= (at := text.find(token)) <= reach]
    if ends:
        return min(ends)
    # Some templates end the last turn with one token, and every other turn with another.
    if closing and closing[length:].strip() in end_tokens and not text[:length].strip():
        return tag.end() if (tag := _TAG.match(text, length)) else 0
    return len(text[:length].rstrip())


def _shared_length(one: str, other: str) -> int:
    """The length of two texts' common start, which does not end inside a tag or a word."""
    if one.startswith(other) or other.startswith(one):
        return min(len(one), len(other))
    length = agreeing(one, other)
    piece = _OPEN_TAG_OR_WORD.search(one, max(0, length - 64), length)
    is_cut = piece and (piece[0][0] in "<[" or one[length].isalnum() or other[length].isalnum())
    return piece.start() if piece and is_cut else length


def _in_parts(message: Message) -> Message:
    if isinstance(text := message.get("content"), str):
        return {**message, "content": [{"type": "text", "text": text}]}
    return message


def _texts(message: Message) -> list[Mapping[str, Any]]:
    return [part for part in _in_parts(message).get("content") or () if part["type"] == "text"]


def _calls(message: Message) -> list[Mapping[str, Any]]:
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def _function(call: Mapping[str, Any]) -> Mapping[str, Any]:
    nested = call.get("function")
    return nested if isinstance(nested, dict) else call
