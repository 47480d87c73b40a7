"""Noticing, while calibrating in float32, that a model would overflow when served in float16."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import nn

from quantship.checkpoint.conventions import leaf

SAFE_PEAK = torch.finfo(torch.float16).max / 2  # real traffic goes beyond any calibration set


@contextmanager
def watching_peak(block: nn.Module, dtype: torch.dtype) -> Iterator[Callable[[], float]]:
    """Gives a function for the largest value so far, the products within attention included."""
    peaks: dict[str, torch.Tensor] = {}

    def note(
        name: str, module: nn.Module, inputs: tuple[torch.Tensor, ...], output: object
    ) -> None:
        for role, values in (("input", inputs[0]), ("output", output)):
            if isinstance(values, torch.Tensor):
                largest, key = torch.stack(torch.aminmax(values)).abs().max(), f"{name} {role}"
                peaks[key] = torch.maximum(largest, peaks.get(key, largest))

    def peak() -> float:
        found = {name: value.item() for name, value in peaks.items()}
        queries, keys = (
            next((found[key] for name in names if (key := f"{name} output") in found), 0.0)
            for names in (("q_norm", "q_proj", "qkv_proj"), ("k_norm", "k_proj", "qkv_proj"))
        )
        return max([queries * keys, *found.values()])

    with ExitStack() as stack:
        for path, module in block.named_modules() if dtype == torch.float16 else ():
            if not path or leaf(path).endswith(("_proj", "_norm", "experts")):
                stack.enter_context(module.register_forward_hook(partial(note, leaf(path))))
        yield peak
