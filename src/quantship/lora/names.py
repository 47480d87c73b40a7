"""From the name that a module had during training to its place in the base's files.

Wrappers come and go between libraries and releases, as in `model.language_model.layers` for
`model.layers`, and layers get fused or split. Nothing here is guessed from sizes.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from quantship.checkpoint.conventions import leaf, plain_name, text_config
from quantship.checkpoint.description import ModelInfo

_QKV = ("q_proj", "k_proj", "v_proj")
FUSED = {"qkv_proj": _QKV, "W_pack": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}

Rows = tuple[int, int]


@dataclass(frozen=True)
class Landing:
    tensor: str
    source_rows: tuple[int, int, int] | None = None
    target_rows: Rows | None = None


class Names:
    def __init__(self, model: ModelInfo) -> None:
        self.model = model
        self._by_plain: dict[str, list[str]] = defaultdict(list)
        for name in model.tensors:
            self._by_plain[plain_name(name)].append(name)

    def find(self, name: str) -> str | None:
        """None unless exactly one tensor can be meant."""
        if name in self.model.tensors:
            return name
        candidates = self._by_plain.get(plain_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def land(self, module: str) -> list[Landing]:
        """Where a linear's outputs are: in one tensor, in part of a fused one, or in several."""
        if found := self.find(f"{module}.weight"):
            return [Landing(found)]
        parent, name = module.removesuffix(leaf(module)), leaf(module)
        for fused, members in FUSED.items():
            if name in members and (found := self.find(f"{parent}{fused}.weight")):
                spans = self._spans(members, self.model.tensors[found].shape[0])
                return [Landing(found, target_rows=spans[members.index(name)])] if spans else []
        parts = [self.find(f"{parent}{member}.weight") for member in FUSED.get(name, ())]
        rows = {part: self.model.tensors[part].shape[0] for part in parts if part}
        if len(rows) < len(parts):
            return []
        bounds = [0, *itertools.accumulate(rows.values())]
        pieces = zip(rows, bounds, bounds[1:], strict=False)
        return [
            Landing(part, source_rows=(start, stop, bounds[-1])) for part, start, stop in pieces
        ]

    def _spans(self, members: tuple[str, ...], rows: int) -> list[Rows]:
        shares = [1, 1]
        if members == _QKV:
            config = text_config(self.model.config)
            heads = config.get("num_attention_heads") or 0
            shares = [heads, *[config.get("num_key_value_heads") or heads] * 2]
        if not all(shares) or rows % sum(shares):
            return []
        unit = rows // sum(shares)
        return [(unit * sum(shares[:i]), unit * sum(shares[: i + 1])) for i in range(len(shares))]
