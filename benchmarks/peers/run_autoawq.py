"""AutoAWQ: MODEL ROWS OUTPUT defaults|unclipped"""

import json
import sys
from pathlib import Path

import torch
from awq import AutoAWQForCausalLM

source, rows, output, setting = sys.argv[1:]
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
model = AutoAWQForCausalLM.from_pretrained(source, torch_dtype=torch.float32)
# On a CPU its default `duo_scaling` ruins the model, so only the time of `defaults` means anything.
options = {} if setting == "defaults" else {"duo_scaling": False, "apply_clip": False}
scheme = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
model.quantize(None, scheme, calib_data=ids, max_calib_seq_len=max(map(len, ids)), **options)
model.save_quantized(output)
