"""Every method on every kind of grid."""

from dataclasses import replace
from operator import itemgetter

import pytest
import torch

from quantship.checkpoint import formats
from quantship.checkpoint.numbers import FP4, FP8, power_of_two_below
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import preset
from quantship.quantization import awq, gptq
from quantship.quantization.grid import Grid, join_rows, round_to_nearest
from quantship.quantization.hessian import Statistics, factor
from quantship.quantization.levels import Floats
from quantship.quantization.ops import triton_ops
from quantship.quantization.solver import Solver
from quantship.quantization.workers import Team

from support.metered_gpu import DEVICE, Meter

SCHEMES = ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "MXFP4", "W4AFP8"]
SHARING = ["FP8", "FP8_BLOCK", "NVFP4"]
PARTS = (136, 24)  # the first ends in a short block


def grid_of(name, dtype="bfloat16"):
    return Grid(preset(name, dtype), getattr(torch, dtype))


def make_layer(name, members=1):
    """Two joined linears whose rows differ in size. FP8 blocks end in a short one each way."""
    torch.manual_seed(0)
    inputs = {"FP8_BLOCK": 160, "W4AFP8": 256}.get(name, 96)
    weight = torch.randn(members, sum(PARTS), inputs) * torch.logspace(-2, -1, sum(PARTS))[:, None]
    mixing = torch.randn(inputs, inputs) * torch.logspace(0, -1.5, inputs)[:, None]
    tokens = torch.randn(members, 400, inputs) @ mixing * (0.5 + torch.rand(inputs))
    return weight, Statistics(tokens.mT @ tokens, torch.full((members,), 1e5))


def make_fisher():
    gradients = torch.randn(200, sum(PARTS))
    return gradients.T @ gradients


def cost(weight, packed, seen):
    error = weight - packed.dequantize()
    return ((error @ seen.hessian) * error).sum().item()


def stored_and_read(packed):
    storage = formats.storage("compressed-tensors", packed.scheme)
    parts, shape = storage.pack(packed), tuple(packed.codes.shape)
    layout = storage.layout(*shape, packed.scheme)
    parts = {name: part.to(getattr(torch, layout[name].dtype)) for name, part in parts.items()}
    return storage.unpack(parts, Packing(storage.name, shape, packed.scheme, tuple(parts)), print)


@pytest.mark.parametrize("number", [FP4, FP8])
def test_floats_round_to_the_nearest_value_with_ties_to_an_even_code(number):
    levels, codes = Floats(number), torch.arange(1 << number.bits - 1, dtype=torch.uint8)
    held = number.decode(codes[:127])
    ties = (held[1:] + held[:-1]) / 2
    sizes = torch.cat([held, ties * (1 - 2**-20), ties * (1 + 2**-20), ties, held[-1:] * 9])
    even = held[1:].where(codes[1 : len(held)] % 2 == 0, held[:-1])
    expected = torch.cat([held, held[:-1], held[1:], even, held[-1:]])
    values, expected = torch.cat([sizes, -sizes]), torch.cat([expected, -expected])

    assert torch.equal(levels.nearest(values), expected)
    assert torch.equal(levels.rounder(values)(values * 4, torch.tensor(4.0)), expected)
    assert torch.equal(number.decode(levels.encode_(values, torch.zeros(()))), expected)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_method_beats_the_last_and_the_file_holds_just_what_it_solved(name):
    (weight, seen), costs = make_layer(name), []
    for method, effort, fisher in [
        ("rtn", "best", None),
        ("awq", "fast", None),
        ("gptq", "fast", None),
        ("gptq", "best", None),
        ("gptq", "max", make_fisher()),
    ]:
        solver = Solver(method, effort, grid_of(name))
        packed, _ = solver.solve(weight, None if method == "rtn" else seen, "a", fisher, PARTS)
        costs.append(cost(weight, packed, seen))
        for rows in ((0, PARTS[0]), (PARTS[0], sum(PARTS))):
            linear = packed.rows(*rows).map(itemgetter(0))
            assert torch.equal(stored_and_read(linear).dequantize(), linear.dequantize())
        if name in ("FP8", "NVFP4"):
            assert len((packed.scales if name == "FP8" else packed.global_scales).unique()) == 1
    rounded, searched, fast, best, _ = costs
    assert best < fast < 0.5 * rounded
    assert searched <= 1.05 * rounded


@pytest.mark.parametrize(
    ("name", "most"), [("NVFP4", 0.75), ("MXFP4", 0.99), ("FP8_DYNAMIC", 0.75), ("W4AFP8", 0.75)]
)
def test_the_search_lowers_the_weighted_error(name, most):
    weight, grid = make_layer(name)[0], grid_of(name)
    importance = torch.randn(1, weight.shape[2]).mul(2).exp()
    plain, searched = (
        ((round_to_nearest(weight, grid, each).dequantize() - weight).square() * importance).sum()
        for each in (None, importance)
    )
    assert searched < most * plain


@pytest.mark.parametrize("name", ["NVFP4A16", "MXFP4A16"])
def test_awq_protects_a_large_channel_with_a_scaling_that_can_be_undone(name):
    weight, grid = make_layer(name)[0], grid_of(name)
    seen = Statistics(torch.diag(1 + 400.0 * (torch.arange(96) % 32 == 0))[None], torch.ones(1))
    scaling = awq.search_scaling(weight, seen.hessian, grid, undoable=power_of_two_below)
    assert torch.equal(scaling, power_of_two_below(scaling))

    plain = cost(weight, round_to_nearest(weight, grid), seen)
    seen.rescale(scaling)
    assert cost(weight * scaling, round_to_nearest(weight * scaling, grid), seen) < 0.95 * plain


def test_nvfp4_takes_the_scale_that_puts_a_groups_largest_weight_at_4_if_that_fits():
    weight = torch.tensor([4.0, 3, -3, 1.5] * 4).expand(1, 2, 16) * torch.tensor([[1.75], [0.125]])
    assert not torch.equal(round_to_nearest(weight, grid_of("NVFP4")).dequantize(), weight)
    searched = round_to_nearest(weight, grid_of("NVFP4"), torch.ones(1, 16))
    assert torch.equal(searched.dequantize(), weight)


def test_nvfp4_gains_from_choosing_each_scale_in_its_turn():
    weight, grid = make_layer("NVFP4", members=2)[0], grid_of("NVFP4")
    tokens = torch.randn(2, 400, 96) + torch.randn(2, 400, 24) @ torch.randn(24, 96) / 3
    seen = Statistics(tokens.mT @ tokens, torch.full((2,), 400))
    beforehand, in_turn = (
        cost(weight, gptq.solve(weight, factor(seen.hessian, "ab", 0.02, size), grid), seen)
        for size in (1, gptq.solved_together(grid, weight.shape[2]))
    )
    assert in_turn < beforehand


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", SCHEMES)
def test_zeros_and_extreme_sizes_survive_the_file(name, dtype):
    weight, seen = make_layer(name, members=3)
    weight[0, :4], weight[1], weight[2, 5, 5], weight[2, 6] = 0, 0, 300, weight[2, 6] * 1e-6
    packed, _ = Solver("gptq", "fast", grid_of(name, dtype)).solve(weight, seen, "abc")
    found = torch.stack([stored_and_read(packed.map(itemgetter(n))).dequantize() for n in range(3)])
    assert torch.equal(found, packed.dequantize())
    assert not found[0, :4].any()
    assert not found[1].any()
    assert found[2, 5, 5].item() == pytest.approx(300, rel=0.15)


@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_no_servers_own_rounding_moves_a_scale(method):
    def solved(name):
        weight, seen = make_layer(name)
        weight[0, 0, :32] *= 1e-6
        weight[0, 1] *= 1e-6  # all of it: GPTQ moves a row's errors into its small groups
        return Solver(method, "best", grid_of(name)).solve(weight, seen, "a")[0]

    def is_power_of_two(values):
        return bool((values.frexp().mantissa == 0.5).all())

    assert is_power_of_two(solved("FP8_BLOCK").scales), "DeepGEMM takes no others"
    nvfp4 = solved("NVFP4")
    assert is_power_of_two(nvfp4.global_scales)
    assert nvfp4.stored_scales().float().min() == 2**-6, "Marlin reads a subnormal one as 0"

    scales = solved("W4AFP8").scales  # CUTLASS has e4m3 scales, and a float32 for each row
    unit = scales.amax(-1, keepdim=True) / 448
    eighths = ((scales / unit).to(torch.float8_e4m3fn).float() / 8).to(torch.float8_e4m3fn)
    assert torch.equal(eighths.float() * 8 * unit, scales)


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK"])
@pytest.mark.parametrize("method", ["rtn", "gptq"])
def test_an_outlier_under_a_shared_scale_keeps_its_value(method, name):
    weight, seen = make_layer(name)
    weight[0, 3, 5] = 8.5  # halfway between two levels, under a power of two
    packed, _ = Solver(method, "fast", grid_of(name)).solve(weight, seen, "a")
    assert packed.dequantize()[0, 3, 5].item() == pytest.approx(8.5, rel=0.005)
    if name == "FP8_BLOCK":
        assert (packed.scales.frexp().mantissa != 0.5).sum() == 128, "the rows of one block"


class Apart(Team):
    """A worker that keeps its own share, for the test to join."""

    def agreed(self, tensor):
        return tensor

    def gather(self, part, axis, count):
        return part


@pytest.mark.parametrize("name", SHARING)
def test_workers_that_split_the_rows_keep_the_scales_that_rows_share(name):
    (weight, seen), solver = make_layer(name), Solver("gptq", "fast", grid_of(name))
    whole, *shares = (
        replace(solver, team=team).solve(weight, seen, "a", parts=PARTS)[0]
        for team in (Team(), Apart(0, 3), Apart(1, 3), Apart(2, 3))
    )
    joined, shared = join_rows(shares), "global_scales" if name == "NVFP4" else "scales"
    assert torch.equal(getattr(joined, shared), getattr(whole, shared))
    assert (joined.codes == whole.codes).float().mean() > 0.98


@pytest.mark.parametrize("name", SHARING)
def test_each_expert_of_a_stack_has_scales_of_its_own(name):
    weight = make_layer(name)[0] * torch.tensor([1.0, 64])[:, None, None]
    small, large = round_to_nearest(weight, grid_of(name)).dequantize()
    assert torch.equal(small * 64, large)


@pytest.mark.parametrize("name", ["FP8_BLOCK", "NVFP4", "MXFP4", "W4AFP8"])
def test_on_a_gpu_a_solve_waits_only_to_see_that_it_factored(name, monkeypatch):
    weight, seen = make_layer(name)
    with Meter(monkeypatch, 2**30) as meter:
        seen = Statistics(seen.hessian.to(DEVICE), seen.tokens.to(DEVICE))
        weight, solver = weight.to(DEVICE), Solver("gptq", "fast", grid_of(name), triton_ops())
        meter.take()
        packed, _ = solver.solve(weight, seen, "a", parts=PARTS)
        found = meter.take()
    assert packed.codes.shape == weight.shape
    assert (found.synchronizations, found.uploaded, found.downloaded) == (1, 0, 0)
