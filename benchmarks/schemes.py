"""FP8, FP4 and W8A8 beside llm-compressor's best setting for each, and mixed precision.

Usage: python benchmarks/schemes.py PART... --calibration ROWS.jsonl --heldout ROWS.jsonl

SCHEME     a preset's name: quantship beside llm-compressor, scored with activations rounded
mixed      `average_bits` beside each uniform scheme of its size
retention  a LoRA trained on an FP8 and on an NVFP4 base, merged and quantized again
"""

import json
from functools import partial

from measure import print_table
from quantize import side_by_side, train_lora
from tools import argument_parser, prepared

_EXPANDED = {"weights": {"observer": "nvfp4_expanded_imatrix"}}
_IMATRIX = {"weights": {"observer": "imatrix_mse"}}
_WIDER_IMATRIX = {"weights": {"observer": "imatrix_mse", "observer_kwargs": {"expand": 2.0}}}
_MSE = {"weights": {"observer": "memoryless_mse"}}
# SmolLM2's hidden size fills no whole blocks, so both tools put only the down projections in them.
_NOT_IN_BLOCKS = [f"{name}_proj" for name in "q k v o gate up".split()]
_ONLY_DOWN = {"ignore": [f"re:.*{name}" for name in _NOT_IN_BLOCKS]}

# llm-compressor's settings for each scheme, all with GPTQ. The first gave its lowest KL on 135M.
SETTINGS = {
    "NVFP4A16": [_EXPANDED, _IMATRIX, {}],
    "MXFP4A16": [_WIDER_IMATRIX, _IMATRIX, {}],
    "NVFP4": [_EXPANDED, {}],
    "W8A8": [{"smoothing": 0.8}, {"smoothing": 0.5}, {}],
    "FP8": [{}, _MSE],
    "FP8_DYNAMIC": [_IMATRIX, {}],
    "FP8_BLOCK": [_ONLY_DOWN, _ONLY_DOWN | _MSE],
}
SLACK = 0.002  # bits a weight, for the few bytes of each layer that a budget does not count
UNIFORM = {
    4.25: [{"scheme": "W4A16", "group_size": 64}, {"scheme": "MXFP4A16"}],
    4.5: [
        {"scheme": "W4A16", "group_size": 64, "symmetric": False},
        {"scheme": "W4A16", "group_size": 32},
        {"scheme": "NVFP4A16"},
    ],
}


def against_llmcompressor(scheme, every_setting, bench, model, rows, heldout):
    results = {}
    for setting in SETTINGS[scheme][: None if every_setting else 1]:
        options = (bench.peer_dtype(model), scheme, json.dumps(setting))
        results[f"llm-compressor {options[-1]}"] = bench.peer(
            "llmcompressor", model, rows, *options, script="llmcompressor_scheme"
        )
    skip = _NOT_IN_BLOCKS if scheme == "FP8_BLOCK" else []
    for effort in ("fast", "best") if scheme.endswith("A16") else ("fast",):
        results[f"`{effort}`"] = bench.quantize(
            model, rows, scheme=scheme, effort=effort, skip=skip
        )
    side_by_side(scheme, bench, model, heldout, results)


def mixed(bench, model, rows, heldout):
    options = [
        o for bits, alike in UNIFORM.items() for o in (*alike, {"average_bits": bits - SLACK})
    ]
    runs = [bench.quantize(model, rows, effort="fast", **each) for each in options]
    kls = bench.kls([run.folder for run in runs], model, heldout)
    sizes = [sum(f.stat().st_size for f in run.folder.glob("*.safetensors")) for run in runs]
    table = [
        (json.dumps(each), f"{size / 2**20:.2f}", f"{run.seconds:.0f}", f"{kl:.4f}")
        for each, size, run, kl in zip(options, sizes, runs, kls, strict=True)
    ]
    print("\nmixed\n")
    print_table(["Options", "MiB", "Seconds", "KL"], table)


def retention(bench, model, rows, heldout):
    table = []
    for scheme in ("FP8_DYNAMIC", "NVFP4A16"):
        rounding = {"uses": "quantize", "method": "rtn", "scheme": scheme}
        packed = bench.steps(model, rounding).folder
        base = bench.steps(packed, {"uses": "dequantize", "dtype": "float32"}).folder
        train_lora(base, rows, adapter := bench.folder())
        merge = {"uses": "merge", "adapter": str(adapter)}
        live, merged = (
            bench.steps(packed, merge | {"dtype": dtype}).folder for dtype in ("float32", "float16")
        )
        runs = {
            "gptq `best`": bench.quantize(merged, rows, scheme=scheme, method="gptq"),
            "rtn": bench.steps(merged, rounding),
        }
        for name, run in runs.items():
            found = bench.score(run.folder, live, heldout, base)
            figures = (f"{found[figure]:.4f}" for figure in ("base_kl", "kl", "retention"))
            table.append((scheme, name, *figures))
    print("\nretention\n")
    print_table(["Base and export", "Method", "KL with no adapter", "KL", "Retention"], table)


def main():
    parser = argument_parser(__doc__, [*SETTINGS, "mixed", "retention"])
    parser.add_argument("--every-setting", action="store_true", help="of llm-compressor's")
    arguments = parser.parse_args()
    parts = {s: partial(against_llmcompressor, s, arguments.every_setting) for s in SETTINGS}
    with prepared(arguments) as (bench, model, rows):
        for part in arguments.parts:
            run = (parts | {"mixed": mixed, "retention": retention})[part]
            run(bench, model, rows, arguments.heldout.absolute())


if __name__ == "__main__":
    main()
