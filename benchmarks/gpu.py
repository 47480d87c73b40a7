"""quantship beside llm-compressor at the shapes of an 8B and a 30B-A3B model, with no download.

Weights and tokens are random, so this compares time and memory, and says nothing of accuracy. The
two whole models take 77 GB in --work; --layers keeps only their first blocks.

Usage: python benchmarks/gpu.py [--layers N] [--work FOLDER]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

import torch
from measure import machine, print_table
from shapes import SHAPES, describe
from tokenizers import Tokenizer, models
from tools import Bench
from transformers import PreTrainedTokenizerFast

from quantship.checkpoint.writer import write_checkpoint
from quantship.model.device import choose_device

HEADER = ["Shape", "Tool", "Seconds", "Times the peer's speed", "Peak GPU GiB", "Peak host GiB"]
SIZES = ("hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size")
COUNTS = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 8}


def shrunk(shape, factor):
    config = SHAPES[shape]
    sizes = {key: max(1, config[key] // factor // 128) * 128 for key in SIZES if key in config}
    return sizes | {
        k: max(least, config[k] // factor) for k, least in COUNTS.items() if k in config
    }


def write_random_model(model, folder, device):
    def draw(name):
        shape = model.tensors[name].shape
        return torch.randn(shape, device=device) * 0.02 if shape[1:] else torch.ones(shape)

    write_checkpoint(folder, model, draw)
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))  # the peer asks for one
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?").save_pretrained(folder)


def compare(bench, shape, arguments, device):
    changes = shrunk(shape, arguments.shrink)
    changes |= {"num_hidden_layers": arguments.layers} if arguments.layers else {}
    model, folder, rows = describe(shape, **changes), bench.folder(), bench.folder()
    write_random_model(model, folder, device)
    torch.cuda.empty_cache()
    size = (128 // arguments.shrink, 2048 // arguments.shrink)
    tokens = torch.randint(model.config["vocab_size"], size).tolist()
    rows.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in tokens))
    runs = {f"`{e}`": bench.ours(folder, rows, "gptq", e, "symmetric") for e in ("fast", "best")}
    if not arguments.no_peer:
        runs["llm-compressor"] = peer = bench.llmcompressor(folder, rows, "symmetric")
    for tool, run in runs.items():
        ratio = "" if arguments.no_peer else f"{peer.seconds / run.seconds:.2f}"
        yield shape, tool, f"{run.seconds:.0f}", ratio, f"{run.gpu_gib:.1f}", f"{run.gib:.1f}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--layers", type=int)
    parser.add_argument("--work", type=Path, default=Path())
    parser.add_argument("--shrink", type=int, default=1, help="divide every size, to try a CPU")
    parser.add_argument("--no-peer", action="store_true", help="the peer must be installed once")
    arguments = parser.parse_args()
    device, threads = choose_device("auto"), len(os.sched_getaffinity(0))
    if device.type == "cpu" and arguments.shrink == 1:
        raise SystemExit("There is no GPU here. To try the script, add --shrink 16 --layers 1.")
    torch.manual_seed(0)
    print(
        machine(threads), *(["and", torch.cuda.get_device_name()] if device.type == "cuda" else [])
    )
    table = []
    for shape in SHAPES:
        with tempfile.TemporaryDirectory(dir=arguments.work.absolute()) as work:
            table += compare(Bench(Path(work), threads, group_size=128), shape, arguments, device)
    print_table(HEADER, table)


if __name__ == "__main__":
    main()
