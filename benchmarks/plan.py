"""How long `plan` and `inspect` take on a large mixture of experts, and on a dense model.

The checkpoints are hollow: real headers, and holes for the weights.

Usage: python benchmarks/plan.py [--repeats N] [--keep FOLDER]
"""

import argparse
import json
import resource
import statistics
import sys
import tempfile
from pathlib import Path

import yaml
from measure import machine, measure, print_table

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import TensorInfo, encode_header
from quantship.checkpoint.schemes import Scheme
from quantship.model.from_config import describe_from_config
from quantship.quantization.layout import quantized_layout

# The time follows the number of tensors. These are narrow, so that a plan fits on any disk.
_COMMON = {
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
CONFIGS = {
    "Qwen3-MoE, 94 blocks of 256 experts": _COMMON
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 94,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 128,
    },
    "Llama, 32 blocks": _COMMON
    | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 32},
}
RANK = 16


def write_hollow(folder, tensors, settings, names=("model.safetensors", "config.json")):
    folder.mkdir(parents=True)
    (folder / names[1]).write_text(json.dumps(settings))
    with (folder / names[0]).open("wb") as file:
        file.write(encode_header(dict(tensors)))
        file.truncate(file.tell() + sum(tensor.size for tensor in tensors.values()))


def write_adapter(folder, model):
    tensors = {}
    for name, tensor in model.tensors.items():
        if ".self_attn." in name and name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), tensor.shape
            for part, shape in (("lora_A", (RANK, inputs)), ("lora_B", (outputs, RANK))):
                tensors[f"base_model.model.{module}.{part}.weight"] = TensorInfo("float32", shape)
    targets = [f"{role}_proj" for role in "qkvo"]
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    write_hollow(folder, tensors, settings, ("adapter_model.safetensors", "adapter_config.json"))


def commands(config, work):
    dense = describe_from_config(ModelInfo("", config, {}, {}))
    packed = quantized_layout(dense, "gptq", Scheme(4, 128, True))
    write_hollow(work / "dense", dense.tensors, dense.config)
    write_hollow(work / "packed", packed.tensors, packed.config)
    write_adapter(work / "adapter", dense)
    steps = [
        {"uses": "merge", "adapter": "adapter"},
        {"uses": "quantize", "method": "rtn"},
        {"uses": "check-shards"},
        {"uses": "publish", "to": "exports"},
    ]
    spec = {"model": "dense", "target": {"tensor_parallel": [2, 4, 8]}, "steps": steps}
    (work / "spec.yaml").write_text(yaml.safe_dump(spec))
    return {
        "plan": ["plan", work / "spec.yaml", "--store", work / "store"],
        "inspect": ["inspect", work / "dense"],
        "inspect --format awq": ["inspect", work / "dense", "--format", "awq"],
        "inspect, packed": ["inspect", work / "packed"],
    }


def timed(arguments, cache):
    """The wall time and the CPU time of one command."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "quantship", *map(str, arguments)]
    seconds = measure(command, threads=1, XDG_CACHE_HOME=str(cache)).seconds
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return seconds, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a new folder to leave the inputs in")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, config) in enumerate(CONFIGS.items()):
            work = (options.keep or Path(scratch)) / str(number)
            for command, arguments in commands(config, work).items():
                cache = work / "caches" / command
                first, *later = (timed(arguments, cache) for _ in range(1 + options.repeats))
                wall, cpu = map(statistics.median, zip(*later, strict=True))
                rows.append([name, command, f"{first[0]:.1f}", f"{wall:.1f}", f"{cpu:.1f}"])
    print(machine(1))
    print_table(["Model", "Command", "First time, s", "Then, s", "Then, CPU s"], rows)


if __name__ == "__main__":
    main()
