"""What we ask a served model, and how its replies are read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from quantship.data.prompts import Question
from quantship.data.rows import Row
from quantship.data.tokens import Encoder, Tokenizer
from quantship.errors import FailedError, Problem
from quantship.model.batches import TokenRow
from quantship.serving.chat import CHAT_ROUTE, Answer, as_served, chat_request, read_answer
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
OTHER_TOKENS = (
    "Check the tokenizer files and the chat template, and any `args` that change them. "
    "Template kwargs belong in `target.serve`, where quantship applies them too."
)

Route = Literal["chat", "text", "tokens"]  # the form in which a prompt is sent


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
    def is_built_in(self) -> bool:
        return self.name.startswith(("short", "long"))

    @property
    def margin(self) -> int:
        """The tokens that vLLM may add, since it writes tools and earlier turns in its own way."""
        chat = self.question.chat
        is_rewritten = chat and (chat.tools or any(m["role"] == "assistant" for m in chat.messages))
        return len(self.row.ids) // 8 + 16 if is_rewritten else 0

    @property
    def max_length(self) -> int:
        own = len(self.row.ids) + self.margin + self.max_tokens
        return max(own, self.reworded.max_length if self.reworded else 0)


@dataclass(frozen=True)
class Reply:
    probe: Probe
    answer: Answer
    ids: tuple[int, ...]  # with those of its reasoning
    log_probabilities: tuple[float, ...]  # of every token but the first, prompt and reply alike
    rewritten: bool = False  # the probe's row has vLLM's tokens, which were not ours


def make_probes(
    encoder: Encoder, questions: Sequence[Question], max_tokens: int, context: int
) -> list[Probe]:
    """Build the user's probes, between a short and a long built-in one that fit the context."""

    def probe(name: str, question: Question, max_tokens: int) -> Probe:
        is_chat = encoder.tokenizer.chat_template
        row = as_served(question.row(name)) if is_chat else Row(name, text=question.text)
        made = Probe(name, question, encoder.encode_request(row, context), max_tokens=0)
        return replace(made, max_tokens=min(max_tokens, context - made.max_length))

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
        cause = f"its {crowded.row.length_text} tokens leave no room in the context of {context}"
        remedy = "Shorten the prompt, or raise `max_model_len` if `target.serve` sets it."
        raise FailedError(Problem(cause, crowded.name, remedy))
    return probes


def ask(server: Server, probe: Probe, route: Route, tokenizer: Tokenizer) -> Reply:
    """Send a probe with greedy decoding, and return the reply with its log-probabilities."""
    body = {
        "max_tokens": probe.max_tokens,
        "temperature": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
    }
    if route == "chat":
        chat = chat_request(probe.question.row(probe.name), probe.max_tokens)
        response = server.post(CHAT_ROUTE, {**chat, **body, "logprobs": True})
        choice, prompt = response["choices"][0], response["prompt_logprobs"]
        generated = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    else:
        sent = probe.question.text if route == "text" else list(probe.row.ids)
        response = server.post("/v1/completions", {**body, "prompt": sent, "logprobs": 0})
        choice = response["choices"][0]
        prompt, generated = choice["prompt_logprobs"], choice["logprobs"]["token_logprobs"]
    ids = tuple(choice.get("token_ids") or ())  # old servers do not return them
    theirs = tuple(response.get("prompt_token_ids") or probe.row.ids)
    if rewritten := bool(probe.margin and not probe.row.image_inputs and theirs != probe.row.ids):
        probe = replace(probe, row=replace(probe.row, ids=theirs))
    scores = (*_prompt_scores(probe, prompt), *generated[: len(ids)])
    return Reply(probe, read_answer(response, tokenizer), ids, scores, rewritten)


def _prompt_scores(probe: Probe, entries: Sequence[Any]) -> list[float]:
    try:
        pairs = zip(probe.row.ids[1:], entries[1:], strict=True)
        return [entry[str(token)]["logprob"] for token, entry in pairs]
    except (KeyError, ValueError):
        cause = "vLLM turned the prompt into other tokens than transformers does"
        raise FailedError(Problem(cause, probe.name, OTHER_TOKENS)) from None


def end_of_turn(encoder: Encoder) -> int | None:
    """Return the special token that the chat template puts after an assistant's words."""
    chat = ({"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Goodbye"})
    ending, tokenizer = encoder.render(Row("", chat)).rpartition("Goodbye")[2], encoder.tokenizer
    ids = tokenizer.encode(ending, add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    return next((token for token in ids if token in added and added[token].content.strip()), None)
