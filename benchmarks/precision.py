"""Quantize in bfloat16 or in float32, whichever of them this CPU would choose."""

import time
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import read_rows
from quantship.data.tokens import Encoder
from quantship.model import hardware
from quantship.progress import silent
from quantship.quantization import ops
from quantship.quantization.job import Request, quantize
from quantship.steps.common.options import Target
from quantship.steps.quantize import Quantize, check

PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.bmm.default, torch.ops.aten.addmm.default)


class WidenedProducts(TorchDispatchMode):
    """What bfloat16 instructions do, at float32's speed: sum in float32, and round once."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in PRODUCTS and args[0].dtype == torch.bfloat16:
            return func(*(arg.float() for arg in args), **kwargs or {}).bfloat16()
        return func(*args, **kwargs or {})


def quantize_in(dtype, bench, model, rows, effort):
    """The folder of the result. It runs in this process, so it is not for timing."""
    source, output = Checkpoint(model), bench.folder()
    options = Quantize.model_validate(bench.options(rows, "gptq", effort))
    tokens = list(map(Encoder(source).encode, read_rows(rows)))
    request = Request(
        source=model,
        digest=str(model),
        planned=check(options, source.info, Target()).model,
        rows=lambda _: tokens,
        method="gptq",
        effort=effort,
        output=output,
        scratch=output.parent,
        journal=output.with_name("journal"),
        started=time.time(),
    )
    with ExitStack() as stack:
        if dtype == "bfloat16" and not hardware.cpu_has_bfloat16():
            stack.enter_context(WidenedProducts())
        for module in (hardware, ops):
            stack.enter_context(
                patch.object(module, "cpu_has_bfloat16", lambda: dtype == "bfloat16")
            )
        used = quantize(request, "cpu", None, silent).metrics["compute_dtype"]
    if used != dtype:
        raise SystemExit(f"{model} ran in {used}. Choose a model that is stored in bfloat16.")
    return output
