"""Past a limit comes a clear refusal, within a cap on memory and processor time."""

import io
import json
import subprocess
from contextlib import suppress

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from quantship.checkpoint.headers import DTYPES, TensorInfo, encode_header, read_header
from quantship.errors import RefusedError
from quantship.spec.loading import load_spec
from quantship.steps import STEPS

from support.project import PUBLISH

CAPPED = ["sh", "-c", 'ulimit -v 1000000 -t 30; exec "$@"', "sh"]
LAUGHS = "a0: &a0 [ha, ha]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12)
)
HUGE = 2**34  # and sparse
OVERSIZED = {
    "spec size": ("spec.yaml", b"", HUGE, "too large for a spec"),
    "nesting": ("spec.yaml", b"a: " + b"[" * 400_000, None, "nests over 32"),
    "aliases": ("spec.yaml", LAUGHS.encode(), None, "expands to over"),
    "long aliases": (
        "spec.yaml",
        b"a: &a " + b"x" * 500_000 + b"\nb: [" + b"*a," * 50_000 + b"]",
        None,
        "expands to over",
    ),
    "own alias": ("spec.yaml", b"a: &a [*a]", None, "nests over 32"),
    "steps": ("spec.yaml", b"steps:\n" + b"- uses: align\n" * 5000, None, "at most 200"),
    "row": ("heldout.jsonl", b'{"text": "', HUGE, "characters long"),
    "row nesting": ("heldout.jsonl", b'{"text": ' + b"[" * 10**6, None, "nests too deep"),
    "header": (
        "base/model.safetensors",
        (2**33).to_bytes(8, "little") + b"{",
        HUGE,
        "header is over",
    ),
    "config nesting": ("base/config.json", b"[" * 10**6, None, "nests too deep"),
}
SEEDED = settings(max_examples=200, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("limit", OVERSIZED)
def test_what_is_over_a_limit_is_refused(project, limit):
    name, start, size, words = OVERSIZED[limit]
    project.write({"uses": "evaluate", "data": "heldout.jsonl"})
    with (project.folder / name).open("wb") as file:
        file.write(start)
        file.truncate(size)
    done = subprocess.run([*CAPPED, *project.command("plan")], capture_output=True, text=True)
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.parametrize(
    "name", ["../up", "/root", "a/b", "..", ".hidden", "a\nb", "a\n", "x" * 300]
)
def test_names_cannot_leave_their_folder(project, name):
    for steps, top in (([PUBLISH], {"name": name}), ([PUBLISH | {"id": name}], {})):
        with pytest.raises(RefusedError, match="cannot be a name"):
            load_spec(project.write(*steps, **top))


KEYS = sorted({name for step in STEPS.values() for name in step.options.model_fields})
KEYS += "id from needs timeout retries name model target schedule cron timezone vllm".split()
WORDS = st.sampled_from([*STEPS, "model", "auto", ".", "~", "${A}", "1e-2", "90m", "", "'"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6) | WORDS
VALUES = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=2)
    ),
    max_leaves=4,
)
MAPPINGS = st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=2)
STEP = st.builds(lambda uses, rest: {"uses": uses} | rest, st.sampled_from(list(STEPS)), MAPPINGS)


@SEEDED
@given(st.lists(STEP | VALUES, max_size=3), MAPPINGS, st.integers(0, 300), st.binary(max_size=2))
def test_any_spec_loads_or_is_refused_with_a_place(tmp_path_factory, steps, top, at, noise):
    text, file = (
        yaml.safe_dump(top | {"steps": steps}).encode(),
        tmp_path_factory.getbasetemp() / "any.yaml",
    )
    for content in (text, text[:at] + noise + text[at:]):
        file.write_bytes(content)
        try:
            assert load_spec(file).steps
        except RefusedError as error:
            assert all("any.yaml" in problem.place for problem in error.problems)


TENSORS = st.builds(
    TensorInfo, st.sampled_from(list(DTYPES)), st.lists(st.integers(0, 3), max_size=3).map(tuple)
)


@SEEDED
@given(st.dictionaries(st.text(max_size=4), TENSORS, min_size=1, max_size=3), VALUES, st.data())
def test_a_header_reads_back_and_a_damaged_one_never_points_outside_its_file(tensors, junk, data):
    header = encode_header(tensors)
    whole = header + bytes(sum(tensor.size for tensor in tensors.values()))
    assert {n: t.info for n, t in read_header(io.BytesIO(whole), "", "").items()} == tensors

    entries, at = json.loads(header[8:]), data.draw(st.integers(0, len(whole) - 1))
    entries[next(iter(tensors))][data.draw(st.sampled_from(["dtype", "shape", "data_offsets"]))] = (
        junk
    )
    edited = json.dumps(entries).encode()
    edited = len(edited).to_bytes(8, "little") + edited + whole[len(header) :]
    for damaged in (
        edited,
        whole[:at] + data.draw(st.binary(min_size=1, max_size=1)) + whole[at + 1 :],
    ):
        with suppress(RefusedError):
            for tensor in read_header(io.BytesIO(damaged), "", "").values():
                assert 8 <= tensor.offset <= tensor.offset + tensor.info.size <= len(damaged)
    with pytest.raises(RefusedError):
        read_header(io.BytesIO(whole[:at]), "", "")
