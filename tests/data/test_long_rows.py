"""A long row is cut before it is tokenized, and keeps the tokens that the whole would give."""

import random
import re
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, trainers
from tokenizers.models import BPE, Unigram, WordPiece
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from quantship.checkpoint.reader import Checkpoint
from quantship.data import cutting
from quantship.data.prompts import Question
from quantship.data.rows import Row, parse_row
from quantship.data.scoring import cut_off_note
from quantship.data.text_encoder import TextEncoder
from quantship.data.tokens import Encoder
from quantship.errors import FailedError, RefusedError
from quantship.grading.asking import prompt_lengths
from quantship.serving.probes import make_probes

from support import kites, models, templates, vision
from support.steps import run_step

WINDOW, LONG = 2048, 20_000
LONG_TOKEN = f"<|{'long' * 50}|>"


def drawn(pieces, length):
    return "".join(random.Random(0).choices(pieces, k=length))[:length]


WORDS = drawn([f"{word} " for word in kites.WORDS.split()], LONG)
TEXTS = {
    "words": WORDS,
    "spaces": "Hi" + " " * LONG + "there",
    "spaces that a token swallows": "Hi" + " " * LONG + "<mask>" + WORDS,
    "spaces and a line break": "Hi" + " " * LONG + "\n" + WORDS,
    "one letter": "a" * (LONG + 1) + " " + WORDS,
    "CJK": drawn("风筝是红色的", LONG),
    "emoji and accents": drawn(["🪁", "e\u0301", "é", "\r\n"], LONG),
    "long tokens": (LONG_TOKEN + "a") * (LONG // 20),
    **{f"{LONG + n} digits": drawn("12", LONG + n) for n in range(3)},
}


def trained(model, trainer, splitter=None, normalizer=None):
    core = Tokenizer(model)
    core.pre_tokenizer, core.normalizer = splitter, normalizer
    samples = [text[:300] for text in TEXTS.values()] + ["a" * 7, " " * 9]
    core.train_from_iterator(samples, trainer)
    core.add_special_tokens([LONG_TOKEN, AddedToken("<mask>", lstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=core)


def bpe(*parts):
    trainer = trainers.BpeTrainer(vocab_size=200, max_token_length=8, show_progress=False)
    return trained(BPE(), trainer, *parts)


UNKNOWN = {"special_tokens": ["?"], "vocab_size": 90, "show_progress": False}
FROM_THE_RIGHT = pre_tokenizers.Split(Regex(r"\d{1,3}(?=(?:\d{3})*\b)"), "isolated")
TOKENIZERS = {
    "byte-level": lambda: bpe(pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.NFC()),
    "one word, as Llama 2's": lambda: bpe(None, normalizers.Replace(" ", "▁")),
    "digits from the right": lambda: bpe(FROM_THE_RIGHT),
    "unigram": lambda: trained(
        Unigram(), trainers.UnigramTrainer(unk_token="?", **UNKNOWN), pre_tokenizers.Metaspace()
    ),
    "word pieces": lambda: trained(
        WordPiece(unk_token="?"), trainers.WordPieceTrainer(**UNKNOWN), pre_tokenizers.Whitespace()
    ),
    "slow": lambda: ByT5Tokenizer(extra_ids=0),
}


@pytest.fixture
def small_window(monkeypatch):
    monkeypatch.setattr(cutting, "WHOLE_CHARACTERS", WINDOW)


@pytest.fixture
def longest(monkeypatch):
    """The length of the longest text that a fast tokenizer has been given."""
    lengths, real = [0], PreTrainedTokenizerFast._encode_plus

    def counted(self, text, *arguments, **options):
        lengths.append(len(text if isinstance(text, str) else text[0]))
        return real(self, text, *arguments, **options)

    monkeypatch.setattr(PreTrainedTokenizerFast, "_encode_plus", counted)
    return lambda: max(lengths)


@pytest.fixture
def encoder_for(tmp_path):
    def make(template=templates.PLAIN):
        encoder = TextEncoder(tmp_path, {}, False, True, {})
        encoder.tokenizer = kites.byte_tokenizer(template)
        return encoder

    return make


def chat_row(messages):
    return parse_row({"messages": messages}, "row", None)


def many_turns(count):
    return [m for n in range(count) for m in models.chat(f"Is {n % 3} odd?", "Yes" * (n % 3 + 1))]


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_the_first_tokens_are_those_of_the_whole_text(small_window, kind):
    tokenizer, were_cut = TOKENIZERS[kind](), 0
    for name, text in TEXTS.items():
        text = text[-9000:] if "digits" in kind and "digits" in name else text  # a slow pattern
        whole = tokenizer.encode(text, add_special_tokens=False)
        for count in (2, 700):
            found = cutting.tokenized(tokenizer, text, count)
            assert found.ids == whole[: len(found.ids)], name
            assert len(found.ids) > count or found.ids == whole, name
            were_cut += not found.is_whole
    assert were_cut >= 6


@pytest.mark.parametrize(
    "messages",
    [
        models.chat(WORDS, "Yes"),
        models.chat("Hi", WORDS),
        [*models.chat("Hi", "Yes"), *models.chat("Why?", WORDS), *models.chat("So?", "No")],
        many_turns(400),
    ],
    ids=["question", "reply", "middle", "many"],
)
def test_a_long_chat_keeps_its_tokens_and_replies(encoder_for, monkeypatch, longest, messages):
    encoder, row = encoder_for(templates.FORGETS), chat_row(messages)
    with monkeypatch.context() as patch:
        patch.setattr(cutting, "WHOLE_CHARACTERS", WINDOW)
        cut = encoder.encode(row, 200, row.reply_turns)
    assert longest() <= 2 * WINDOW
    whole = encoder.encode(row, 200, row.reply_turns)
    assert (cut.ids, cut.truncated) == (whole.ids, True)
    assert cut.replies[-1].is_estimated
    for ours, exact in zip(cut.replies, whole.replies, strict=True):
        assert (ours.turn, ours.missing) == (exact.turn, exact.missing)
        assert min(ours.tokens.start, 200) == min(exact.tokens.start, 200)
        slack = 0.1 if ours.is_estimated else 0
        assert ours.tokens.stop == pytest.approx(exact.tokens.stop, rel=slack)


def test_the_note_gives_a_vast_rows_length_roughly_and_the_others_exactly(
    encoder_for, small_window
):
    chats = [models.chat("Hi", WORDS), models.chat("Hi", "a" * 100), models.chat("Hi", "Yes")]
    rows = [
        encoder_for().encode(parse_row({"messages": c}, f"rows:{n}", None), 64)
        for n, c in enumerate(chats, 1)
    ]
    (note,) = cut_off_note(rows)
    about = re.search(r"about ([\d,]+000) ", note)[1]
    assert int(about.replace(",", "")) == pytest.approx(LONG, rel=0.05)
    assert note == (
        "`max_length: 64` cuts off the reply in 2 of its 3 rows (rows:1, rows:2). rows:1 would "
        f"need up to about {about} tokens. `max_length: 122` keeps every other reply whole."
    )


NAMES = "PLAIN FORGETS OPENS_A_THOUGHT MOVES_THE_SYSTEM NO_GENERATION_PROMPT TWO_ENDS ENDS_THE_CHAT"
NAMES += " STOPS_AT_THE_NEXT_TURN PROSE HINTS_AT_THE_LAST_QUESTION COUNTS"


@pytest.mark.parametrize("template", NAMES.split())
def test_late_replies_of_a_long_chat_are_found_as_early_ones_are(encoder_for, template):
    encoder = encoder_for(getattr(templates, template))
    row = chat_row([{"role": "system", "content": "Be brief"}, *many_turns(43)])
    tokens = encoder.encode(row, turns=row.reply_turns)
    found = [encoder.decode(tokens.ids[r.tokens.start : r.tokens.stop]) for r in tokens.replies]
    assert found[:-1] == found[:3] * 14
    assert all(reply.count("Yes") == n % 3 + 1 for n, reply in enumerate(found))


@pytest.mark.parametrize("reads_ends", [False, True])
def test_finding_replies_is_linear_in_the_messages(encoder_for, reads_ends):
    def messages_written(turns):
        last = "{{ m.content[-1] }}" if reads_ends else ""
        encoder = encoder_for(
            templates.FORGETS.replace("{{ m.content }}", "{{ m.content }}" + last)
        )
        real, written = encoder.tokenizer.apply_chat_template, []

        def counted(chat, **options):
            written.append(len(chat))
            return real(chat, **options)

        encoder.tokenizer.apply_chat_template = counted
        row = chat_row(many_turns(turns))
        assert all(r.tokens for r in encoder.encode(row, turns=row.reply_turns).replies)
        return sum(written)

    few, more, most = map(messages_written, (50, 100, 150))
    assert most - more <= 1.05 * (more - few)


def test_no_step_tokenizes_a_vast_row_whole(inputs, tmp_path, longest):
    rows = [{"messages": models.chat("Hi", WORDS * 50)}, {"text": WORDS * 50}]
    models.write_rows(data := tmp_path / "rows.jsonl", rows)
    sampling = {"data": str(data), "max_length": 64}
    quantized = run_step("quantize", inputs / "base", tmp_path, calibration=sampling, effort="fast")
    assert quantized.metrics["calibration_tokens"] == 128
    run_step("publish", inputs / "base", tmp_path, to=str(to := tmp_path / "published"))
    evaluated = run_step("evaluate", inputs / "base", tmp_path, previous=str(to), **sampling)
    assert (evaluated.metrics["rows_compared"], evaluated.metrics["regression"]) == (2, 0)
    assert "would need up to about" in evaluated.notes

    encoder = Encoder(Checkpoint(inputs / "base"))
    with pytest.raises(FailedError, match=r"its over \d+ tokens leave no room"):
        make_probes(encoder, [Question(WORDS * 50)], 8, 512)
    case = SimpleNamespace(prompt=Row("row", ({"role": "user", "content": WORDS * 50},)))
    with pytest.raises(RefusedError, match=r"the prompt takes over \d+ tokens"):
        prompt_lengths([case], encoder, 512)
    assert longest() < 1.1 * cutting.WHOLE_CHARACTERS


def test_a_long_row_with_an_image(tmp_path, monkeypatch):
    encoder = Encoder(Checkpoint(vision.seeing_model("qwen2_5_vl", tmp_path / "base")))
    vision.image_rows(tmp_path, count=2)

    def encoded(question, reply):
        record = {"messages": models.chat(question, reply), "images": ["images/1.png"]}
        return encoder.encode(parse_row(record, "row", tmp_path), 100)

    whole = encoded("<image>Red?", WORDS)
    monkeypatch.setattr(cutting, "WHOLE_CHARACTERS", WINDOW)
    cut = encoded("<image>Red?", WORDS)
    assert (cut.ids, cut.replies[0].tokens.start) == (whole.ids, whole.replies[0].tokens.start)
    assert cut.replies[0].is_estimated
    with pytest.raises(RefusedError, match="would cut an image"):
        encoded(f"{WORDS}<image>", "Yes")
