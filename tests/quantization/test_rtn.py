"""Rounding with no data, one tensor at a time."""

import weakref
from dataclasses import replace

import pytest
import torch

from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme
from quantship.errors import RefusedError
from quantship.model.catalog import structure_of
from quantship.model.fusion import fused
from quantship.progress import silent
from quantship.quantization import rtn
from quantship.quantization.export import planned_loader
from quantship.quantization.grid import Grid
from quantship.quantization.solver import Solver

from support import models
from support.schemes import WHOLE_BLOCKS, describe_quantized

CPU = torch.device("cpu")
PER_TENSOR = Scheme(8, -1, True, "float", rows=-1, scale_dtype="bfloat16")


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A dense model, and one whose files hold its experts as stacks."""
    found = {}
    for name, family in {"dense": "llama", "stacked": "qwen3_moe"}.items():
        model = models.make_model(family, **WHOLE_BLOCKS).bfloat16()
        for number, parameter in enumerate(model.parameters()):  # so that fused parts differ
            parameter.data[..., : parameter.shape[-1] // 2] *= 1 + number % 5
        model.save_pretrained(folder := tmp_path_factory.mktemp(name), save_original_format=False)
        found[name] = Checkpoint(folder).dense()
    assert any(name.endswith("experts.gate_up_proj") for name in found["stacked"].info.tensors)
    return found


@pytest.mark.parametrize(
    ("kind", "scheme", "overrides"),
    [
        ("dense", "W8A8", {"mlp": "FP8_BLOCK"}),
        ("dense", "NVFP4A16", {"o_proj": "MXFP4", "down_proj": "W4AFP8"}),
        ("dense", PER_TENSOR, {"mlp": Scheme(4, 32, False)}),
        ("stacked", "NVFP4A16", {"self_attn": "FP8_DYNAMIC"}),
        ("stacked", PER_TENSOR, {"self_attn": None}),
    ],
)
def test_the_file_holds_what_rounding_each_fused_layer_whole_gives(
    sources, kind, scheme, overrides, tmp_path, monkeypatch
):
    monkeypatch.setattr(rtn, "WEIGHTS_FOR_EACH_THREAD", 48 * 128)  # pieces that cut across blocks
    source = sources[kind]
    planned = describe_quantized(source.info, scheme, overrides)
    done = rtn.round_model(source, planned, CPU, tmp_path, silent)

    written, read = Checkpoint(tmp_path), planned_loader(source, planned)
    assert done.errors.keys() == planned.packed.keys()
    for modules in fused(planned.packed).values():
        weights = [read(f"{module}.weight").float() for module in modules]
        packing, heights = planned.packed[modules[0]], list(map(len, weights))
        solver = Solver("rtn", "fast", Grid(packing.scheme, torch.bfloat16))
        whole, _ = solver.solve(torch.cat(weights)[None], None, modules, parts=heights)
        expected = whole.dequantize()[0].split(heights)
        for module, weight, values in zip(modules, weights, expected, strict=True):
            found = WRITABLE[packing.format].unpack(written.parts(module), packing, print)
            assert torch.equal(found.dequantize(), values)
            error = (torch.dist(values, weight) / weight.norm()).item()
            assert done.errors[module] == pytest.approx(error, rel=0.15)
            assert error < (0.15 if packing.scheme.bits == 4 else 0.03)
        for part in ["weight_global_scale"] * packing.scheme.has_global_scale:
            assert len({written.read(f"{module}.{part}").item() for module in modules}) == 1


@pytest.mark.parametrize(
    ("kind", "scheme", "most"),
    [("dense", "FP8_DYNAMIC", 1), ("dense", "NVFP4A16", 3), ("stacked", "NVFP4A16", 5)],
)
def test_each_weight_is_read_once_and_let_go(sources, kind, scheme, most, tmp_path):
    """Only parts that share a scale are held together, beside the stacks of one block."""
    source, read, held, peak = sources[kind], [], weakref.WeakValueDictionary(), 0
    planned, structure = describe_quantized(source.info, scheme), structure_of(source.info)

    def load(name):
        nonlocal peak
        read.append(name)
        tensor = source.load(name)
        if name not in planned.tensors or name.removesuffix(".weight") in planned.packed:
            held[name] = tensor
            peak = max(peak, len(held))
            assert len(set(map(structure.block_of, held))) == 1
        return tensor

    rtn.round_model(replace(source, load=load), planned, CPU, tmp_path, silent)
    assert sorted(read) == sorted(source.info.tensors)
    assert peak == most


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused_by_name(sources, value, tmp_path):
    source = sources["dense"]

    def load(name):
        tensor = source.load(name)
        if "1.mlp.up_proj" in name:
            tensor[7, 7] = value
        return tensor

    planned = describe_quantized(source.info, "MXFP4A16")
    with pytest.raises(RefusedError, match=r"layers\.1\.mlp\.up_proj: its weight holds NaN"):
        rtn.round_model(replace(source, load=load), planned, CPU, tmp_path, silent)
