"""Tokenize only as much of a long text as its first tokens need.

A tokenizer takes some 250 bytes for each character. So it is given the start of the text, and
the last tokens of that are thrown away, since what follows could have changed them.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from quantship.data.replies import agreeing
from quantship.data.tokenizer import Tokenizer

WHOLE_CHARACTERS = 2**17  # a text up to this long is always tokenized whole
_UNSETTLED_TOKENS = 1024
# How a run ends can decide how all of it is split: a token may swallow the spaces before it, and
# digits may be grouped from the right.
_RUN = re.compile(r"\s+|\d+")
_DIGIT_GROUPS, _AFTER_RUN = 12, 64


@dataclass(frozen=True)
class Tokenized:
    """The first tokens of a text, or all of them. The tokenizer adds no special ones."""

    tokenizer: Tokenizer
    text: str  # what the tokenizer was given
    ids: Sequence[int]
    offsets: Sequence[tuple[int, int]] | None  # a slow tokenizer has none
    characters: int  # how many the tokens stand for
    is_whole: bool

    def tokens_of(self, span: range) -> range:
        """The tokens of some characters, with any that straddles one of the ends."""
        if self.offsets:
            start = bisect_right(self.offsets, span.start, key=itemgetter(1))
            return range(start, bisect_left(self.offsets, span.stop, key=itemgetter(0)))
        before, upto = (
            self.tokenizer.encode(self.text[:at], add_special_tokens=False)
            for at in (span.start, span.stop)
        )
        return range(agreeing(before, self.ids), min(len(upto), agreeing(upto, self.ids) + 1))

    def estimated_tokens(self, characters: int) -> int:
        """About how many tokens so many more characters would take."""
        return characters * len(self.ids) // self.characters


def tokenized(tokenizer: Tokenizer, text: str, count: int | None) -> Tokenized:
    """Tokenize a text, or enough of it to have more than `count` of the whole text's tokens."""
    length = WHOLE_CHARACTERS
    while count and length < len(text):
        if len((start := _tokenize(tokenizer, _start_of(text, length), False)).ids) > count:
            return start
        length *= 2
    return _tokenize(tokenizer, text, True)


def _start_of(text: str, length: int) -> str:
    """So much of the text. If that ends in a run of spaces or digits, the run's end comes too."""
    if not (run := _RUN.match(text, length)):
        return text[:length]
    resumed = run.end() - (run.end() - length) % _DIGIT_GROUPS
    return text[:length] + text[resumed : run.end() + _AFTER_RUN]


def _tokenize(tokenizer: Tokenizer, text: str, is_whole: bool) -> Tokenized:
    with_offsets = {"return_offsets_mapping": True} if tokenizer.is_fast else {}
    encoded = tokenizer(text, add_special_tokens=False, verbose=False, **with_offsets)
    ids, offsets = encoded["input_ids"], encoded.get("offset_mapping")
    if is_whole:
        return Tokenized(tokenizer, text, ids, offsets, len(text), True)
    settled = max(0, len(ids) - _UNSETTLED_TOKENS)
    if not offsets:
        characters = len(text) * settled // max(1, len(ids))
        return Tokenized(tokenizer, text, ids[:settled], None, characters, False)
    # BPE joins neighbours, but Unigram and WordPiece judge a word as a whole, however long.
    if type(tokenizer.backend_tokenizer.model).__name__ != "BPE":
        words = encoded.word_ids()
        settled = words.index(words[settled])
    return Tokenized(tokenizer, text, ids[:settled], offsets[:settled], offsets[settled][0], False)
