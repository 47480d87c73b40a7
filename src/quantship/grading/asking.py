"""Ask a server many cases at once, and mark its replies."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from quantship.data.tokens import Encoder
from quantship.errors import FailedError, refusal
from quantship.grading.cases import Case
from quantship.grading.marking import Mark, fault
from quantship.grading.schemas import Schema
from quantship.progress import Progress
from quantship.serving.chat import CHAT_ROUTE, Answer, as_served, chat_request, read_answer
from quantship.serving.server import Server

SPARE_TOKENS = 64  # vLLM may write a prompt's tools a little longer than we do


def prompt_lengths(cases: Sequence[Case], encoder: Encoder, context: int) -> list[int]:
    """Count each prompt's tokens, and refuse one that leaves no room for a reply."""
    lengths = []
    for case in cases:
        prompt = encoder.encode_request(as_served(case.prompt), context)
        lengths.append(len(prompt.ids))
        if lengths[-1] >= context:
            cause = f"the prompt takes {prompt.length_text} tokens, and the context holds {context}"
            remedy = "Shorten the row, or raise `max_model_len` under `target.serve`."
            raise refusal(cause, case.prompt.place, remedy)
    return lengths


def ask_all(
    server: Server,
    encoder: Encoder,
    cases: Sequence[Case],
    lengths: Sequence[int],
    max_tokens: int,
    concurrency: int,
    progress: Progress,
) -> list[Answer]:
    """Return the answers in the cases' order. The first failure drops the requests not yet sent."""

    def ask(case: Case, length: int) -> dict[str, object]:
        request = chat_request(case.prompt, max_tokens)
        if length + SPARE_TOKENS + max_tokens > server.max_length:
            del request["max_tokens"]  # so vLLM allows all that is left of the context
        try:
            return dict(server.post(CHAT_ROUTE, request))
        except FailedError as error:
            raise FailedError(*(p.within(case.prompt.place) for p in error.problems)) from None

    pool = ThreadPoolExecutor(concurrency)
    try:
        progress("asking vLLM", 0, len(cases))
        asked = [pool.submit(ask, *pair) for pair in zip(cases, lengths, strict=True)]
        for done, request in enumerate(as_completed(asked), 1):
            request.result()
            progress("asking vLLM", done, len(cases))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return [read_answer(request.result(), encoder.tokenizer) for request in asked]


def mark(case: Case, answer: Answer, schema: Schema | None) -> Mark:
    why = fault(case.match, case.expected, answer, schema)
    expected = case.expected.text
    if schema:
        expected = "JSON that is valid against the schema"
    elif case.match == "tool-call" and not case.expected.tool_calls:
        expected = f"no call, as in: {expected}" if expected else "no call"
    return Mark(
        case.prompt.place,
        case.ask,
        expected,
        answer.reasoning if answer.still_thinking else answer.text,
        score=0 if why else 1,
        why=why,
        cut_off="" if answer.stopped else "thinking" if answer.still_thinking else "answering",
    )
