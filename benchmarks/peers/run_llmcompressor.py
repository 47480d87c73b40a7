"""llm-compressor at its best setting: MODEL ROWS OUTPUT symmetric|asymmetric DTYPE GROUP"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import load_quantizable_moe
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, rows, output, grid, dtype, group_size = sys.argv[1:]
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": int(group_size)}
weights |= {"symmetric": grid == "symmetric", "observer": "imatrix_mse"}
groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
with load_quantizable_moe():
    model = AutoModelForCausalLM.from_pretrained(source, dtype=getattr(torch, dtype))
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(source),
    dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in ids]),
    recipe=GPTQModifier(config_groups=groups, ignore=["lm_head", "re:.*mlp.gate$"]),
    num_calibration_samples=len(ids),
    max_seq_length=max(map(len, ids)),
)
model.save_pretrained(output, save_compressed=True)
