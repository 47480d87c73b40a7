"""llm-compressor at its best setting: MODEL ROWS OUTPUT symmetric|asymmetric"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

source, rows, output, grid = sys.argv[1:]
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 64}
weights |= {"symmetric": grid == "symmetric", "observer": "imatrix_mse"}
groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)  # its fastest on a CPU
oneshot(
    model=model,
    processor=AutoTokenizer.from_pretrained(source),
    dataset=Dataset.from_list([{"input_ids": r, "attention_mask": [1] * len(r)} for r in ids]),
    recipe=GPTQModifier(config_groups=groups, ignore=["lm_head"]),
    num_calibration_samples=len(ids),
    max_seq_length=max(map(len, ids)),
)
model.save_pretrained(output, save_compressed=True)
