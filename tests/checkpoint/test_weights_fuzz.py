"""A weights file reads as the library that wrote it reads it. A damaged one is read or refused."""

import io
import json
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict
from contextlib import contextmanager, suppress

import pytest
import safetensors
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantship.checkpoint.folder import local_folder, locate_tensors, tensors_in
from quantship.checkpoint.headers import DTYPES
from quantship.checkpoint.reader import read_tensor
from quantship.errors import RefusedError

from support.fuzzing import damaged, edited, seeded

NUMBERS = st.integers(-2, 40) | st.sampled_from([2**31, 2**63, 2**70, 1.0, True])
JUNK = st.recursive(
    st.none() | NUMBERS | st.sampled_from(["", "F32", "I8", "F4", "a", "../a", "b.safetensors"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("a"), inner),
    max_leaves=3,
)
# Opcodes with absurd numbers, others that call or fill an object, and a name that would run code.
OPCODES = [
    b"r\xff\xff\xff\x0f",
    b"X\xff\xff\xff\x7f",
    b"\x8e\0\0\0\0\1\0\0\0",
    b"J\xff\xff\xff\xff",
]
OPCODES += [b"\x95\0\0\0\0\1\0\0\0", b"\x96\0\0\0\x40\0\0\0\0", b"K\0", b"\x8a\x09" + b"\x7f" * 9]
OPCODES += [b"R", b"b", b"}b", b"0", b"2", b"\x85", b"\x81", b"N", b"Q", b"cos\nabort\n)R"]


@st.composite
def tensors(draw, views=False):
    found = OrderedDict()
    for name in draw(st.lists(st.text(max_size=3), min_size=1, max_size=3, unique=True)):
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        dtype = getattr(torch, draw(st.sampled_from(sorted(DTYPES))))
        found[name] = tensor = torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)
        if views and shape:
            ways = [tensor[1:], tensor[::2], tensor.transpose(0, -1), tensor.expand(2, *shape)]
            found[f"{name}.view"] = draw(
                st.sampled_from([*ways, torch.nn.Parameter(tensor, False)])
            )
    return found


def saved(value, zipped=True, protocol=2):
    stream = io.BytesIO()
    torch.save(value, stream, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return stream.getvalue()


def contents(loaded):
    copies = {name: torch.empty(t.shape, dtype=t.dtype).copy_(t) for name, t in loaded.items()}
    return {name: (t.dtype, t.shape, bytes(t.untyped_storage())) for name, t in copies.items()}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")

    def contents_of(name, content):
        (folder / name).write_bytes(content)
        with little_memory():
            stored = tensors_in(local_folder(folder), name)
        return contents({name: read_tensor(folder, tensor) for name, tensor in stored.items()})

    return contents_of


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
    finally:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 2**27


@seeded(100)
@given(tensors(), st.data())
def test_safetensors(read, values, data):
    whole = safetensors.torch.save(dict(values), {"format": "pt"})
    assert read("a.safetensors", whole) == contents(values)
    end = 8 + int.from_bytes(whole[:8], "little")
    header = json.dumps(data.draw(edited(json.loads(whole[8:end]), JUNK))).encode()
    for content in (
        len(header).to_bytes(8, "little") + header + whole[end:],
        data.draw(damaged(whole, [b"0", b"9", b"-", b" ", b",", b"[]", b"\\ud800"])),
    ):
        try:
            theirs = contents(safetensors.torch.load(content))
        except Exception:
            theirs = None
        with suppress(RefusedError):
            ours = read("a.safetensors", content)
            assert theirs in (None, ours)


@pytest.mark.parametrize("damage", [(b"[8,16]", b"[4,12]"), (b"\n\0", b"\r\n\0")])
def test_tensors_that_moved_in_their_file_are_refused(read, damage):
    values = {name: torch.tensor([10]) for name in "abc"}
    content = safetensors.torch.save(values).replace(*damage)
    with pytest.raises(safetensors.SafetensorError):
        safetensors.torch.load(content)
    with pytest.raises(RefusedError, match="overlap, or leave part"):
        read("a.safetensors", content)


@seeded(100)
@given(st.data())
def test_an_index_of_shards(tmp_path_factory, data):
    (folder := tmp_path_factory.getbasetemp() / "shards").mkdir(exist_ok=True)
    shards = {name: f"{name}.safetensors" for name in "ab"}
    for name, shard in shards.items():
        safetensors.torch.save_file({name: torch.ones(2)}, folder / shard)
    index = {"metadata": {"total_size": 16}, "weight_map": shards}
    for content in (
        json.dumps(data.draw(edited(index, JUNK))).encode(),
        data.draw(damaged(json.dumps(index).encode(), [b"\\u0000", b"\\ud800", b"/", b"[" * 2000])),
    ):
        (folder / "model.safetensors.index.json").write_bytes(content)
        with suppress(RefusedError):
            found = locate_tensors(local_folder(folder))
            assert {name: tensor.file for name, tensor in found.items()}.items() <= shards.items()
            assert found.keys() >= json.loads(content)["weight_map"].keys()


@seeded(60)
@given(tensors(views=True), st.booleans(), st.sampled_from([2, 4, 5]))
def test_what_torch_saves(read, values, zipped, protocol):
    assert read("a.bin", saved(values, zipped, protocol)) == contents(values)


def with_entry(content, name, edit):
    """The archive with one entry edited, and its checksum to match."""
    with (
        zipfile.ZipFile(io.BytesIO(content)) as old,
        zipfile.ZipFile(stream := io.BytesIO(), "w") as new,
    ):
        for entry in old.infolist():
            new.writestr(
                entry, edit(old.read(entry)) if entry.filename.endswith(name) else old.read(entry)
            )
    return stream.getvalue()


STATE = torch.nn.Linear(3, 2).state_dict()
STATE.update(weight=torch.arange(6.0).view(3, 2).T, bias=torch.ones(2).to(torch.float8_e4m3fn))


def legacy_file():
    """The older format names a storage by its address, which would differ from run to run."""
    weight = STATE["weight"]
    address = str(weight.untyped_storage()._cdata).encode()
    content = saved({"weight": weight, "bias": weight[1]}, zipped=False)
    return content.replace(address, b"7" * len(address))


@seeded(200)
@given(st.data())
def test_damaged_pickles(read, data):
    for content in (
        data.draw(damaged(legacy_file(), OPCODES)),
        data.draw(damaged(saved(STATE))),
        with_entry(saved(STATE), "data.pkl", lambda old: data.draw(damaged(old, OPCODES))),
    ):
        with suppress(RefusedError):
            assert all(isinstance(name, str) for name in read("a.bin", content))


class Runs:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return open, (str(self.file), "w")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_is_never_run(read, tmp_path, zipped):
    with pytest.raises(RefusedError, match="would run code"):
        read("a.bin", saved({"a": Runs(tmp_path / "ran")}, zipped))
    assert not (tmp_path / "ran").exists()
    pickle.loads(pickle.dumps(Runs(tmp_path / "ran"))).close()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (saved({"a": torch.ones(1).expand(2**20, 2**20)}), "far larger than the bytes"),
        (saved({"a": torch.ones(2)._neg_view()}), "not a PyTorch file of named tensors"),
        (saved({1: torch.ones(2)}), "not a PyTorch file of named tensors"),
        (with_entry(saved(STATE), "byteorder", lambda _: b"big"), "big-endian"),
        (with_entry(saved(STATE), "data.pkl", lambda _: b"}" + OPCODES[0] + b"."), "not a PyTorch"),
    ],
    ids=["expanded", "negated", "numbered", "big-endian", "memo"],
)
def test_what_would_be_misread_or_fill_memory_is_refused(read, content, words):
    with pytest.raises(RefusedError, match=words):
        read("a.bin", content)
