"""Noticing, while calibrating, that a model would overflow when served in float16."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from quantship.checkpoint.conventions import leaf

SAFE_PEAK = torch.finfo(torch.float16).max / 2  # real traffic goes beyond any calibration set


class Float16OverflowError(Exception):
    """The model needs bfloat16. The argument, if any, is the activation that showed it."""


@contextmanager
def watching_peak(block: nn.Module, dtype: torch.dtype) -> Iterator[Callable[[], float]]:
    """Gives a function for the largest activation so far, the products within attention included.

    Only a model that is to be served in float16 is watched. NaN counts as infinity.
    """
    peaks: dict[str, torch.Tensor] = {}

    def note(
        name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...], output: object
    ) -> None:
        for role, values in (("input", next(iter(inputs), None)), ("output", output)):
            if isinstance(values, torch.Tensor):
                largest, key = torch.stack(torch.aminmax(values)).abs().max(), f"{name} {role}"
                peaks[key] = torch.maximum(largest, peaks.get(key, largest))

    def peak() -> float:
        if not peaks:
            return 0.0
        values = torch.stack(list(peaks.values())).float().nan_to_num(torch.inf, torch.inf)
        found: dict[str, float] = dict(zip(peaks, values.cpu().tolist(), strict=True))
        queries, keys = (
            next((found[key] for name in names if (key := f"{name} output") in found), 0.0)
            for names in (("q_norm", "q_proj", "qkv_proj"), ("k_norm", "k_proj", "qkv_proj"))
        )
        return max([*found.values(), queries * keys])

    with ExitStack() as stack:
        for path, module in block.named_modules() if dtype == torch.float16 else ():
            is_watched = isinstance(module, nn.Linear) or path.endswith(("_norm", "mlp", "experts"))
            if not path or is_watched:
                stack.enter_context(module.register_forward_hook(partial(note, leaf(path))))
        yield peak
