"""Runs in AutoAWQ's environment: python run_autoawq.py REQUEST.json"""

import json
import sys
from pathlib import Path

import torch
from awq import AutoAWQForCausalLM

request = json.loads(Path(sys.argv[1]).read_text())
model = AutoAWQForCausalLM.from_pretrained(request["model"], trust_remote_code=False)
length = max(map(len, request["rows"]))
model.quantize(
    None,
    {"w_bit": 4, "q_group_size": request["group_size"], "zero_point": True, "version": "GEMM"},
    calib_data=request["rows"],
    max_calib_samples=len(request["rows"]),
    max_calib_seq_len=length,  # it drops longer rows
    n_parallel_calib_samples=max(1, 8192 // length),
    # On a CPU its backup of the weights is no copy, and with this on it ruins them, and exits 0.
    duo_scaling=torch.cuda.is_available(),
)
model.save_quantized(request["output"])
