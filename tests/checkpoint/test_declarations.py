"""Each module is judged by what the config says of it, and not of the model as a whole."""

import json
from dataclasses import replace

import pytest
import torch
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match, match_targets

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.formats import recognize
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import Scheme, preset
from quantship.errors import RefusedError
from quantship.model.catalog import structure_of
from quantship.model.from_config import describe_from_config
from quantship.model.fusion import fused, plain_linears
from quantship.model.layout import attention_modules, packed_layout
from quantship.model.structure import Stage

from support import architectures, models
from support.schemes import describe_quantized

CONFIG = models.SHAPE | {"model_type": "llama", "num_hidden_layers": 12, "dtype": "float16"}
LLAMA = describe_from_config(ModelInfo("tiny", CONFIG, {}, {}))
# All but the first are stored as another scheme is, so only the config can tell them apart.
LOOKALIKES = {"layers.1.mlp": "W4AFP8", "layers.10.mlp": "MXFP4", "layers.11.mlp": "MXFP4A16"}
INT4, INT8 = Scheme(4, 128, True), Scheme(8, 32, True)


def read_back(model, declared=None):
    def peek(part):
        return torch.tensor(model.packed[part.rpartition(".")[0]].shape).numpy().tobytes()

    return recognize(model.tensors, json.loads(json.dumps(declared or model.declared)), peek, "m")


@pytest.mark.parametrize(
    ("format", "overrides"),
    [
        ("compressed-tensors", LOOKALIKES | {"layers.1.self_attn": "FP8", "o_proj": "NVFP4"}),
        ("compressed-tensors", {"down_proj": Scheme(3, 64, False), "o_proj": Scheme(8, -1, True)}),
        ("gptq", {"layers.1": INT8, "down_proj": Scheme(4, 64, False)}),
    ],
)
def test_a_mix_is_known_from_its_tensors_and_from_its_config_alone(format, overrides):
    model = describe_quantized(LLAMA, INT4, overrides, format=format)
    assert len({packing.scheme for packing in model.packings}) == len(overrides) + 1
    packed, warnings = read_back(model)
    alone = describe_from_config(replace(model, tensors={}, packed={}))
    assert (alone.tensors, warnings) == (model.tensors, ())
    for found in (packed, alone.packed):
        assert {name: replace(p, variant="") for name, p in found.items()} == model.packed


def test_gptqmodels_dynamic_takes_the_first_pattern_that_matches():
    model = describe_quantized(LLAMA, INT4, {"layers.1.mlp": INT8, "o_proj": None}, format="gptq")
    eight = {"bits": 8, "group_size": 32}
    dynamic = {r"-:.*o_proj": {}, r".*\.1\.mlp\..*": eight, r"+:.*\.1\.mlp.*": {"bits": 2}}
    assert not read_back(model, model.declared | {"dynamic": dynamic})[1]
    warnings = read_back(model, model.declared | {"dynamic": dict(reversed(dynamic.items()))})[1]
    assert "the config says 2 bits, but the tensors hold 8" in warnings


@pytest.mark.parametrize(
    ("stored", "declared", "warning"),
    [
        ("FP8_DYNAMIC", "FP8_BLOCK", "says FP8_BLOCK, but the tensors hold FP8 by row, with FP8"),
        ("NVFP4A16", "NVFP4", "says NVFP4, but the tensors have no `input_global_scale`"),
        ("MXFP4A16", "NVFP4A16", "says NVFP4A16, but the tensors hold MXFP4A16"),
        ("W4A16", "W8A16", "says W8A16, but the tensors hold W4A16"),
    ],
)
def test_one_module_that_differs_from_its_group_is_reported(stored, declared, warning):
    model, other = (
        describe_quantized(LLAMA, "W8A8", {"layers.11.mlp.down_proj": name})
        for name in (stored, declared)
    )
    (found,) = read_back(model, other.declared)[1]
    assert warning in found


@pytest.mark.parametrize("name", ["FP8", "NVFP4"])
def test_stored_input_scales_show_the_scheme_without_a_config(name):
    model = describe_quantized(LLAMA, name)
    assert recognize(model.tensors, {}, None, "m")[0] == model.packed


@pytest.mark.parametrize(
    "declared",
    [
        {"config_groups": ["W4A16"]},
        {"config_groups": {"g": {"weights": {"num_bits": "four"}}}},
        {"config_groups": {"g": {"weights": {"block_structure": [0, 128]}}}},
        {"quant_method": "fp8", "weight_block_size": 128},
        {"quant_method": "gptq", "dynamic": {".*": 8}},
        {"quant_method": "modelopt", "quantized_layers": ["q_proj"]},
    ],
)
def test_a_malformed_config_is_refused(declared):
    with pytest.raises(RefusedError, match="quantization config is malformed"):
        read_back(describe_quantized(LLAMA, "FP8"), declared)


def test_a_checkpoint_that_quantizes_only_its_cache_is_sound_and_can_be_made_plain():
    full = describe_quantized(LLAMA, "FP8", kv_cache=True)
    tensors = LLAMA.tensors | {name: full.tensors[name] for name in full.cache_scales}
    tensors["model.layers.0.self_attn.k_zero_point"] = TensorInfo("float8_e4m3fn", (1,))
    model = replace(LLAMA, tensors=tensors, declared=full.declared | {"config_groups": {}})
    assert len(full.cache_scales) == 2 * 12
    assert read_back(model) == ({}, ())
    assert "no tensor is quantized" in read_back(model, full.declared)[1][0]
    assert model.kv_cache
    assert as_dense(model, "float16").tensors == LLAMA.tensors


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"overrides": {"k_proj": "FP8"}}, "vLLM fuses .*k_proj.* a mix of W4A16 and FP8"),
        ({"overrides": {"o_proj": Scheme(4, 32, True)}, "format": "awq"}, "awq format cannot mix"),
        ({"kv_cache": True, "format": "gptq"}, "no place for the KV cache"),
    ],
)
def test_what_no_config_can_declare_is_refused(options, cause):
    with pytest.raises(RefusedError, match=cause):
        describe_quantized(LLAMA, INT4, **options)


def test_a_deep_mix_needs_few_targets():
    model = describe_quantized(LLAMA, "NVFP4", {"layers.*[02468].mlp": "FP8", "o_proj": "FP8"})
    targets = [group["targets"] for group in model.declared["config_groups"].values()]
    assert sorted(map(len, targets)) == [1, 2]


@pytest.mark.slow
@pytest.mark.sweep(4)
@pytest.mark.parametrize("model_type", [*architectures.LISTED, "mixtral", "phi3", "gpt_neox"])
def test_the_library_resolves_our_targets_on_transformers_own_modules(tmp_path, model_type):
    live = architectures.tiny_model(model_type)
    live.half().save_pretrained(tmp_path)
    dense = Checkpoint(tmp_path).info
    structure, schemes = structure_of(dense), {}
    cycle = [preset(name, "float16") for name in ("W4A16", "W4AFP8", "MXFP4", "MXFP4A16", "FP8")]
    units = [
        linears
        for block in structure.blocks
        for linears in (*fused(plain_linears(block)).values(), *(m.linears for m in block.mixtures))
    ]
    for number, linears in enumerate(units):
        schemes |= dict.fromkeys(linears, cycle[number % len(cycle)])
    model = packed_layout(dense, "compressed-tensors", schemes)
    config = QuantizationConfig(**model.declared)
    groups = {target: group for group in config.config_groups.values() for target in group.targets}
    for block in structure.blocks:
        for stage in (s for s in block.stages if isinstance(s, Stage) and not s.converted):
            for name, path in zip(stage.linears, stage.paths, strict=True):
                linear = live.get_submodule(path := f"{block.path}.{path}")
                assert not is_match(path, linear, config.ignore), path
                group, scheme = groups[match_targets(path, linear, groups)[0]], schemes[name]
                found = (group.weights.num_bits, group.weights.type, bool(group.input_activations))
                assert found == (scheme.bits, scheme.type, bool(scheme.inputs)), path

    cached = {  # by the library's rule, but for its look at a signature that transformers changed
        path
        for path, module in live.named_modules()
        if "Attention" in type(module).__name__
        and any(hasattr(module, name) for name in ("k_proj", "qkv_proj", "kv_b_proj"))
    }
    ours = {
        f"{structure.blocks[structure.block_of(name)].path}.{path}"
        for name, path in attention_modules(dense).items()
    }
    assert ours == {path for path in cached if not path.startswith(structure.tower_paths)}
