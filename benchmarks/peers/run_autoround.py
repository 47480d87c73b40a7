"""AutoRound at its defaults, saved as plain weights: MODEL ROWS OUTPUT symmetric|asymmetric"""

import json
import sys
from pathlib import Path

import torch
from auto_round import AutoRound

source, rows, output, grid = sys.argv[1:]
ids = [json.loads(line)["input_ids"] for line in Path(rows).read_text().splitlines()]
rounder = AutoRound(
    source,
    bits=4,
    group_size=64,
    sym=grid == "symmetric",
    dataset=[torch.tensor([row]) for row in ids],
    nsamples=len(ids),
    seqlen=min(map(len, ids)),
    device_map="cpu",
    enable_torch_compile=False,
)
model, _ = rounder.quantize()
model.save_pretrained(output)
