"""Peak memory and time for tokenizing one row of 8 million characters, of each kind.

python benchmarks/long_rows.py MODEL_FOLDER
"""

import random
import resource
import subprocess
import sys
import time
from pathlib import Path

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import parse_row
from quantship.data.tokens import Encoder

CHARACTERS, MAX_LENGTH = 8_000_000, 2048


def repeated(pieces, length=CHARACTERS):
    block = "".join(random.Random(0).choices(pieces, k=10_000))
    return (block * (length // len(block) + 1))[:length]


def words(length=CHARACTERS):
    return repeated(["the ", "red ", "kite ", "flies ", "over ", "Oslo. "], length)


def turn(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


ROWS = {
    "text": lambda: {"text": words()},
    "spaces": lambda: {"text": "Hi" + " " * CHARACTERS + "there"},
    "CJK": lambda: {"text": repeated("风筝是红色的")},
    "one reply": lambda: {"messages": turn("Hi", words())},
    "100,000 messages": lambda: {"messages": turn(words(80), words(80)) * 50_000},
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(model, kind):
    encoder = Encoder(Checkpoint(Path(model)))
    encoder.encode(parse_row({"messages": turn("Hi", "Yes")}, "warm-up", Path()))
    row = parse_row(ROWS[kind](), kind, Path())
    before, started = peak_mib(), time.process_time()
    encoder.encode(row, MAX_LENGTH, turns=row.reply_turns)
    print(f"| {kind} | {peak_mib() - before:,.0f} MiB | {time.process_time() - started:.1f} s |")


if __name__ == "__main__":
    if sys.argv[2:]:
        measure(*sys.argv[1:])
    else:
        for kind in ROWS:  # each in a process of its own, since a peak never falls
            subprocess.run([sys.executable, __file__, sys.argv[1], kind], check=True)
