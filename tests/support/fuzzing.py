"""Seeded property tests: settings, and ways to damage a valid input.

QUANTSHIP_FUZZ=N tries N times as many examples, and QUANTSHIP_SEED=N draws other ones.
"""

import copy
import os

from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st

_KEYS = st.text(max_size=4)


def seeded(examples):
    """Decorate a `given` test, so that it tries the same examples on every run."""
    chosen = settings(
        max_examples=examples * int(os.environ.get("QUANTSHIP_FUZZ", 1)),
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate, Phase.shrink],
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(int(os.environ.get("QUANTSHIP_SEED", 0)))(chosen(test))


@st.composite
def damaged(draw, content, pieces=(), within=None):
    """The bytes with a few overwritten, inserted, dropped or copied, or with their end cut off.

    `pieces` mean something in the format. `within` keeps the damage to the first so many bytes.
    """
    noise = st.binary(min_size=1, max_size=2) | st.sampled_from([b"\0", b"\xff" * 8, *pieces])
    rng = draw(st.randoms(use_true_random=True))  # hypothesis's own integers favour the ends
    for _ in range(draw(st.integers(1, 3))):
        at, source = (rng.randint(0, min(len(content), within or len(content))) for _ in range(2))
        new, length = draw(noise), rng.randint(1, 16)
        new, length = rng.choice(
            [
                *[(new, len(new))] * 4,
                *[(new, 0)] * 2,
                (b"", length),
                (content[source : source + length], 0),
                (b"", len(content)),
            ]
        )
        content = content[:at] + new + content[at + length :]
    return content


@st.composite
def edited(draw, value, replacements, keys=_KEYS):
    """A copy of nested lists and mappings, with a few values replaced, added, moved or removed."""
    value, rng = copy.deepcopy(value), draw(st.randoms(use_true_random=True))
    for _ in range(draw(st.integers(1, 2))):
        if not (slots := list(_slots(value))):
            break
        (container, slot), (other, other_slot) = rng.choice(slots), rng.choice(slots)
        match rng.choice(["replace", "replace", "replace", "add", "copy", "remove"]):
            case "replace":
                container[slot] = draw(replacements)
            case "add" if isinstance(container, dict):
                container[draw(keys)] = draw(replacements)
            case "add":
                container.insert(slot, draw(replacements))
            case "copy":
                container[slot] = copy.deepcopy(other[other_slot])
            case "remove":
                del container[slot]
    return value


def _slots(value):
    if isinstance(value, dict | list):
        for slot in value if isinstance(value, dict) else range(len(value)):
            yield value, slot
            yield from _slots(value[slot])
