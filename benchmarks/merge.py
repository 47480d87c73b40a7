"""quantship's merge beside PEFT's load, merge and save, with a file copy as the floor.

Quantizing with no data streams in the same way, so it is timed beside them.

Usage: python benchmarks/merge.py [--model NAME] [--threads N] [--repeats N]
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from measure import machine, measure, print_table, quantship
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from quantship.checkpoint.reader import Checkpoint

PEFT = """
import sys
from peft import PeftModel
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="auto")
PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
ROUND, SCHEMES = {"uses": "quantize", "method": "rtn"}, ("FP8_DYNAMIC", "NVFP4A16", "W4A16")


def save_adapter(model, folder):
    torch.manual_seed(0)
    live = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    for name, parameter in live.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    live.save_pretrained(folder)


def largest_difference(one, other):
    """The largest difference between two merged models, as a share of a tensor's norm."""
    ours, worst = Checkpoint(one), 0.0
    theirs = Checkpoint(other)
    for name in ours.info.tensors:
        a, b = ours.read(name).float(), theirs.read(name).float()
        worst = max(worst, ((a - b).norm() / b.norm()).item())
    return worst


def compare(name, base, work, threads, repeats):
    save_adapter(AutoModelForCausalLM.from_pretrained(base, dtype="auto"), work / "adapter")
    step, runs = {"uses": "merge", "adapter": str(work / "adapter")}, defaultdict(list)
    for _ in range(repeats):
        shutil.rmtree(out := work / "out", ignore_errors=True)
        commands = {
            "PEFT": [sys.executable, "-c", PEFT, name, work / "adapter", out / "peft"],
            "quantship": quantship(out / "hub", name, step),
            "quantship, on a folder that it must hash first": quantship(out / "local", base, step),
            **{f"`rtn` to {s}": quantship(out / s, name, ROUND | {"scheme": s}) for s in SCHEMES},
            "`cp`": ["cp", "-rL", "--reflink=never", base, out / "copy"],
        }
        for tool, command in commands.items():
            runs[tool].append(measure(command, threads))
    seconds = {tool: statistics.median(r.seconds for r in runs[tool]) for tool in runs}
    rows = [
        (
            tool,
            f"{median:.1f}",
            f"{min(r.seconds for r in runs[tool]):.1f} to {max(r.seconds for r in runs[tool]):.1f}",
            f"{seconds['PEFT'] / median:.2f}",
            f"{median / seconds['`cp`']:.2f}",
            f"{max(r.gib for r in runs[tool]):.2f}",
        )
        for tool, median in seconds.items()
    ]
    header = ["Tool", "Seconds", "Range", "Times PEFT's speed", "Times a copy's time", "Peak GiB"]
    print_table(header, rows)
    merged = Path(json.loads(runs["quantship"][-1].output)["steps"]["merge"]["checkpoint"])
    print(f"\nThe two results differ by at most {largest_difference(merged, out / 'peft'):.2%}.")
    shutil.rmtree(out)


def depth(base, work, threads):
    """Print the peak memory at two depths, for random weights of the same width."""
    peaks = []
    for layers in (2, 20):
        folder, config = work / str(layers), AutoConfig.from_pretrained(base)
        config.num_hidden_layers = layers
        model = AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder / "base")
        save_adapter(model, folder / "adapter")
        del model
        step = {"uses": "merge", "adapter": str(folder / "adapter")}
        peaks.append(measure(quantship(folder / "out", folder / "base", step), threads).gib)
    growth = peaks[1] / peaks[0] - 1
    print(f"Peak GiB at 2 and 20 layers: {peaks[0]:.2f} and {peaks[1]:.2f} ({growth:+.0%}).")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    base = snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    print(machine(arguments.threads), end="\n\n")
    with tempfile.TemporaryDirectory() as work:
        compare(arguments.model, Path(base), Path(work), arguments.threads, arguments.repeats)
        depth(base, Path(work), arguments.threads)


if __name__ == "__main__":
    main()
