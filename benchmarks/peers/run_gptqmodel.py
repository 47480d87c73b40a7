"""GPTQModel at its defaults: MODEL ROWS OUTPUT symmetric|asymmetric"""

import json
import os
import sys
from pathlib import Path

os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # it refuses to start on two cores otherwise

import torch
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

source, rows, output, grid = sys.argv[1:]
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
settings = QuantizeConfig(bits=4, group_size=64, sym=grid == "symmetric", offload_to_disk=False)
model = GPTQModel.load(source, settings, dtype=torch.float32)
calibration = [{"input_ids": row, "attention_mask": [1] * len(row)} for row in ids]
model.quantize(calibration, backend=BACKEND.GPTQ_TORCH)
model.save(output)
