"""The GPU path at the real shapes and 128 x 2,048 tokens, on a device that only counts."""

import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.schemes import Scheme, preset
from quantship.evaluation import fidelity
from quantship.model import workspace
from quantship.model.batches import TokenRow
from quantship.model.streamed import StreamedModel
from quantship.quantization.calibration import Calibrator
from quantship.quantization.folds import Fold
from quantship.quantization.grid import Grid
from quantship.quantization.layout import quantized_layout
from quantship.quantization.memory import footprint
from quantship.quantization.rescaling import is_rescaled
from quantship.quantization.solver import Solver

from support.metered_gpu import DEVICE, Meter

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
describe = runpy.run_path(BENCHMARKS / "shapes.py")["describe"]
ROWS = [TokenRow((1,) * 2048, "")] * 128
GIB, TERA = 2**30, 10**12
# TFLOP for a block: a forward pass with causal attention, half of each Hessian, and the solves.
# `best` adds a second pass and the cross products. docs/benchmarks.md has the sums.
FLOOR = {
    ("8B", "fast"): 190,
    ("8B", "best"): 390,
    ("30B-A3B", "fast"): 51,
    ("30B-A3B", "best"): 117,
}
NO_JOURNAL = SimpleNamespace(
    resumed=0,
    finished_blocks=tuple,
    add_block=lambda *_: None,
    snapshot_if_due=lambda *_: None,
)


def hollow_model(shape, **changes):
    info = describe(shape, **{"num_hidden_layers": 2} | changes)
    read = lambda t: torch.empty(t.shape, dtype=getattr(torch, t.dtype))  # noqa: E731
    return DenseModel(info, lambda name: read(info.tensors[name]))


def folds_of(structure):
    """What the proof finds in the first block, had it values to try them on."""
    (qkv, out, *rest), norm = structure.blocks[0].stages, "post_attention_layernorm"
    folds = {
        qkv.linears[0]: Fold(*qkv.norm),
        out.linears[0]: Fold(*out.feeders[0], heads=(32, 4 if structure.blocks[0].routers else 8)),
        rest[0].linears[0]: Fold(f"model.layers.0.{norm}", norm),
    }
    if rest[1:]:
        return folds | {rest[1].linears[0]: Fold(*rest[1].feeders[0], heads=(1, 1))}
    return folds | {rest[0].name: Fold("up_proj", rest[0].path, heads=(1, 1))}


@pytest.fixture
def one_block(monkeypatch, tmp_path):
    def measure(shape, effort="fast", method="gptq", memory=79 * GIB, scheme=None, **changes):
        source, format = hollow_model(shape, **changes), "compressed-tensors" if scheme else "gptq"
        scheme = preset(scheme, "bfloat16") if scheme else Scheme(4, 128, symmetric=True)
        planned = quantized_layout(source.info, format, scheme, kv_cache=bool(scheme.inputs))
        solver = Solver(method, effort, Grid(scheme, getattr(torch, planned.dtype)))
        monkeypatch.setattr(workspace, "available_memory", lambda: 240 * GIB)
        with Meter(monkeypatch, memory) as meter:
            calibrator = Calibrator.on(DEVICE, source, planned, solver, None, tmp_path)
            if is_rescaled("gptq", scheme):
                calibrator = replace(calibrator, folds=folds_of(calibrator.model.structure))
            embed = calibrator.model.embed
            calibrator.model.embed = lambda batches: (embed(batches), meter.take())[0]
            block, readings = next(calibrator.blocks(ROWS, NO_JOURNAL)), meter.take()
        size = lambda info: sum(t.size for n, t in info.tensors.items() if ".layers.0." in n)  # noqa: E731
        readings.weights, readings.packed, readings.source = (
            size(source.info),
            size(planned),
            source,
        )
        assert {name: tuple(t.shape) for name, t in block.tensors.items()}.items() <= {
            name: t.shape for name, t in planned.tensors.items()
        }.items()
        return readings

    return measure


@pytest.mark.parametrize(
    ("shape", "effort", "launches", "gib"),
    [
        ("8B", "fast", 4500, 24),
        pytest.param("8B", "best", 16000, 32, marks=pytest.mark.slow),
        ("30B-A3B", "fast", 3500, 28),
        ("30B-A3B", "best", 8000, 36),
    ],
)
def test_a_block_costs_little_more_than_its_arithmetic(one_block, shape, effort, launches, gib):
    found = one_block(shape, effort)
    floor, flops = FLOOR[shape, effort] * TERA, found.flops.total()
    assert 0.95 * floor <= flops <= 1.25 * floor
    assert found.flops[torch.bfloat16] >= 0.9 * flops
    assert found.flops.keys() == {torch.bfloat16, torch.float32}
    assert found.uploaded == found.weights, "only weights go to the device"
    assert 0.99 * found.packed <= found.downloaded <= found.packed, "only packed ones come back"
    assert found.synchronizations <= 12
    assert found.launches <= launches
    assert found.peak <= gib * GIB


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("shape", "scheme", "effort", "gib"),
    [
        ("8B", "W8A8", "best", 32),
        ("8B", "FP8", "fast", 24),
        ("30B-A3B", "NVFP4", "fast", 28),
    ],
)
def test_rounded_inputs_and_their_scales_cost_no_second_pass(one_block, shape, scheme, effort, gib):
    found = one_block(shape, effort, scheme=scheme)
    assert found.flops.total() <= 1.25 * FLOOR[shape, effort] * TERA
    assert found.uploaded == found.weights
    assert found.synchronizations <= 24
    assert found.peak <= gib * GIB


@pytest.mark.parametrize(
    ("method", "effort"), [("gptq", "fast"), pytest.param("awq", "best", marks=pytest.mark.slow)]
)
def test_launches_and_synchronizations_do_not_grow_with_the_experts(one_block, method, effort):
    few, many = (one_block("30B-A3B", effort, method, num_experts=n) for n in (16, 128))
    assert (few.launches, few.synchronizations) == (many.launches, many.synchronizations)


@pytest.mark.parametrize("shape", ["8B", pytest.param("30B-A3B", marks=pytest.mark.slow)])
def test_a_small_gpu_sends_activations_to_the_host_and_stays_within_its_memory(one_block, shape):
    found = one_block(shape, "fast", memory=15 * GIB)
    assert found.downloaded > found.packed + GIB
    assert footprint(found.source.info, 1, 2).weights < found.peak < 15 * GIB
    assert found.synchronizations <= 60, "no batch is waited for"


@pytest.mark.slow
def test_a_float16_model_runs_in_float16(one_block):
    found = one_block("8B", dtype="float16")
    assert found.flops[torch.float16] >= 0.9 * found.flops.total()
    assert found.synchronizations <= 12


def test_evaluation_runs_in_16_bits_in_large_chunks_and_never_waits(monkeypatch, tmp_path):
    source = hollow_model("8B", num_hidden_layers=1)
    with Meter(monkeypatch, 79 * GIB) as meter:
        space = workspace.Workspace(DEVICE, tmp_path)
        models = {name: StreamedModel(source, space, torch.bfloat16) for name in "ab"}
        chunks = [len(tokens) for tokens, _ in fidelity.predictions(models, ROWS[:64])]
    found = meter.take()
    assert sum(chunks) == 64 * 2047
    assert max(chunks) == 4096
    assert found.flops[torch.bfloat16] > 0.999 * found.flops.total()
    assert found.downloaded == 0
    assert found.peak < 20 * GIB


@pytest.mark.slow
def test_the_gpu_benchmark_runs(tmp_path):
    options = ["--shrink=16", "--layers=1", "--no-peer", f"--work={tmp_path}"]
    output = subprocess.check_output([sys.executable, BENCHMARKS / "gpu.py", *options], text=True)
    rows = [line.split(" | ")[:2] for line in output.splitlines()[-4:]]
    assert rows == [[f"| {s}", f"`{e}`"] for s in ("8B", "30B-A3B") for e in ("fast", "best")]
