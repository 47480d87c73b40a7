"""The solver on one random block of a 7B model: the Triton kernel beside the torch loop.

It needs only torch, triton and transformers, and no install of quantship.
Usage: python benchmarks/gpu_block.py [--device cpu --shrink 16]
"""

import argparse
import sys
import time
import types
from pathlib import Path

import torch

# The package's own __init__ loads the planner and its dependencies, which the solver does not need.
package = sys.modules["quantship"] = types.ModuleType("quantship")
package.__path__ = [str(Path(__file__).parent.parent / "src" / "quantship")]

from quantship.checkpoint.packed import Scheme  # noqa: E402
from quantship.quantization import gptq  # noqa: E402
from quantship.quantization.grid import Grid  # noqa: E402
from quantship.quantization.hessian import add_gram, factor, mirrored  # noqa: E402

HIDDEN, MLP, TOKENS = 4096, 11008, 32768
GRID = Grid(Scheme(4, 128, symmetric=True), torch.float16)


def timed(function, device):
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.monotonic()
    result = function()
    wait()
    return result, time.monotonic() - started


def one_stage(outputs, inputs, tokens, device, sweeps):
    weight = torch.randn(outputs, inputs, device=device) * 0.02
    rows = torch.randn(tokens, inputs, device=device)
    rows += rows.roll(1, 1)  # so that neighbouring channels are correlated

    def prepare():
        add_gram(upper := weight.new_zeros(inputs, inputs), rows)
        return factor(mirrored(upper), "layer")

    hessian, seconds = timed(prepare, device)
    cells = [f"{outputs} x {inputs}", f"{seconds:.2f}"]
    for sweep in sweeps.values():
        gptq.sweep_for = lambda _, sweep=sweep: (sweep, "")
        packed, seconds = timed(lambda: gptq.solve(weight, hessian, GRID, refine=True), device)
        error = ((packed.dequantize() - weight) @ rows.T).norm() / (weight @ rows.T).norm()
        cells.append(f"{seconds:.2f} ({error:.4f})")
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--shrink", type=int, default=1, help="divide every size by this")
    arguments = parser.parse_args()
    sweeps = {"torch loop": gptq.sweep_in_torch}
    if arguments.device == "cuda":
        if not torch.cuda.is_available():
            raise SystemExit("torch sees no GPU")
        sweeps["Triton"], fault = gptq.sweep_for("cuda")
        if fault:
            raise SystemExit(fault)
        print(torch.cuda.get_device_name())
    hidden, mlp, tokens = (size // arguments.shrink // 128 * 128 for size in (HIDDEN, MLP, TOKENS))
    print(
        "Layers | Hessian, seconds | " + " | ".join(f"{name}, seconds (error)" for name in sweeps)
    )
    for shape in ((3 * hidden, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)):
        print(" | ".join(one_stage(*shape, tokens, arguments.device, sweeps)), flush=True)


if __name__ == "__main__":
    main()
