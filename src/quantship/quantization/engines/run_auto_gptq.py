"""Runs in AutoGPTQ's environment: python run_auto_gptq.py REQUEST.json"""

import json
import sys
from pathlib import Path

import torch
from auto_gptq import AutoGPTQForCausalLM, BaseQuantizeConfig

request = json.loads(Path(sys.argv[1]).read_text())
settings = BaseQuantizeConfig(request["bits"], request["group_size"], desc_act=False, sym=True)
# Its default is float16, where activations may overflow and the Cholesky factorization then fails.
model = AutoGPTQForCausalLM.from_pretrained(request["model"], settings, torch_dtype=torch.bfloat16)
model.quantize([{"input_ids": row, "attention_mask": [1] * len(row)} for row in request["rows"]])
model.save_quantized(request["output"], use_safetensors=True)
