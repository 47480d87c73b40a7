"""The Triton kernels: interpreted and compiled here, and run where there is a GPU."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from quantship.checkpoint.schemes import Scheme, preset
from quantship.quantization import gptq, kernels, ops
from quantship.quantization.grid import Grid
from quantship.quantization.hessian import factor

CPU = torch.device("cpu")
LOOPS = ["clipping_errors", "sweep", "grouped_linear", "add_grouped_product"]
SHARED_MEMORY = 99 * 1024  # of the smallest GPU that has bfloat16


def assert_the_kernels_match_pytorch(device, dtypes):
    for dtype in dtypes:
        assert ops.checked_triton_ops(device, dtype) == ops.triton_ops()
    torch.manual_seed(0)
    weight, inputs = torch.randn(2, 24, 96, device=device), torch.randn(2, 200, 96, device=device)
    products = inputs.cumsum(2).mT @ inputs.cumsum(2)
    for scheme, columns, rounds in [
        (Scheme(4, 32, False), 96, 1),
        (Scheme(8, -1, True), 32, 1),
        (preset("NVFP4", "bfloat16"), 32, 1),
        (preset("FP8_DYNAMIC", "bfloat16"), 32, 0),
    ]:
        grid = Grid(scheme, torch.bfloat16)
        hessian = factor(products[:, :columns, :columns], "ab", 0, gptq.solved_together(grid, 32))
        found, expected = (
            gptq.solve(weight[..., :columns], hessian, grid, rounds, each)
            for each in (ops.triton_ops(), ops.TORCH_OPS)
        )
        assert (found.codes == expected.codes).float().mean() > 0.98
        assert (found.scales == expected.scales).float().mean() > 0.98


def test_in_tritons_interpreter_they_give_what_pytorch_gives():
    variables = os.environ | {"TRITON_INTERPRET": "1"}  # read on import, so it needs a process
    subprocess.run([sys.executable, __file__], env=variables, check=True)


@pytest.mark.gpu
def test_on_a_gpu_they_give_what_pytorch_gives():
    assert_the_kernels_match_pytorch(torch.device("cuda"), [torch.float16, torch.bfloat16])


class Compiler:
    """Stands in for a kernel, and compiles it for the arguments that it is really launched with."""

    def __init__(self, kernel, capability):
        self.kernel, self.target, self.built = kernel, GPUTarget("cuda", capability, 32), {}

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *args, num_warps=4, **constants):
        named = dict(zip(self.kernel.arg_names, args, strict=False))
        types = {name: "i32" if isinstance(v, int) else mangle_type(v) for name, v in named.items()}
        source = ASTSource(self.kernel, types | dict.fromkeys(constants, "constexpr"), constants)
        if (key := source.hash()) not in self.built:
            self.built[key] = triton.compile(source, self.target, {"num_warps": num_warps})


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (90, torch.bfloat16),
        pytest.param(80, torch.float16, marks=pytest.mark.slow),
        pytest.param(100, torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_they_compile(capability, dtype, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    everything = {name: kernel for name, kernel in vars(kernels).items() if "_kernel" in name}
    compilers = {name: Compiler(kernel, capability) for name, kernel in everything.items()}
    for name, compiler in compilers.items():
        monkeypatch.setattr(kernels, name, compiler)
    list(ops.trial(ops.triton_ops(), CPU, dtype))
    for name, compiler in compilers.items():
        assert compiler.built, f"the self-check never launches {name}"
        for built in compiler.built.values():
            assert f"sm_{capability}" in built.asm["ptx"]
            assert built.asm["cubin"]
            assert built.metadata.shared <= SHARED_MEMORY
            assert ("mma" in built.asm["ptx"]) == (name in ("linear_kernel", "product_kernel"))


@pytest.fixture
def sound_kernels(monkeypatch):
    for name in LOOPS:
        monkeypatch.setattr(kernels, name, getattr(ops, name))
    assert not ops.checked_triton_ops(CPU, torch.float16).warning


@pytest.mark.parametrize("name", LOOPS)
def test_a_kernel_with_one_wrong_value_gives_way_with_a_warning(sound_kernels, monkeypatch, name):
    def nearly(*args):
        result = getattr(ops, name)(*args)
        (args[0] if result is None else result).view(-1)[-1] += 1
        return result

    monkeypatch.setattr(kernels, name, nearly)
    chosen = ops.checked_triton_ops(CPU, torch.float16)
    assert getattr(chosen, name) is getattr(ops, name)
    assert f"`{name}` gave a wrong result" in chosen.warning


def test_a_kernel_that_raises_gives_way_with_a_warning(sound_kernels, monkeypatch):
    monkeypatch.setattr(kernels, "sweep", lambda *_: 1 / 0)
    chosen = ops.checked_triton_ops(CPU, torch.float16)
    assert chosen.sweep is ops.sweep
    assert "ZeroDivisionError" in chosen.warning


if __name__ == "__main__":  # the interpreter has no bfloat16 arithmetic
    ops.cpu_has_bfloat16 = lambda: False  # so that PyTorch's sums are unrounded, as on a GPU
    assert_the_kernels_match_pytorch(CPU, [torch.float16, torch.float32])
