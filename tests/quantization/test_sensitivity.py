"""The estimate of each unit's cost, against whole models' gradients and measured divergences."""

import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from quantship.checkpoint.reader import Checkpoint, DenseModel, Rounding
from quantship.checkpoint.schemes import Scheme, preset
from quantship.evaluation.kinds import output_of
from quantship.evaluation.scores import measure, row_results
from quantship.model.batches import TokenRow, make_batches
from quantship.model.catalog import structure_of
from quantship.model.stacks import unstacked_weights
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import silent
from quantship.quantization.budget import Candidate, Unit, unit_linears
from quantship.quantization.gradients import Backward, _direction
from quantship.quantization.grid import Grid, round_to_nearest
from quantship.quantization.hessian import Statistics
from quantship.quantization.ops import TORCH_OPS, triton_ops
from quantship.quantization.sensitivity import Meter
from quantship.quantization.solver import Solver

from support import architectures, metered_gpu, models, pooling

CPU, INT6 = torch.device("cpu"), Scheme(6, 32, True)


def streamed(weights, work):
    return StreamedModel(weights, Workspace(CPU, work))


def saved(model, work):
    return Checkpoint(models.save_model(model, work / "base", torch.float32)).dense()


def token_rows(count, length, **options):
    return [
        TokenRow(tuple(ids), "") for ids in models.token_rows(count, length, **options).tolist()
    ]


def estimated(weights, rows, work, scheme=INT6, feeds_back=False):
    """By unit: its linears, and its cost."""
    model, candidates = streamed(weights, work), (Candidate(scheme, 0, scheme.inputs),)
    found = unit_linears(weights.info, set(model.structure.linears))
    units = [Unit(name, tuple(linears), 0, candidates) for name, linears in found]
    meter = Meter(model, TORCH_OPS, torch.float16, feeds_back)
    costs = meter.costs(units, make_batches(rows, CPU, 256), silent)
    return {unit.name: (unit.linears, costs[unit.name][0]) for unit in units}


def with_rounded(weights, linears, scheme=INT6):
    def load(name):
        if name.removesuffix(".weight") not in linears:
            return weights.load(name)
        return round_to_nearest(weights.load(name), Grid(scheme, torch.float16)).dequantize()

    return DenseModel(weights.info, load)


def log_probabilities(weights, rows, work):
    model = streamed(weights, work)
    batches = model.batches(rows)
    states = model.final_states(batches, "", silent)
    with model.head() as head:
        return torch.cat([head(b.tokens(s())) for b, s in zip(batches, states, strict=True)])


def kl(exact, other):
    return (exact.exp() * (exact - other)).sum(-1, dtype=torch.float64).mean().item()


@pytest.mark.slow
@pytest.mark.sweep(4)
@pytest.mark.parametrize("model_type", [*architectures.LISTED, "gemma3n_text", "gpt2"])
def test_gradients_by_block_are_those_of_the_whole_model(model_type, tmp_path):
    model = streamed(saved(architectures.tiny_model(model_type), tmp_path), tmp_path)
    [batch] = model.batches([*token_rows(2, 12, vocabulary=40), *token_rows(1, 7, vocabulary=40)])
    ours, theirs = {}, {}

    def watch(found, index, block):
        def hook(path, _, __, outputs):
            outputs.register_hook(lambda gradient: found.update({(index, path): gradient}))

        stages = model.structure.blocks[index].stages
        for path in (path for stage in stages for path in getattr(stage, "paths", ())):
            block.get_submodule(path).register_forward_hook(lambda *a, path=path: hook(path, *a))

    backward = Backward(model, [batch], silent)
    for index in reversed(range(model.depth)):
        watch(ours, index, block := model.block(index))
        backward.through(index, block, 0)
    with model.whole() as (whole, blocks), torch.enable_grad():
        for index, block in enumerate(blocks):
            watch(theirs, index, block.requires_grad_())
        said = batch.tokens(whole(input_ids=batch.ids, use_cache=False).logits).log_softmax(-1)
        said.backward(_direction("tokens", said.detach(), torch.Generator().manual_seed(0)))
    assert (backward.predictions, ours.keys()) == (31, theirs.keys())
    for place, gradient in theirs.items():
        assert (ours[place] - gradient).norm() < 1e-3 * gradient.norm(), place


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_each_units_estimate_is_near_its_measured_kl(family, tmp_path):
    # Every token meets every expert, since a changed route is beyond any gradient.
    model, rows = models.make_model(family, num_experts_per_tok=4), token_rows(16, 32)
    rows = [replace(row, ids=row.ids[: 32 - number]) for number, row in enumerate(rows)]
    model.model.layers[1].self_attn.o_proj.weight.data *= 0.2
    model.model.layers[0].self_attn.o_proj.weight.data[5] *= 10  # one row decides this unit's cost
    weights = saved(model, tmp_path)
    weights = unstacked_weights(weights, streamed(weights, tmp_path).structure.mixtures)
    exact, found = log_probabilities(weights, rows, tmp_path), estimated(weights, rows, tmp_path)
    costs = [cost for _, cost in found.values()]
    assert max(costs) > 20 * min(costs)
    for name, (linears, cost) in found.items():
        rounded = log_probabilities(with_rounded(weights, linears), rows, tmp_path)
        assert cost == pytest.approx(kl(exact, rounded), rel=0.3), name


def test_it_foresees_what_gptq_gains_on_correlated_inputs(tmp_path):
    model, rows = models.make_model(num_hidden_layers=1), token_rows(64, 32)
    table = model.model.embed_tokens.weight.data
    table += table[:, :4] @ torch.randn(4, 128)
    weights, block, inputs = saved(model, tmp_path), model.model.layers[0], []
    block.self_attn.q_proj.register_forward_pre_hook(lambda _, a: inputs.append(a[0].flatten(0, 1)))
    models.logits(model, torch.tensor([row.ids for row in rows]))
    seen = Statistics((inputs[0].T @ inputs[0])[None], torch.tensor([2048.0]))
    solver, unit = Solver("gptq", "fast", Grid(INT6, torch.float16)), "model.layers.0.self_attn"

    def load(name):
        if not name.startswith(unit) or "o_proj" in name:
            return weights.load(name)
        return solver.solve(weights.load(name)[None], seen, [name])[0].dequantize()[0]

    exact, solved = (
        log_probabilities(w, rows, tmp_path) for w in (weights, DenseModel(weights.info, load))
    )
    plain, fed = (
        estimated(weights, rows, tmp_path, feeds_back=each)[f"{unit}.qkv_proj"][1]
        for each in (False, True)
    )
    assert fed == pytest.approx(kl(exact, solved), rel=0.3)
    assert plain > 2.5 * fed


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_rounded_inputs_are_part_of_the_cost(family, tmp_path):
    model = models.make_model(family, num_hidden_layers=1, num_experts_per_tok=4)
    weights, rows, scheme = saved(model, tmp_path), token_rows(16, 32), preset("W8A8", "float16")
    weights = unstacked_weights(weights, streamed(weights, tmp_path).structure.mixtures)
    linears, cost = [*estimated(weights, rows, tmp_path, scheme).values()][-1]
    rounded = with_rounded(weights, linears, scheme)
    served = replace(rounded, rounding=Rounding(dict.fromkeys(linears, (scheme.inputs, None)), {}))
    exact, *others = (log_probabilities(w, rows, tmp_path) for w in (weights, rounded, served))
    assert cost == pytest.approx(kl(exact, others[1]), rel=0.25)
    assert cost > 1.5 * kl(exact, others[0])


@pytest.mark.parametrize("output", ["class", "labels", "scores", "embedding"])
def test_classifiers_and_embedders_have_their_own_measures(output, tmp_path):
    base = models.save_model(models.make_model(num_hidden_layers=1), tmp_path / "generator")
    settings = {"problem_type": "multi_label_classification"} if output == "labels" else {}
    labels = 1 if output == "scores" else 3
    model = (
        pooling.bare(base)
        if output == "embedding"
        else pooling.classifier(base, labels, **settings)
    )
    weights, rows = saved(model, tmp_path), [TokenRow((*r.ids, 9), "") for r in token_rows(128, 5)]
    assert output_of(weights.info) == output
    linears, costs = zip(*estimated(weights, rows, tmp_path).values(), strict=True)
    ours, theirs = (
        row_results(streamed(each, tmp_path), rows, "").double()
        for each in (with_rounded(weights, sum(linears, ())), weights)
    )
    found = measure(output, ours, theirs)
    truth = found.get("kl") or 1 - found.get("cosine", 1) or (ours - theirs).square().mean().item()
    assert sum(costs) == pytest.approx(truth, rel=0.5)


@pytest.mark.slow
@pytest.mark.sweep(1)
@pytest.mark.parametrize("shape", ["8B", "30B-A3B"])
def test_on_a_gpu_it_holds_one_block_and_waits_for_no_batch(shape, tmp_path, monkeypatch):
    describe = runpy.run_path(Path(__file__).parents[2] / "benchmarks/shapes.py")["describe"]
    monkeypatch.setattr(torch, "Generator", lambda _: SimpleNamespace(manual_seed=lambda _: None))

    def readings(depth, rows):
        info = describe(shape, num_hidden_layers=depth, vocab_size=1024)
        hollow = lambda name: torch.empty(info.tensors[name].shape, dtype=torch.bfloat16)  # noqa: E731
        every = unit_linears(info, set(structure_of(info).linears))
        units = [Unit(name, tuple(linears), 0, (Candidate(INT6, 0),)) for name, linears in every]
        with metered_gpu.Meter(monkeypatch, 79 * 2**30) as meter:
            workspace = Workspace(metered_gpu.DEVICE, tmp_path)
            model = StreamedModel(DenseModel(info, hollow), workspace, torch.bfloat16)
            batches = make_batches([TokenRow((1,) * 1024, "")] * rows, workspace.device, 1024)
            skeleton = meter._held  # its empty weights are on the meta device too
            Meter(model, triton_ops(), torch.bfloat16, True).costs(units, batches, silent)
            return replace(found := meter.take(), peak=found.peak - skeleton)

    small, large = readings(1, 2), readings(3, 3)
    assert large.peak < 1.1 * small.peak
    assert large.synchronizations <= 3 * small.synchronizations
