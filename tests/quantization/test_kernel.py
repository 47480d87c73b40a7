"""The Triton kernel: interpreted and compiled here, and run where there is a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from quantship.quantization import gptq, kernel

INTERPRETED = """
import torch
from quantship.checkpoint.packed import Scheme
from quantship.quantization import gptq, kernel
from quantship.quantization.grid import Grid
from quantship.quantization.hessian import factor

assert gptq.checked_kernel(torch.device("cpu")) == (kernel.sweep_in_triton, "")

torch.manual_seed(0)
weight, inputs = torch.randn(40, 96), torch.randn(200, 96).cumsum(1)
problem = weight, factor(inputs.T @ inputs, ""), Grid(Scheme(4, 32, False), torch.float16), True
expected = gptq.solve(*problem)
gptq.sweep_for = lambda _: (kernel.sweep_in_triton, "")
assert (gptq.solve(*problem).codes == expected.codes).float().mean() > 0.99
"""


def test_in_tritons_interpreter_it_gives_what_torch_gives():
    variables = os.environ | {"TRITON_INTERPRET": "1"}  # read on import, so it needs a process
    subprocess.run([sys.executable, "-c", INTERPRETED], env=variables, check=True)


@pytest.mark.parametrize("capability", [80, 90])
def test_it_compiles(capability, tmp_path, monkeypatch):
    from triton import compile
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    constants = {"width": gptq.WIDTH, "share": kernel.OUTPUTS_PER_PROGRAM}
    signature = dict.fromkeys([*gptq.Panel._fields, "changes"], "*fp32")
    signature |= {"columns": "i32", "outputs": "i32"} | dict.fromkeys(constants, "constexpr")
    source = ASTSource(kernel.sweep_kernel, signature, constants)
    compiled = compile(source, target=GPUTarget("cuda", capability, 32))
    assert f"sm_{capability}" in compiled.asm["ptx"]
    assert compiled.asm["cubin"]


@pytest.mark.parametrize(
    ("faulty", "warning"),
    [(lambda given: given.base, "gave a wrong result"), (lambda _: 1 / 0, "ZeroDivisionError")],
)
def test_a_faulty_kernel_is_replaced_with_a_warning(monkeypatch, faulty, warning):
    monkeypatch.setattr(kernel, "sweep_in_triton", faulty)
    sweep, note = gptq.checked_kernel(torch.device("cpu"))
    assert sweep is gptq.sweep_in_torch
    assert warning in note


def test_the_gpu_benchmark_runs():
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_block.py"
    output = subprocess.check_output(
        [sys.executable, script, "--device=cpu", "--shrink=32"], text=True
    )
    assert "128 x 256" in output


@pytest.mark.gpu
def test_on_a_gpu_it_passes_its_own_check_and_never_synchronizes():
    assert gptq.sweep_for("cuda") == (kernel.sweep_in_triton, "")
    trial = gptq.trial_panel(64, 4096, torch.device("cuda"), seed=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = [sweep(trial) for sweep in (kernel.sweep_in_triton, gptq.sweep_in_torch)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.isclose(*results, atol=1e-5).float().mean() > 0.999
