import pytest
import torch

from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError
from quantship.quantization import gptq
from quantship.quantization.grid import Grid, fit_grid, round_to_nearest
from quantship.quantization.hessian import Sample, accumulate, factor, mirror
from quantship.quantization.solver import Solver

GRID = Grid(Scheme(4, 32, symmetric=False), torch.float16)


def statistics(inputs, weight):
    seen = accumulate(map(Sample, inputs.split(100)), weight[0], corrects=False, residual=False)
    mirror(seen.hessian)
    return seen


def factored(inputs, weight):
    return factor(statistics(inputs, weight).hessian, ["layer"])


def make_layer(seed=0, inputs=160):
    torch.manual_seed(seed)
    mixing = torch.randn(inputs, inputs) * torch.logspace(0, -1.5, inputs)[:, None]
    return torch.randn(1, 48, inputs) * 0.05, torch.randn(512, inputs) @ mixing


def output_error(weight, packed, inputs):
    return ((weight - packed.dequantize()) @ inputs.T).norm() / (weight @ inputs.T).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_half_of_the_product_gives_the_whole_hessian_summed_in_float32(dtype):
    weight, inputs = make_layer(inputs=500)
    inputs = inputs.to(dtype).repeat(40, 1)  # a 16-bit sum of 205 batches would be off by percents
    seen, exact = statistics(inputs, weight), inputs.double().T @ inputs.double()
    scale = exact.diagonal().sqrt()
    assert ((seen.hessian[0] - exact) / scale / scale[:, None]).abs().max() < 2e-3
    assert seen.tokens.tolist() == [len(inputs)]


def test_tokens_count_by_their_weight():
    weight, inputs = make_layer()
    whole, faint = (
        accumulate([Sample(inputs, -inputs, weight=w)], weight[0], True, False) for w in (1, 0.25)
    )
    assert len(whole.sums) == 3
    torch.testing.assert_close({name: 4 * total for name, total in faint.sums.items()}, whole.sums)


@pytest.mark.parametrize(("outputs", "residual"), [(48, False), (48, True), (100, False)])
def test_the_cross_product_is_of_the_error_in_the_layers_output(outputs, residual):
    (_, inputs), weight = make_layer(), torch.randn(outputs, 160)
    error, drift = torch.randn_like(inputs), torch.randn(512, outputs) * 9
    sample = Sample(inputs, error, drift if residual else None)
    seen = accumulate([sample], weight, corrects=True, residual=residual)
    found = seen.input_cross[0] @ weight.T if outputs == 100 else seen.output_cross[0]
    expected = inputs.T @ (error @ weight.T + drift * residual)
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_one_cholesky_gives_the_codes_of_the_published_algorithm():
    weight, inputs = make_layer()
    hessian = factored(inputs, weight)
    packed = gptq.solve(weight, hessian, GRID).map(lambda stack: stack[0])

    # Algorithm 1 of the GPTQ paper, column by column in float64, on the same grid and order.
    remaining = weight[0][:, hessian.order[0]].double()
    inverse = torch.linalg.cholesky(torch.linalg.inv(hessian.matrix[0].double()), upper=True)
    codes = torch.zeros_like(weight[0])
    for j, column in enumerate(hessian.order[0]):
        scale, zero = packed.scales[:, column // 32], packed.zeros[:, column // 32]
        codes[:, column] = ((remaining[:, j] / scale).round() + zero).clamp(0, 15)
        miss = remaining[:, j] - (codes[:, column] - zero) * scale
        remaining[:, j:] -= torch.outer(miss / inverse[j, j], inverse[j, j:])
    assert (codes == packed.codes).float().mean() > 0.995


@pytest.mark.parametrize("rounds", [0, 1])
def test_a_stack_gives_what_its_members_give_alone(rounds):
    layers = [make_layer(seed) for seed in range(3)]
    hessians = torch.cat([statistics(inputs, weight).hessian for weight, inputs in layers])
    stack = torch.cat([weight for weight, _ in layers])
    together = gptq.solve(stack, factor(hessians, "abc"), GRID, rounds)
    for codes, (weight, inputs) in zip(together.codes, layers, strict=True):
        alone = gptq.solve(weight, factored(inputs, weight), GRID, rounds)
        assert (codes == alone.codes[0]).float().mean() > 0.98


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("group", [32, -1])
def test_each_refinement_lowers_the_output_error(symmetric, group):
    (weight, inputs), grid = make_layer(), Grid(Scheme(4, group, symmetric), torch.float16)
    solutions = [gptq.solve(weight, factored(inputs, weight), grid, r) for r in (0, 1)]
    rounded, solved, swept = (
        output_error(weight, packed, inputs)
        for packed in (round_to_nearest(weight, grid), *solutions)
    )
    assert swept < solved < 0.7 * rounded


def test_a_fisher_matrix_moves_the_error_to_where_it_costs_least():
    (weight, inputs), solver = make_layer(), Solver("gptq", "max", GRID)
    gradients = torch.randn(400, 6) @ torch.randn(6, 48) + 0.3 * torch.randn(400, 48)

    def cost(fisher):
        packed, _ = solver.solve(weight, statistics(inputs, weight), ["layer"], fisher)
        return (gradients @ (weight - packed.dequantize())[0] @ inputs.T).square().sum()

    assert cost(gradients.T @ gradients) < 0.6 * cost(None)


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
def test_ill_conditioned_inputs_still_beat_rounding(spoil):
    weight, inputs = make_layer()
    inputs, weight[..., 64:96] = spoil(inputs), 0
    packed = gptq.solve(weight, factored(inputs, weight), GRID, rounds=1)
    rounded = round_to_nearest(weight, GRID)
    assert output_error(weight, packed, inputs) < output_error(weight, rounded, inputs)
    assert not packed.dequantize()[..., 64:96].abs().gt(1e-5).any()


def test_damping_is_raised_only_for_the_hessians_that_need_it():
    sound, indefinite = torch.eye(64), torch.ones(64, 64) - 0.05 * torch.eye(64)
    found = factor(torch.stack([sound, indefinite]), "ab")
    assert found.attempts.tolist() == [0, 2]
    assert found.matrix[:, 0, 0].tolist() == pytest.approx([1.01, 0.95 * 1.19])
    torch.testing.assert_close(found.upper @ found.upper.mT, found.matrix)
    with pytest.raises(FailedError, match="second: its Hessian cannot be factored"):
        factor(torch.stack([sound, indefinite - sound / 2]), ["first", "second"])


def test_scales_survive_both_the_file_and_the_servers_cast():
    weight = make_layer()[0] * torch.logspace(0, -6, 48)[:, None]
    scales, _ = fit_grid(weight, Grid(GRID.scheme, torch.bfloat16), torch.ones(1, 160))
    assert torch.equal(scales.half().bfloat16().float(), scales)
    assert scales.min() > 0
