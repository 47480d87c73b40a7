"""Our compressed-tensors checkpoints, against the library, transformers and llm-compressor."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import holds, recognize, storage
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import Packing, Selection
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.schemes import PRESETS, Scheme, preset
from quantship.checkpoint.writer import write_checkpoint
from quantship.errors import RefusedError
from quantship.model.from_config import describe_from_config
from quantship.quantization.layout import transformers_limits

from support import architectures, models
from support.schemes import WHOLE_BLOCKS, describe_quantized, rounded, write_quantized
from support.steps import run_step

RECORD = Path(__file__).parents[1] / "fixtures" / "llmcompressor_layouts.jsonl"
LAYOUTS = {f"{r['model_type']}, {r['case']}": r for r in map(json.loads, RECORD.open())}
SCHEMES = {name: preset(name, "bfloat16") for name in PRESETS} | {
    f"int{bits}": Scheme(bits, 32, bits > 4, scale_dtype="bfloat16") for bits in (2, 3, 5, 6, 7)
}
BFLOAT16 = {"rtol": 2**-7, "atol": 0}  # the library rounds a scale, and then its product


def parsed(declared):
    """A config as compressed-tensors understands it, without how it was calibrated."""
    config = QuantizationConfig(**declared)
    groups = list(config.config_groups.values())
    for group in groups:
        group.format = group.format or config.format
        for arguments in filter(None, (group.weights, group.input_activations)):
            arguments.observer = None
    return config.format, config.quantization_status, config.kv_cache_scheme, groups


def decompressed(parts, group):
    compressor = BaseCompressor.get_value_from_registry(group.format)
    return compressor.decompress(dict(parts), group)["weight"].float()


def group_of(scheme):
    return parsed(storage("compressed-tensors", scheme).declare(scheme, Selection()))[-1][0]


@pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
def test_the_library_unpacks_what_we_pack(scheme):
    """Sizes differ from block to block, and the last block of rows is a short one."""
    torch.manual_seed(0)
    weight = torch.randn(160, 256) * torch.rand(160, 1) * torch.linspace(0.01, 1, 256)
    format, packed = storage("compressed-tensors", scheme), rounded(weight, scheme)
    parts, expected = format.pack(packed), packed.dequantize()
    assert (expected - weight).norm() < 2 ** (2.5 - min(scheme.bits, 6)) * weight.norm()
    torch.testing.assert_close(decompressed(parts, group_of(scheme)), expected, **BFLOAT16)

    packing = Packing(format.name, (160, 256), scheme, tuple(parts))
    assert torch.equal(format.dequantize(parts, packing, print), expected)
    again = format.unpack(parts, packing, print)
    stack = format.pack(again.map(lambda tensor: torch.stack([tensor, tensor])))
    for name, part in parts.items():
        assert torch.equal(stack[name].expand(2, *part.shape)[1].float(), part.float()), name


@pytest.mark.parametrize("theirs", LAYOUTS.values(), ids=LAYOUTS)
def test_tensors_and_config_are_those_of_llm_compressor(theirs):
    config = AutoConfig.for_model(theirs["model_type"], **theirs["settings"]).to_dict()
    config = config | {"dtype": "bfloat16", "architectures": None}
    dense = describe_from_config(ModelInfo("tiny", config, {}, {}))
    name, _, kv_cache = theirs["case"].partition(", ")
    schemes = ("NVFP4", {"self_attn": "FP8_DYNAMIC"}) if name == "mixed" else (name,)
    ours = describe_quantized(dense, *schemes, kv_cache=bool(kv_cache))
    tensors = {
        n: TensorInfo(dtype, tuple(shape)) for n, (dtype, *shape) in theirs["tensors"].items()
    }
    assert ours.tensors == tensors

    (*settings, groups), (*expected, their_groups) = map(parsed, (ours.declared, theirs["config"]))
    assert settings == expected
    assert len(groups) == len(their_groups)
    for group in groups:  # a mix's targets are written in another way, which `recognize` resolves
        same = (group.model_copy(update={"targets": g.targets}) for g in their_groups)
        assert any(each in their_groups for each in (same if name == "mixed" else [group]))

    def peek(part):
        return torch.tensor(ours.packed[part.rpartition(".")[0]].shape).numpy().tobytes()

    for declared in (theirs["config"], ours.declared):
        assert recognize(tensors, declared, peek, "tiny") == (ours.packed, ())
    alone = describe_from_config(replace(dense, tensors={}, declared=theirs["config"]))
    assert (alone.tensors, alone.packed) == (tensors, ours.packed)
    assert alone.kv_cache == ours.kv_cache == bool(kv_cache)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    folder, settings = tmp_path_factory.mktemp("dense"), WHOLE_BLOCKS | {"num_hidden_layers": 1}
    wide = {"hidden_size": 256, "moe_intermediate_size": 256}  # as W4AFP8's experts must be
    for family, own in {"llama": settings, "qwen3_moe": settings | wide}.items():
        models.save_model(models.make_model(family, **own), folder / family, torch.bfloat16)
    models.write_ids(folder / "rows.jsonl", models.token_rows(2, 16))
    return folder


def assert_loads(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert models.logits(model, models.token_rows(1, 4)).isfinite().all()  # this decompresses it
    assert not report["missing_keys"]
    # It holds experts as plain stacks, and keeps the cache in 16 bits.
    unused = [name for name in report["unexpected_keys"] if ".experts." not in name]
    assert all(name.endswith(("k_scale", "v_scale")) for name in unused)
    ours, theirs = Checkpoint(folder).dense(), model.state_dict()
    for name in ours.info.tensors:
        stack, is_expert, rest = name.partition(".experts.")
        if is_expert:
            number, linear, _ = rest.split(".")
            gate, up = theirs[f"{stack}.experts.gate_up_proj"][int(number)].chunk(2)
            down = theirs[f"{stack}.experts.down_proj"][int(number)]
            theirs[name] = {"gate_proj": gate, "up_proj": up, "down_proj": down}[linear]
        torch.testing.assert_close(theirs[name].float(), ours.load(name).float(), **BFLOAT16)


def exported(source, tmp_path, name, **options):
    if PRESETS[name].input_scale or "kv_cache" in options:
        options["calibration"] = str(source.parent / "rows.jsonl")
    return run_step("quantize", source, tmp_path, method="rtn", scheme=name, **options).path


@pytest.mark.parametrize("name", PRESETS)
def test_an_export_loads_in_transformers(dense, tmp_path, name):
    options = {"kv_cache": "fp8"} if name == "FP8" else {}
    assert_loads(exported(dense / "llama", tmp_path, name, **options))


@pytest.mark.slow
@pytest.mark.sweep(4)
@pytest.mark.parametrize("name", PRESETS)
def test_an_export_of_experts_is_read_as_we_read_it(dense, tmp_path, name):
    folder = exported(dense / "qwen3_moe", tmp_path, name)
    ours = Checkpoint(folder)
    (group,) = parsed(ours.info.declared)[-1]
    for module in ours.info.packed:
        theirs = decompressed(ours.parts(module), group)
        torch.testing.assert_close(theirs, ours.dense().load(f"{module}.weight"), **BFLOAT16)
    # Whoever wrote them, transformers 5.27 drops experts' global scales, and fails on the others.
    is_noted = any(transformers_limits(ours.info))
    assert is_noted == (name in ("NVFP4", "NVFP4A16", "W8A8", "FP8_BLOCK"))
    if not is_noted:
        assert_loads(folder)


@pytest.mark.slow
def test_layers_that_share_a_cache_have_its_scales(dense, tmp_path):
    model = architectures.tiny_model("gemma4_text", **architectures.SHARED_KEYS)
    source = models.save_model(model, dense / "gemma4", torch.bfloat16)
    export = Checkpoint(exported(source, tmp_path, "FP8_DYNAMIC", kv_cache="fp8"))
    scales = [export.read(name).item() for name in export.info.cache_scales]
    assert scales == [1] * 2 * model.config.num_hidden_layers


def test_a_mix_loads_in_transformers(dense, tmp_path):
    mix = {"o_proj": "FP8", "gate_proj": "MXFP4", "up_proj": "MXFP4", "down_proj": SCHEMES["int5"]}
    assert_loads(write_quantized(dense / "llama", tmp_path / "a", "NVFP4", mix, kv_cache=True))


@pytest.mark.slow
@pytest.mark.parametrize("main", ["FP8_DYNAMIC", "W4A16"])
def test_transformers_finds_the_scheme_of_a_mixs_experts(dense, tmp_path, main):
    mix = {"experts": "W4A16"} | ({"o_proj": "FP8_DYNAMIC"} if main == "W4A16" else {})
    folder = write_quantized(dense / "qwen3_moe", tmp_path / "mix", main, mix)
    assert_loads(folder)
    if main != "W4A16":  # this way it takes one scheme for all that is no expert
        assert_loads(folder, quantization_config=CompressedTensorsConfig(dequantize=True))


def test_llm_compressors_unpacked_w4afp8_is_read():
    scheme = SCHEMES["W4AFP8"]
    group = group_of(scheme).model_copy(update={"format": "int-quantized"})
    weight = rounded(torch.randn(8, 256), scheme)
    given = {"weight": weight.dequantize(), "weight_scale": weight.scales.bfloat16()}
    parts = BaseCompressor.get_value_from_registry(group.format).compress(given, group)
    tensors = {f"m.{n}": TensorInfo(str(t.dtype)[6:], tuple(t.shape)) for n, t in parts.items()}
    declared = {"quant_method": "compressed-tensors", "config_groups": {"g": group.model_dump()}}
    packed, warnings = recognize(tensors, json.loads(json.dumps(declared)), None, "tiny")
    assert (packed["m"].format, packed["m"].scheme, warnings) == ("int8", scheme, ())
    found = storage("compressed-tensors", SCHEMES["W8A8"]).unpack(parts, packed["m"], print)
    assert torch.equal(found.codes, weight.codes)
    assert torch.equal(found.zeros, weight.zeros)


def test_only_compressed_tensors_holds_floats_or_rounded_inputs():
    for format, expected in [
        ("gptq", {"W4A16", "W8A16"}),
        ("awq", {"W4A16"}),
        ("compressed-tensors", set(SCHEMES)),
    ]:
        assert {name for name, scheme in SCHEMES.items() if holds(format, scheme)} == expected
    with pytest.raises(RefusedError, match=r"(?s)gptq format cannot hold NVFP4.*compressed-tens"):
        storage("gptq", SCHEMES["NVFP4"])


@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_an_fp8_nan_is_never_written(tmp_path, code):
    model = ModelInfo("tiny", {}, {"weight": TensorInfo("float8_e4m3fn", (3,))}, {})
    codes = torch.tensor([0x7E, 0xFE, 0], dtype=torch.uint8)
    write_checkpoint(tmp_path, model, lambda _: codes.view(torch.float8_e4m3fn))
    codes[2] = code
    with pytest.raises(RefusedError, match="NaN"):
        write_checkpoint(tmp_path, model, lambda _: codes.view(torch.float8_e4m3fn))
