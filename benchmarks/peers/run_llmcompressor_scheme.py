"""llm-compressor with one of its presets: MODEL ROWS OUTPUT DTYPE SCHEME SETTING

SETTING is JSON. It may hold `weights` (changes to the preset's), `smoothing` (SmoothQuant's
strength), `rtn` (true for no GPTQ) and `ignore` (patterns).
"""

import json
import sys
from pathlib import Path

import torch
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, rows, output, dtype, name, setting = sys.argv[1:]
setting, scheme = json.loads(setting), preset_name_to_scheme(name, ["Linear"])
scheme.weights = scheme.weights.model_copy(update=setting.get("weights", {}))
method = QuantizationModifier if setting.get("rtn") else GPTQModifier
recipe = [method(config_groups={"group_0": scheme}, ignore=["lm_head", *setting.get("ignore", [])])]
if strength := setting.get("smoothing"):
    recipe.insert(0, SmoothQuantModifier(smoothing_strength=strength))
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(source),
    dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in ids]),
    recipe=recipe,
    num_calibration_samples=len(ids),
    max_seq_length=max(map(len, ids)),
)
model.save_pretrained(output, save_compressed=True)
