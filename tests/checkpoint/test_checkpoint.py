import hashlib
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from quantship.checkpoint.bits import pack_bits, unpack_bits
from quantship.checkpoint.description import ModelInfo, describe
from quantship.checkpoint.folder import local_folder, locate_tensors
from quantship.checkpoint.headers import DTYPES, TensorInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.writer import write_checkpoint
from quantship.errors import RefusedError

from support import models

SHARD = "model-00002-of-*.safetensors"


@pytest.fixture
def sharded(tmp_path):
    model = models.make_model()
    return models.save_model(model, tmp_path / "base", torch.bfloat16, max_shard_size="300KB")


@pytest.mark.parametrize("shard_bytes", [200_000, 10**9])
def test_what_we_write_loads_in_transformers(sharded, tmp_path, shard_bytes):
    (sharded / "modeling_custom.py").write_text("# remote code")
    (sharded / "optimizer.pt").touch()
    source, copy = Checkpoint(sharded), tmp_path / "copy"
    digests = write_checkpoint(copy, source.info, source.read, shard_bytes=shard_bytes)

    assert torch.equal(*(models.logits(models.load_model(f)) for f in (sharded, copy)))
    assert (len(digests) > 1) == (shard_bytes < 10**9)
    for name, digest in digests.items():
        assert hashlib.sha256((copy / name).read_bytes()).hexdigest() == digest
        assert all(torch.equal(t, source.read(n)) for n, t in load_file(copy / name).items())
    for name in (
        "tokenizer.json",
        "chat_template.jinja",
        "generation_config.json",
        "modeling_custom.py",
    ):
        assert (copy / name).read_bytes() == (sharded / name).read_bytes()
    assert not (copy / "optimizer.pt").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "shard is missing"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "truncated"),
        (lambda file: file.write_bytes(file.read_bytes()[:40]), "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        (lambda file: file.write_text("<html>Not found</html>"), "not a safetensors file"),
        (lambda file: file.write_bytes(file.read_bytes().replace(b"shape", b"shope")), "damaged"),
    ],
)
def test_a_damaged_shard_is_named(sharded, damage, cause):
    shard = next(sharded.glob(SHARD))
    damage(shard)
    with pytest.raises(RefusedError, match=cause) as raised:
        describe(local_folder(sharded))
    assert raised.value.problems[0].place == str(shard)


def test_an_index_cannot_name_a_file_outside_its_folder(sharded):
    outside = next(sharded.glob(SHARD)).rename(sharded.parent / "outside.safetensors")
    models.edit_json(
        sharded / "model.safetensors.index.json", weight_map={"a": f"../{outside.name}"}
    )
    with pytest.raises(RefusedError, match="shard is missing"):
        describe(local_folder(sharded))


def test_a_value_too_large_for_the_output_type_is_refused(sharded, tmp_path):
    source = Checkpoint(sharded)
    narrow = {name: replace(t, dtype="float16") for name, t in source.info.tensors.items()}
    with pytest.raises(RefusedError, match="too large for float16"):
        write_checkpoint(
            tmp_path / "out", replace(source.info, tensors=narrow), lambda n: source.read(n) * 1e7
        )


@settings(derandomize=True, deadline=None, database=None)
@given(bits=st.integers(2, 8), data=st.data())
def test_packing_is_a_little_endian_bit_stream(bits, data):
    values = data.draw(st.lists(st.integers(0, 2**bits - 1), min_size=1, max_size=100))
    words = pack_bits(torch.tensor([values]), bits)
    stream = sum(value << bits * position for position, value in enumerate(values))
    assert int.from_bytes(words.numpy().tobytes(), "little") == stream
    assert unpack_bits(words, bits, len(values)).tolist() == [values]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    kinds=st.lists(st.tuples(st.sampled_from(sorted(DTYPES)), st.integers(0, 9)), min_size=1),
    shard_bytes=st.sampled_from([64, 10**9]),
)
def test_tensors_are_aligned_and_still_asked_for_in_order(tmp_path_factory, kinds, shard_bytes):
    values = {
        f"layers.{n}.weight": (torch.arange(count) + n).to(getattr(torch, dtype))
        for n, (dtype, count) in enumerate(kinds)
    }
    planned = {name: TensorInfo(d, (n,)) for name, (d, n) in zip(values, kinds, strict=True)}
    folder, asked = tmp_path_factory.mktemp("aligned"), []

    def produce(name):
        asked.append(name)
        return values[name]

    model = ModelInfo("odd", {}, planned, {})
    digests = write_checkpoint(folder, model, produce, shard_bytes=shard_bytes)
    assert asked == list(values)
    for stored in locate_tensors(local_folder(folder)).values():
        assert stored.offset % DTYPES[stored.info.dtype][1] == 0
    found = {}
    for name, digest in digests.items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest
        found |= load_file(folder / name)  # which refuses a file with a hole
    assert {n: t.tolist() for n, t in found.items()} == {n: t.tolist() for n, t in values.items()}


@pytest.mark.parametrize("count", [1024, 1023], ids=["in place", "moved to the end"])
def test_the_writer_lets_go_of_each_tensor(tmp_path, count):
    planned = {f"layers.{n}.weight": TensorInfo("uint8", (count,)) for n in range(100)}
    planned["scale"] = TensorInfo("float32", (1,))
    made, most = [], 0

    def produce(name):
        nonlocal most
        most = max(most, sum(array() is not None for array in made))
        array = np.ones(planned[name].shape, planned[name].dtype)
        made.append(weakref.ref(array))
        return torch.from_numpy(array)

    write_checkpoint(tmp_path, ModelInfo("many", {}, planned, {}), produce)
    assert 1 <= most <= 1 + 2  # each thread may not yet have let go of its last one
