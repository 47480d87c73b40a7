import pytest
import torch

from quantship.checkpoint.packed import Scheme
from quantship.quantization import gptq
from quantship.quantization.grid import Grid, fit_grid, round_to_nearest
from quantship.quantization.hessian import add_gram, factor, mirrored

GRID = Grid(Scheme(4, 32, symmetric=False), torch.float16)


def hessian_of(inputs):
    upper = torch.zeros(inputs.shape[1], inputs.shape[1])
    for part in inputs.split(100):
        add_gram(upper, part)
    return mirrored(upper)


@pytest.fixture
def layer():
    torch.manual_seed(0)
    mixing = torch.randn(160, 160) * torch.logspace(0, -1.5, 160)[:, None]
    return torch.randn(48, 160) * 0.05, torch.randn(512, 160) @ mixing


def output_error(weight, packed, inputs):
    return ((weight - packed.dequantize()) @ inputs.T).norm() / (weight @ inputs.T).norm()


def test_half_of_the_product_gives_the_whole_hessian(layer):
    _, inputs = layer
    torch.testing.assert_close(hessian_of(inputs), inputs.T @ inputs, atol=1e-2, rtol=1e-4)


def test_one_cholesky_gives_the_codes_of_the_published_algorithm(layer):
    weight, inputs = layer
    factored = factor(hessian_of(inputs), "layer")
    packed = gptq.solve(weight, factored, GRID)

    # Algorithm 1 of the GPTQ paper, column by column in float64, on the same grid and order.
    remaining = weight[:, factored.order].double()
    inverse = torch.linalg.cholesky(torch.linalg.inv(factored.matrix.double()), upper=True)
    codes = torch.zeros_like(weight)
    for j, column in enumerate(factored.order):
        scale, zero = packed.scales[:, column // 32], packed.zeros[:, column // 32]
        codes[:, column] = ((remaining[:, j] / scale).round() + zero).clamp(0, 15)
        miss = remaining[:, j] - (codes[:, column] - zero) * scale
        remaining[:, j:] -= torch.outer(miss / inverse[j, j], inverse[j, j:])
    assert (codes == packed.codes).float().mean() > 0.995


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [32, -1])
def test_each_refinement_lowers_the_output_error(layer, symmetric, group):
    weight, inputs = layer
    grid, factored = (
        Grid(Scheme(4, group, symmetric), torch.float16),
        factor(hessian_of(inputs), ""),
    )
    solutions = [gptq.solve(weight, factored, grid, refine) for refine in (False, True)]
    rounded, solved, swept = (
        output_error(weight, packed, inputs)
        for packed in (round_to_nearest(weight, grid), *solutions)
    )
    assert swept < solved < 0.7 * rounded


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x[:, :80].repeat(1, 2),
        lambda x: x[:10],
        lambda x: x * torch.tensor([1e4] + [1.0] * 159),
        lambda x: x * (torch.arange(160) >= 32),
    ],
    ids=["duplicate columns", "few tokens", "one huge channel", "dead channels"],
)
def test_ill_conditioned_inputs_still_beat_rounding(layer, spoil):
    weight, inputs = layer[0], spoil(layer[1])
    weight[:, 64:96] = 0
    packed = gptq.solve(weight, factor(hessian_of(inputs), "layer"), GRID, refine=True)
    rounded = round_to_nearest(weight, GRID)
    assert output_error(weight, packed, inputs) < output_error(weight, rounded, inputs)
    assert not packed.dequantize()[:, 64:96].abs().gt(1e-5).any()


def test_damping_is_raised_until_the_hessian_factors_and_that_is_recorded():
    hessian = torch.ones(64, 64) - 0.05 * torch.eye(64)
    assert "damping raised to 0.1" in factor(hessian, "layer").recovery
    assert not factor(torch.eye(64), "layer").recovery


def test_scales_survive_both_the_file_and_the_servers_cast(layer):
    weight = layer[0] * torch.logspace(0, -6, 48)[:, None]
    scales, _ = fit_grid(weight, Grid(GRID.scheme, torch.bfloat16), torch.ones(160))
    assert torch.equal(scales.half().bfloat16().float(), scales)
    assert scales.min() > 0
