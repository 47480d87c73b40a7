"""Which method made a checkpoint, whatever its format, and the guard that rests on it."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig

from quantship.checkpoint.description import describe, with_method
from quantship.checkpoint.folder import local_folder
from quantship.errors import RefusedError

from support import models
from support.project import PUBLISH
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = ("gptq", "awq", "compressed-tensors")
RECIPE = "default_stage:\n  default_modifiers:\n    {}Modifier:\n      targets: [Linear]\n"


def described(folder):
    return describe(local_folder(folder))


def export(inputs, tmp_path, format, recorded):
    """An export of ours that records this method. With None, it is one from before the record."""
    path = run_step("quantize", inputs / "base", tmp_path, method="rtn", format=format).path
    config = dict(with_method(described(path), recorded).config)
    if not recorded:
        del config["quantized_with"]
    (path / "config.json").write_text(json.dumps(config))
    return path


def merging(inputs, tmp_path, trained_on, onto):
    adapter = shutil.copytree(inputs / "adapter", tmp_path / "adapter", dirs_exist_ok=True)
    models.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(trained_on))
    return " ".join(check_step("merge", onto, adapter=adapter).warnings)


@pytest.mark.parametrize("format", FORMATS)
def test_awq_is_guarded_in_every_format(inputs, tmp_path, format):
    awq, original = export(inputs, tmp_path, format, "awq"), inputs / "base"
    dense = run_step("dequantize", awq, tmp_path).path
    again = export_of(dense, tmp_path)
    for rescaled in (awq, dense, again):
        for pair in ((original, rescaled), (rescaled, original)):
            with pytest.raises(RefusedError, match="AWQ rescales channels"):
                merging(inputs, tmp_path, *pair)
    assert not merging(inputs, tmp_path, awq, dense)
    assert AutoConfig.from_pretrained(awq).quantization_config == described(awq).declared


def export_of(dense, tmp_path):
    path = run_step("quantize", dense, tmp_path, method="rtn").path
    models.edit_json(path / "config.json", quantized_with="rtn")
    return path


def test_the_awq_format_is_no_obstacle_to_another_method(inputs, tmp_path):
    rounded = export(inputs, tmp_path, "awq", "rtn")
    assert "AWQ" not in merging(inputs, tmp_path, inputs / "base", rounded)
    dense = described(run_step("dequantize", rounded, tmp_path).path)
    assert (dense.method, dense.rescaled_by) == (None, None)


def test_a_base_named_awq_may_have_had_only_the_format(inputs, tmp_path):
    rounded = export(inputs, tmp_path, "awq", "rtn")
    for base in (rounded, run_step("dequantize", rounded, tmp_path).path):
        assert "format without its method" in merging(inputs, tmp_path, "acme/tiny-AWQ", base)
    with pytest.raises(RefusedError, match="AWQ rescales channels"):
        merging(inputs, tmp_path, "acme/tiny-AWQ", export(inputs, tmp_path, "gptq", "rtn"))


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_without_the_record_is_never_passed_in_silence(inputs, tmp_path, format):
    old = export(inputs, tmp_path, format, None)
    (old / "recipe.yaml").write_text(RECIPE.format("GPTQ"))  # carried over from its own base
    assert not merging(inputs, tmp_path, old, old)
    for base in (old, run_step("dequantize", old, tmp_path).path):
        if format == "awq":
            with pytest.raises(RefusedError, match="AWQ rescales channels"):
                merging(inputs, tmp_path, inputs / "base", base)
        else:
            assert "if that was AWQ" in merging(inputs, tmp_path, inputs / "base", base)


def test_a_published_export_is_known_by_its_manifest(project):
    awq = {"uses": "quantize", "method": "awq", "format": "gptq", "effort": "fast"}
    project.write(awq | {"calibration": "calibration.jsonl"}, PUBLISH)
    published = Path(project.run_here()["publish"]["checkpoint"])
    old = shutil.copytree(published, project.folder / "old")
    models.edit_json(old / "config.json", quantized_with=None)
    assert described(old).rescaled_by == "awq"
    (old / "manifest.json").write_text('{"steps": ["of another tool"]}')
    assert described(old).rescaled_by == "unknown"


@pytest.mark.parametrize(
    ("fixture", "modifier", "declared", "method", "rescaled_by"),
    [
        ("llmcompressor-int4", "AWQ", {}, "awq", "awq"),
        ("llmcompressor-int8-activations", "SmoothQuant", {}, "smoothquant", "smoothquant"),
        ("llmcompressor-int4", "GPTQ", {}, "gptq", None),
        ("llmcompressor-int4", "Quantization", {}, "rtn", None),
        ("llmcompressor-int4", None, {}, "unknown", "unknown"),
        ("llmcompressor-fp8-channel", None, {}, "rtn", None),
        ("llmcompressor-nvfp4", None, {}, "unknown", "unknown"),
        ("llmcompressor-nvfp4", "AWQ", {}, "awq", "awq"),
        ("modelopt-nvfp4", None, {}, "rtn", None),
        ("gptqmodel-4bit", None, {}, "gptq", None),
        ("gptqmodel-4bit", None, {"method": "awq"}, "awq", "awq"),
        ("auto-gptq-2bit", None, {}, "gptq", None),
        ("autoawq-gemv", None, {}, "awq", "awq"),
        ("autoawq-gemm", None, {"autoround_version": "0.9"}, "autoround", None),
    ],
)
def test_other_tools_are_known_by_their_records(
    tmp_path, fixture, modifier, declared, method, rescaled_by
):
    base = shutil.copytree(FIXTURES / fixture, tmp_path / "base")
    if modifier:
        (base / "recipe.yaml").write_text(RECIPE.format(modifier))
    models.edit_json(base / "config.json", quantization_config=described(base).declared | declared)
    assert (described(base).method, described(base).rescaled_by) == (method, rescaled_by)


def test_align_keeps_the_method_when_it_changes_the_format(tmp_path):
    aligned = described(run_step("align", FIXTURES / "gptqmodel-4bit-asymmetric", tmp_path).path)
    assert {packing.format for packing in aligned.packed.values()} == {"awq"}
    assert (aligned.method, aligned.rescaled_by) == ("gptq", None)
