"""What we ask a served model, and how its replies are read."""

import base64
import mimetypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from quantship.data.rows import Row
from quantship.data.tokens import Encoder
from quantship.errors import FailedError, Problem
from quantship.model.batches import TokenRow
from quantship.serving.server import Server

NOTES = """\
A lighthouse marks a coast, a reef or the mouth of a harbour. The earliest ones burned wood or \
coal in an open basket, and much of their light was lost to the sky. Oil lamps and polished \
mirrors did better, but the real advance was a lens built from rings of glass, which gathered \
nearly all of the light into one level beam. Such a lens could weigh several tonnes, so it was \
floated in a bath of mercury and turned by clockwork that had to be wound every few hours.

Each station shows its own pattern of flashes, so that a ship can tell one from the next. A chart \
might describe a light as three white flashes every 20 seconds, 41 metres above the water, and \
visible for 18 nautical miles. In fog the beam is of little use, and stations sounded bells, guns \
or horns instead. Red and green panes divide some lights into sectors: a crew that sees white is \
in the channel, and one that sees a colour knows which way to steer.

Keepers trimmed wicks, cleaned glass, painted railings and wrote the weather in a log. Supplies \
came by boat when the sea allowed it, which in winter might be once in six weeks. Electric lamps, \
solar panels and radio links ended that way of life during the twentieth century. Satellites now \
give a position to within a few metres, yet most lights still shine, because they need no \
receiver and keep working when a ship's own equipment has failed."""
SHORT_WORDINGS = ("Hi", "Hello")
LONG_WORDINGS = (
    f"Read these notes, then say in one sentence what they are about.\n\n{NOTES}",
    f"Give these notes a title.\n\n{NOTES}",
)
LONG_REPLY_TOKENS = 64

Route = Literal["chat", "text", "tokens"]  # the form in which a prompt is sent


@dataclass(frozen=True)
class Question:
    """A user's or a built-in prompt, with the words expected in its reply."""

    text: str
    expect: str | None = None
    image: Path | None = None
    system: str | None = None

    def chat(self, content: object) -> tuple[Mapping[str, object], ...]:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        return (*opening, {"role": "user", "content": content})

    def row(self, name: str) -> Row:
        """The question as a chat, in the form that we tokenize."""
        images = (self.image,) if self.image else ()
        parts = [*({"type": "image"} for _ in images), {"type": "text", "text": self.text}]
        return Row(name, messages=self.chat(parts), images=images)


@dataclass(frozen=True)
class Probe:
    """A question that has been tokenized and given a token budget."""

    name: str
    question: Question
    row: TokenRow  # by our own reading of the tokenizer, template and processor
    max_tokens: int
    # Asked if the reply is a loop. Greedy decoding sends even a sound model round in circles now
    # and then, but only a stuck one does so whatever the wording.
    reworded: "Probe | None" = None

    @property
    def max_length(self) -> int:
        own = len(self.row.ids) + self.max_tokens
        return max(own, self.reworded.max_length if self.reworded else 0)


@dataclass(frozen=True)
class Reply:
    probe: Probe
    text: str
    ids: tuple[int, ...]
    stopped: bool
    log_probabilities: tuple[float, ...]  # of every token but the first, prompt and reply alike


def make_probes(
    encoder: Encoder, questions: Sequence[Question], max_tokens: int, context: int
) -> list[Probe]:
    """Build the user's probes, between a short and a long built-in one that fit the context."""

    def probe(name: str, question: Question, max_tokens: int) -> Probe:
        is_chat = encoder.tokenizer.chat_template
        row = question.row(name) if is_chat else Row(name, text=question.text)
        encoded = encoder.encode(row, prompt=True)
        return Probe(name, question, encoded, min(max_tokens, context - len(encoded.ids)))

    def fitted(name: str, text: str, max_tokens: int) -> Probe:
        made = probe(name, Question(text), max_tokens)
        while made.max_tokens < min(max_tokens, context // 4) and len(text) > 8:
            made = probe(name, Question(text := text[: len(text) * 3 // 4]), max_tokens)
        return made

    def built_in(name: str, wordings: tuple[str, str], max_tokens: int) -> Probe:
        reworded = fitted(f"{name}, reworded", wordings[1], max_tokens)
        return replace(fitted(name, wordings[0], max_tokens), reworded=reworded)

    own = [probe(f"prompt {n}", question, max_tokens) for n, question in enumerate(questions, 1)]
    short = built_in("short", SHORT_WORDINGS, max_tokens)
    probes = [short, *own, built_in("long", LONG_WORDINGS, LONG_REPLY_TOKENS)]
    if crowded := next((p for p in probes if p.max_tokens < 1), None):
        cause = f"its {len(crowded.row.ids)} tokens fill the model's context of {context}"
        raise FailedError(Problem(cause, crowded.name, "Shorten the prompt."))
    return probes


def ask(server: Server, probe: Probe, route: Route) -> Reply:
    """Send a probe with greedy decoding, and return the reply with its log-probabilities."""
    body = {
        "max_tokens": probe.max_tokens,
        "temperature": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    if route == "chat":
        body |= {"logprobs": True}
        messages = probe.question.chat(content_of(probe.question))
        answer = server.post("/v1/chat/completions", {**body, "messages": messages})
        choice = answer["choices"][0]
        text, prompt = choice["message"]["content"] or "", answer["prompt_logprobs"]
        generated = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    else:
        sent = probe.question.text if route == "text" else list(probe.row.ids)
        answer = server.post("/v1/completions", {**body, "prompt": sent, "logprobs": 0})
        choice = answer["choices"][0]
        text, prompt = choice["text"], choice["prompt_logprobs"]
        generated = choice["logprobs"]["token_logprobs"]
    ids = tuple(choice.get("token_ids") or ())  # old servers do not return them
    scores = (*_prompt_scores(probe, prompt), *generated[: len(ids)])
    return Reply(probe, text, ids, choice["finish_reason"] == "stop", scores)


def content_of(question: Question) -> object:
    if not question.image:
        return question.text
    kind = mimetypes.guess_type(question.image)[0] or "image/png"
    url = f"data:{kind};base64,{base64.b64encode(question.image.read_bytes()).decode()}"
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": question.text},
    ]


def _prompt_scores(probe: Probe, entries: Sequence[Any]) -> list[float]:
    try:
        pairs = zip(probe.row.ids[1:], entries[1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in pairs]
    except (KeyError, ValueError):
        cause = "vLLM turned the prompt into other tokens than transformers does"
        remedy = "Check the tokenizer files and the chat template, and any `args` that change them."
        raise FailedError(Problem(cause, probe.name, remedy)) from None


def end_of_turn(encoder: Encoder) -> int | None:
    """Return the special token that the chat template puts after an assistant's words."""
    chat = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Goodbye"})
    ending, tokenizer = encoder.render(Row("", chat)).rpartition("Goodbye")[2], encoder.tokenizer
    ids = tokenizer.encode(ending, add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    return next((token for token in ids if token in added and added[token].content.strip()), None)
