from dataclasses import replace
from functools import partial

import pytest
import torch
from compressed_tensors.modeling import QuantizedKVCache
from compressed_tensors.quantization import QuantizationStatus, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from transformers import AutoModelForCausalLM

from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import EVERY_ROW, PER_CHANNEL, PRESETS, Scheme
from quantship.model.batches import TokenRow
from quantship.model.rounding import round_inputs, with_rounding
from quantship.model.streamed import StreamedModel
from quantship.model.workspace import Workspace
from quantship.progress import silent

from support import models
from support.schemes import WHOLE_BLOCKS, write_quantized

ROUNDED = [name for name, scheme in PRESETS.items() if scheme.inputs]
ALIKE = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4", "W4AFP8"]  # in vLLM and compressed-tensors
IDS = models.token_rows(2, 24)


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        family: models.save_model(
            models.make_model(family, **WHOLE_BLOCKS),
            tmp_path_factory.mktemp(family),
            torch.bfloat16,
        )
        for family in ("llama", "qwen3_moe")
    }


def their_rounding(values, name, scale):
    module = torch.nn.Module()
    module.quantization_status = QuantizationStatus.FROZEN
    if part := PRESETS[name].input_scale:
        setattr(module, part, scale)
    return forward_quantize(
        module, values, "input", preset_name_to_scheme(name, ["Linear"]).input_activations
    )


def heavy_tailed():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(2, 40, 256, generator=generator) ** 3


@pytest.mark.parametrize("name", ALIKE)
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(name):
    values, scheme = heavy_tailed(), PRESETS[name]
    scale = torch.tensor([100.0 if name == "NVFP4" else 0.05])  # both clip the largest
    found = round_inputs(values, scheme.inputs, scale if scheme.input_scale else None)
    torch.testing.assert_close(found, their_rounding(values, name, scale))


def test_int8_inputs_span_127_steps_as_in_vllm_where_compressed_tensors_has_127_and_a_half():
    values = heavy_tailed()
    step = values.abs().amax(-1, keepdim=True) / 127
    found = round_inputs(values, PRESETS["W8A8"].inputs)
    torch.testing.assert_close(found, (values / step).round() * step)
    theirs = their_rounding(values, "W8A8", None)
    assert values.dist(found).item() == pytest.approx(values.dist(theirs).item(), rel=0.02)


def test_mxfp4_inputs_differ_from_compressed_tensors_only_where_it_clips():
    values = heavy_tailed()
    found = round_inputs(values, PRESETS["MXFP4"].inputs)
    theirs = their_rounding(values, "MXFP4", None)
    peaks = values.view(-1, 32).abs().amax(1)
    leading = 8 * torch.frexp(peaks).mantissa
    clipped = (leading > 6) & (leading < 7)
    assert torch.equal((found != theirs).view(-1, 32).any(1), clipped)


@pytest.mark.parametrize("name", ROUNDED)
def test_zeros_stay_zeros_and_the_type_stays(name):
    zeros, scheme = torch.zeros(3, 128, dtype=torch.bfloat16), PRESETS[name]
    found = round_inputs(zeros, scheme.inputs, torch.ones(1) if scheme.input_scale else None)
    assert found.dtype == zeros.dtype
    assert not found.any()


def our_logits(weights, scratch):
    model = StreamedModel(weights, Workspace(torch.device("cpu"), scratch))
    batches = model.batches([TokenRow(tuple(row.tolist()), "") for row in IDS])
    (states,) = model.final_states(batches, "", silent)
    with model.head() as head:
        return head(states().flatten(0, 1))


def log_probabilities(model):
    return models.logits(model, IDS).flatten(0, 1).log_softmax(-1)


def distances(checkpoint, theirs, scratch):
    """From their run to ours and to an unrounded one, and between those two."""
    both = (with_rounding(checkpoint), checkpoint.dense())
    rounded, plain = (our_logits(weights, scratch) for weights in both)
    return [a.dist(b).item() for a, b in ((theirs, rounded), (theirs, plain), (plain, rounded))]


def assert_rounded_alike(checkpoint, model, scratch):
    apart, effect, _ = distances(checkpoint, log_probabilities(model), scratch)
    assert effect > 1
    assert apart < effect / 10


def in_transformers(folder):
    """The export with compressed-tensors' forward pass, and its weights unpacked to float32."""
    model, checkpoint = AutoModelForCausalLM.from_pretrained(folder), Checkpoint(folder)
    models.logits(model, IDS[:1, :1])  # which unpacks them, but to 16 bits
    torch.nn.Module.float(model)
    for name in checkpoint.info.packed:
        model.get_submodule(name).weight.data = checkpoint.dense().load(f"{name}.weight").float()
    return model


@pytest.mark.parametrize(
    ("name", "overrides"),
    [*((name, None) for name in ALIKE), ("FP8_DYNAMIC", {"down_proj": "NVFP4", "o_proj": None})],
)
def test_a_model_runs_as_compressed_tensors_runs_it(bases, tmp_path, name, overrides):
    folder = write_quantized(bases["llama"], tmp_path / "out", name, overrides)
    assert_rounded_alike(Checkpoint(folder), in_transformers(folder), tmp_path)


def test_another_tools_static_inputs_keep_their_zero_points(bases, tmp_path):
    inputs = Scheme(8, PER_CHANNEL, symmetric=True, rows=EVERY_ROW)
    scheme = replace(PRESETS["W8A8"], inputs=inputs).with_scales_in("bfloat16")
    folder = write_quantized(bases["llama"], tmp_path / "out", scheme)

    def shift(tensors):  # so far that many inputs are clipped
        for name in [name for name in tensors if name.endswith("input_scale")]:
            tensors[name.replace("_scale", "_zero_point")] = torch.tensor([-120], dtype=torch.int8)

    models.edit_tensors(folder / "model.safetensors", shift)
    declared = Checkpoint(folder).info.declared
    declared["config_groups"]["group_0"]["input_activations"]["symmetric"] = False
    models.edit_json(folder / "config.json", quantization_config=declared)
    assert_rounded_alike(Checkpoint(folder), in_transformers(folder), tmp_path)


@pytest.mark.parametrize("name", ["W8A8", "MXFP4"])
def test_where_vllm_takes_other_scales_the_effect_is_as_large(bases, tmp_path, name):
    folder = write_quantized(bases["llama"], tmp_path / "out", name)
    theirs = log_probabilities(in_transformers(folder))
    _, their_effect, ours = distances(Checkpoint(folder), theirs, tmp_path)
    assert ours == pytest.approx(their_effect, rel=0.1)


def test_the_cache_is_rounded_as_compressed_tensors_rounds_it(bases, tmp_path):
    folder = write_quantized(bases["llama"], tmp_path / "out", "W8A16", kv_cache=True)
    model, checkpoint = in_transformers(folder), Checkpoint(folder)
    for number, layer in enumerate(model.model.layers):
        # It does not find this transformers' attention by itself, whose argument has a new name.
        attention, name = layer.self_attn, f"model.layers.{number}.self_attn"
        attention.k_scale, attention.v_scale = (
            checkpoint.read(f"{name}.{kind}_scale").float() for kind in "kv"
        )
        attention.quantization_status = QuantizationStatus.FROZEN
        attention.quantization_scheme = preset_name_to_scheme("FP8", [])
        cache = QuantizedKVCache(model.config, attention)
        attention.register_forward_pre_hook(
            lambda _, args, kwargs, cache=cache: (args, kwargs | {"cache": cache}), with_kwargs=True
        )
    assert_rounded_alike(checkpoint, model, tmp_path)


@pytest.mark.parametrize("family", ["llama", "gemma2"])  # with fused attention, and without
def test_rounded_queries_move_the_result_about_as_far_as_rounded_keys(tmp_path, family):
    base = models.save_model(models.make_model(family), tmp_path / "base", torch.bfloat16)
    checkpoint = Checkpoint(write_quantized(base, tmp_path / "out", "W8A16", kv_cache=True))
    runs = (checkpoint.dense(), with_rounding(checkpoint), with_rounding(checkpoint, queries=True))
    plain, cached, both = (our_logits(weights, tmp_path) for weights in runs)
    assert 0.1 < both.dist(cached) / cached.dist(plain) < 2


@pytest.mark.parametrize("name", ["FP8", "FP8_BLOCK", "NVFP4"])
def test_each_expert_rounds_both_of_its_inputs(bases, tmp_path, name):
    """transformers rounds nothing in its stacked experts, so here they run one by one."""
    dense_attention = {"self_attn": None}
    checkpoint = Checkpoint(
        write_quantized(bases["qwen3_moe"], tmp_path / "out", name, dense_attention)
    )
    load = checkpoint.dense().load

    def linear(module, values):
        scale = checkpoint.input_scale(module)
        rounded = their_rounding(values[None], name, scale and scale.float())[0]
        return rounded @ load(f"{module}.weight").float().T

    def forward(experts, values, picks, shares):
        total = 0
        for number in range(4):
            gate, up = (linear(f"{experts}.{number}.{x}_proj", values) for x in ("gate", "up"))
            output = linear(f"{experts}.{number}.down_proj", torch.nn.functional.silu(gate) * up)
            total += output * (shares * (picks == number)).sum(1, keepdim=True)
        return total

    model = models.load_model(bases["qwen3_moe"])
    for number, layer in enumerate(model.model.layers):
        layer.mlp.experts.forward = partial(forward, f"model.layers.{number}.mlp.experts")
    assert_rounded_alike(checkpoint, model, tmp_path)
