"""Folders that real trainers wrote, merged and compared with each trainer's own live model.

tests/fixtures/trainers/ has the scripts that ran the trainers. A folder with a case.json is a case.
"""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from quantship.errors import RefusedError

from support.merging import assert_close, load_strictly
from support.steps import check_step, run_step

FIXTURES = Path(__file__).parents[1] / "fixtures" / "trainers"
CASES = {f.parent.name: json.loads(f.read_text()) for f in sorted(FIXTURES.glob("*/case.json"))}
REFUSED = [name for name, case in CASES.items() if "refused" in case]


def base_of(name):
    return FIXTURES / CASES[name].get("base", "base")


def options_of(name):
    options = {"adapter": "run", "dtype": "float16"} | CASES[name].get("merge", {})
    adapters = options["adapter"] if isinstance(options["adapter"], list) else [options["adapter"]]
    return options | {"adapter": [FIXTURES / name / adapter for adapter in adapters]}


def last_logits(folder, inputs, count):
    sees = "vision_config" in json.loads((folder / "config.json").read_text())
    loader = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.no_grad():
        return load_strictly(folder, loader)(**inputs).logits[:, -count:]


def assert_is_live(name, export):
    inputs = load_file(FIXTURES / name / "live.safetensors")
    live = inputs.pop("logits")
    rows = len(transformers.AutoTokenizer.from_pretrained(base_of(name)))
    known = inputs | {"input_ids": inputs["input_ids"].clamp(max=rows - 1)}  # without new tokens
    ours = last_logits(export, inputs, live.shape[1])
    assert_close(ours, live, last_logits(base_of(name), known, live.shape[1]))
    return inputs["input_ids"]


@pytest.mark.parametrize("name", [name for name in CASES if name not in REFUSED])
def test_the_export_is_the_trainers_own_model(name, tmp_path):
    export = run_step("merge", base_of(name), tmp_path, **options_of(name)).path
    case, ids = CASES[name], assert_is_live(name, export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    if case.get("text"):
        assert [tokenizer.encode(case["text"])] == ids.tolist()
    if case.get("eos_token"):
        stops = transformers.GenerationConfig.from_pretrained(export).eos_token_id
        assert tokenizer.convert_tokens_to_ids(case["eos_token"]) in torch.tensor(stops)


@pytest.mark.parametrize(
    ("name", "left_out"),
    [
        ("swift-4-lora-llm", {"ignore": ["vit.safetensors"]}),
        ("swift-4-yarn", {"ignore": ["rope_scaling"]}),
        ("swift-4-qlora", {"base_quantization": "none"}),
        ("llama-factory-rope", {"ignore": ["rope_scaling"]}),
        ("llama-factory-stacked", {"ignore": ["first"]}),
        ("trl-loaded", {"ignore": ["rope_scaling"]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_comparison_fails_without_what_the_folder_records(name, left_out, tmp_path):
    export = run_step("merge", base_of(name), tmp_path, **options_of(name) | left_out).path
    with pytest.raises(AssertionError):
        assert_is_live(name, export)


def test_a_stack_may_also_be_listed_whole(tmp_path):
    name = "llama-factory-stacked"
    options = options_of(name) | {"adapter": [FIXTURES / name / run for run in ("first", "run")]}
    assert_is_live(name, run_step("merge", base_of(name), tmp_path, **options).path)


def test_llama_factorys_limit_on_pixels_is_the_exports(tmp_path):
    name = "llama-factory-vision"
    export = run_step("merge", base_of(name), tmp_path, **options_of(name)).path
    assert Qwen2VLImageProcessorPil.from_pretrained(export).size["longest_edge"] == 4096


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_repeated_is_refused_by_name(name):
    with pytest.raises(RefusedError, match=CASES[name]["refused"]):
        check_step("merge", base_of(name), **options_of(name))
