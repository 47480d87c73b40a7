"""quantship's GPTQ and AWQ beside the peers, at 4 bits and group 64, with equal threads and tokens.

Usage: python benchmarks/quantize.py PART... --calibration ROWS.jsonl --heldout ROWS.jsonl

gptq       `fast`, `best` and `max` beside llm-compressor, asymmetric
quick      the same without `max`
all        the same with AWQ too
symmetric  `fast` and `best` beside llm-compressor
autoround  AutoRound at its defaults
precision  `fast` and `best` in bfloat16 beside float32, on any CPU
busy       the default threads beside one thread, while other programs take the cores
gptqmodel  GPTQModel, then a LoRA trained on its 4-bit result, merged and quantized again
awq        `fast` beside AutoAWQ: accuracy on 4 rows, and speed on 3 layers
memory     peak memory of `best` on the model's first --layers
"""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from measure import print_table
from peft import LoraConfig, get_peft_model
from precision import quantize_in
from tools import argument_parser, prepared
from transformers import AutoModelForCausalLM

from quantship.checkpoint.description import with_setting
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.writer import write_checkpoint
from quantship.data.rows import read_rows

GPTQ = [("gptq", effort) for effort in ("fast", "best", "max")]
HEADER = ["Tool", "Seconds", "Times the peer's speed", "KL", "Of the peer's KL", "Peak GiB"]


def side_by_side(title, bench, model, heldout, results):
    """The first result is the peer's."""
    found = bench.kls([run.folder for run in results.values()], model, heldout)
    kls = dict(zip(results, found, strict=True))
    peer, peer_kl = next(iter(results.values())), next(iter(kls.values()))
    print(f"\n{title}\n")
    rows = [
        (
            n,
            f"{r.seconds:.0f}",
            f"{peer.seconds / r.seconds:.2f}",
            f"{kls[n]:#.3g}",
            f"{kls[n] / peer_kl:.2f}",
            f"{r.gib:.2f}",
        )
        for n, r in results.items()
    ]
    print_table(HEADER, rows)


def against_llmcompressor(bench, model, rows, heldout, settings=GPTQ[:2], grid="asymmetric"):
    results = {"llm-compressor GPTQ": bench.llmcompressor(model, rows, grid)}
    for method, effort in settings:
        results[f"{method} `{effort}`"] = bench.ours(model, rows, method, effort, grid)
    side_by_side(grid, bench, model, heldout, results)


def report(title, bench, model, heldout, run):
    kl = bench.score(run.folder, model, heldout)["kl"]
    print(f"{title}: {run.seconds:.0f} s, KL {kl:.4f}, {run.gib:.2f} GiB", flush=True)


def autoround(bench, model, rows, heldout):
    report("AutoRound", bench, model, heldout, bench.peer("autoround", model, rows, "asymmetric"))


def in_both_types(bench, model, rows, heldout):
    table = []
    for _, effort in GPTQ[:2]:
        folders = (quantize_in(d, bench, model, rows, effort) for d in ("float32", "bfloat16"))
        wide, narrow = (bench.score(folder, model, heldout)["kl"] for folder in folders)
        table.append((f"`{effort}`", f"{wide:.4f}", f"{narrow:.4f}", f"{narrow / wide - 1:+.1%}"))
    print_table(["Effort", "KL in float32", "In bfloat16", "Change"], table)


def on_a_busy_machine(bench, model, rows, heldout):
    table = []
    spinning = {"GOMP_SPINCOUNT": "300000"}  # OpenMP's own default
    settings = [(1, {}), (None, {}), (None, spinning)]
    for load in (0, bench.threads // 2, bench.threads):
        with ExitStack() as stack:
            for _ in range(load):
                other = stack.enter_context(
                    subprocess.Popen([sys.executable, "-c", "while 1: pass"])
                )
                stack.callback(other.kill)
            benches = (replace(bench, threads=n, variables=given) for n, given in settings)
            one, *others = (each.ours(model, rows, "gptq", "fast").seconds for each in benches)
        table.append((load, f"{one:.1f}", *(f"{seconds / one:.2f}" for seconds in others)))
    print_table(["Busy programs", "One thread, seconds", "Default", "OpenMP's default"], table)


def first_layers(bench, model, count):
    source, folder = Checkpoint(model), bench.folder()
    depth = lambda name: int(name.split(".")[2]) if ".layers." in name else 0  # noqa: E731
    tensors = {name: info for name, info in source.info.tensors.items() if depth(name) < count}
    config = with_setting(source.info.config, "num_hidden_layers", count)
    write_checkpoint(folder, replace(source.info, config=config, tensors=tensors), source.read)
    return folder


def some_rows(bench, rows, count):
    lines, file = rows.read_text().splitlines(), bench.folder()
    file.write_text("\n".join(lines[n % len(lines)] for n in range(count)))
    return file


def against_autoawq(bench, model, rows, heldout):
    few = some_rows(bench, rows, 4)
    results = {"AutoAWQ, unclipped": bench.peer("autoawq", model, few, "unclipped")}
    results["awq `fast`"] = bench.ours(model, few, "awq", "fast")
    side_by_side("4 rows", bench, model, heldout, results)
    short = first_layers(bench, model, 3)
    theirs, ours = (
        bench.peer("autoawq", short, rows, "defaults"),
        bench.ours(short, rows, "awq", "fast"),
    )
    print(f"\n3 layers: AutoAWQ's defaults {theirs.seconds:.0f} s, awq `fast` {ours.seconds:.1f} s")


def train_lora(base, rows, folder):
    torch.manual_seed(0)
    ids = torch.tensor([row.input_ids for row in read_rows(rows)])
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    live = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(live.parameters(), lr=3e-4)
    for step in range(40):
        row = ids[step % len(ids)][None]
        live(input_ids=row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    live.save_pretrained(folder)


def after_gptqmodel(bench, model, rows, heldout):
    packed = bench.peer("gptqmodel", model, rows, "asymmetric")
    report("GPTQModel", bench, model, heldout, packed)

    base = bench.steps(packed.folder, {"uses": "dequantize", "dtype": "float32"}).folder
    train_lora(base, rows, adapter := bench.folder())
    merge = {"uses": "merge", "adapter": str(adapter)}
    live, merged = (bench.steps(base, merge | {"dtype": d}).folder for d in ("float32", "float16"))
    rounding = {"uses": "quantize", "method": "rtn", "format": "awq", "group_size": 64}
    folders = {
        "llm-compressor GPTQ": bench.llmcompressor(merged, rows, "asymmetric").folder,
        "gptq `best`": bench.ours(merged, rows, "gptq", "best").folder,
        "rtn": bench.steps(merged, rounding).folder,
    }
    scores = {name: bench.score(folder, live, heldout, base) for name, folder in folders.items()}
    peer = next(iter(scores.values()))
    print(f"A LoRA on that base, whose KL with no adapter is {peer['base_kl']:.4f}\n")
    table = [
        (n, f"{s['kl']:.4f}", f"{s['kl'] / peer['kl']:.3f}", f"{s['retention']:.2f}")
        for n, s in scores.items()
    ]
    print_table(["Tool", "KL", "Of the peer's KL", "Retention"], table)


def memory(bench, model, rows, depths):
    for layers in depths:
        run = bench.ours(first_layers(bench, model, layers), rows, "gptq", "best")
        print(f"{layers} layers, `best`: {run.gib:.2f} GiB in {run.seconds:.0f} s", flush=True)


PARTS = {
    "gptq": partial(against_llmcompressor, settings=GPTQ),
    "quick": against_llmcompressor,
    "all": partial(against_llmcompressor, settings=[*GPTQ, ("awq", "fast"), ("awq", "best")]),
    "symmetric": partial(against_llmcompressor, grid="symmetric"),
    "autoround": autoround,
    "precision": in_both_types,
    "busy": on_a_busy_machine,
    "gptqmodel": after_gptqmodel,
    "awq": against_autoawq,
}


def main():
    parser = argument_parser(__doc__, [*PARTS, "memory"])
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 30])
    arguments = parser.parse_args()
    with prepared(arguments) as (bench, model, rows):
        for part in arguments.parts:
            if part == "memory":
                memory(bench, model, rows, arguments.layers)
            else:
                PARTS[part](bench, model, rows, arguments.heldout.absolute())


if __name__ == "__main__":
    main()
