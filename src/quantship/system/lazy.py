"""torch, imported on first use.

Planning must answer in a second, and importing torch takes longer than that. A module that holds
both shape arithmetic and tensor code, such as a storage format, takes its `torch` from here.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["torch"]


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)


if TYPE_CHECKING:
    import torch
else:
    torch = _LazyModule("torch")
