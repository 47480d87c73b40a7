"""Look up, in the base's files, the name that a module had during training."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from quantship.checkpoint.conventions import canonical_name, leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.errors import RefusedError
from quantship.lora.conversions import Piece
from quantship.model.catalog import structure_of
from quantship.model.structure import Stack

_QKV = ("q_proj", "k_proj", "v_proj")
_FUSED = {"qkv_proj": _QKV, "W_pack": _QKV, "gate_up_proj": ("gate_proj", "up_proj")}
_KEYS = ("linear_num_key_heads", "linear_key_head_dim")
_VALUES = ("linear_num_value_heads", "linear_value_head_dim")
_MAMBA = ("mamba_num_heads", "mamba_head_dim")
# The first rows of a projection, in parts. Each is as long as the product of these settings.
_SPLIT = {
    "in_proj_qkv": {"in_proj_q": _KEYS, "in_proj_k": _KEYS, "in_proj_v": _VALUES},
    "in_proj": {"gate_proj": _MAMBA, "x_proj": _MAMBA},
}


class _Names:
    """Names, found with or without wrappers, as in `model.language_model.layers` for `layers`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        # Experts are indexed apart, and only if asked for: there may be tens of thousands.
        self._indexes: dict[bool, dict[str, list[str]]] = {}

    def find(self, name: str) -> str | None:
        """Return None unless exactly one can be meant."""
        if name in self._names:
            return name
        candidates = self._index(".experts." in name).get(canonical_name(name), [])
        return candidates[0] if len(candidates) == 1 else None

    def _index(self, of_experts: bool) -> dict[str, list[str]]:
        if of_experts not in self._indexes:
            index = self._indexes[of_experts] = defaultdict(list)
            for name in self._names:
                if (".experts." in name) == of_experts:
                    index[canonical_name(name)].append(name)
        return self._indexes[of_experts]


class BaseTensors:
    """The base's tensors, under the names that training may have known them by.

    Wrappers come and go between libraries and releases, and layers get fused or split. `converted`
    is transformers' own account of that, and comes first. Nothing here is guessed from sizes.
    """

    def __init__(
        self, model: ModelInfo, converted: Mapping[str, Sequence[Piece]] | None = None
    ) -> None:
        self.model, self._converted = model, converted or {}
        self._stored, self._in_memory = _Names(model.tensors), _Names(self._converted)

    def find(self, name: str) -> str | None:
        """Return the base's name for a tensor that it stores whole."""
        match self._pieces(name):
            case [Piece(tensor, None, None, None)]:
                return tensor
        return self._stored.find(name)

    def linear(self, module: str) -> Sequence[Piece]:
        """Locate a linear's outputs: in one tensor, in part of a fused one, or in several."""
        if pieces := self._pieces(f"{module}.weight"):
            return pieces
        if found := self.find(f"{module}.weight"):
            return [Piece(found)]
        if pieces := self._leading_part(module):
            return pieces
        parent, name = module.removesuffix(leaf(module)), leaf(module)
        for fused, members in _FUSED.items():
            if name in members and (found := self.find(f"{parent}{fused}.weight")):
                spans = self._spans(members, self.model.tensors[found].shape[0])
                return [Piece(found, target_rows=spans[members.index(name)])] if spans else []
        parts = [self.find(f"{parent}{member}.weight") for member in _FUSED.get(name, ())]
        rows = {part: self.model.tensors[part].shape[0] for part in parts if part}
        if len(rows) < len(parts):
            return []
        bounds = [0, *itertools.accumulate(rows.values())]
        spread = zip(rows, bounds, bounds[1:], strict=False)
        return [Piece(part, (start, stop, bounds[-1])) for part, start, stop in spread]

    def stack(self, parameter: str) -> Sequence[Piece]:
        """Locate a stack of experts, which the files may hold as one linear each."""
        if pieces := self._pieces(parameter):
            return pieces
        if found := self.find(parameter):
            return [Piece(found)]
        module, _, name = parameter.rpartition(".")
        each = (self.linear(f"{module}.{expert}.{name}") for expert in itertools.count())
        return [
            replace(piece, expert=expert)
            for expert, pieces in enumerate(itertools.takewhile(bool, each))
            for piece in pieces
        ]

    def stacks_of(self, mixture: str) -> Sequence[Stack]:
        """The stacks in which the files hold a mixture's weights, if they do."""
        return self._stacks.get(canonical_name(mixture), ())

    @cached_property
    def _stacks(self) -> Mapping[str, Sequence[Stack]]:
        try:
            mixtures = structure_of(self.model).mixtures
        except RefusedError:  # of a model that transformers lacks, nothing is known
            return {}
        return {
            canonical_name(m.name): [stack for stack in m.stacks if stack.part == "weight"]
            for m in mixtures
        }

    def _leading_part(self, module: str) -> Sequence[Piece]:
        """Locate a linear that Tinker splits from a recurrent layer's input projection."""
        parent, name = module.removesuffix(leaf(module)), leaf(module)
        config = text_config(self.model.config)
        for fused, members in _SPLIT.items():
            if name in members and (found := self.find(f"{parent}{fused}.weight")):
                sizes = [math.prod(config.get(k) or 0 for k in keys) for keys in members.values()]
                start = sum(sizes[: (at := list(members).index(name))])
                rows = range(start, start + sizes[at])
                fits = all(sizes) and rows.stop <= self.model.tensors[found].shape[0]
                return [Piece(found, target_rows=rows)] if fits else []
        return []

    def _pieces(self, parameter: str) -> Sequence[Piece]:
        if not self._converted:
            return ()
        return self._converted.get(self._in_memory.find(parameter) or "", ())

    def _spans(self, members: tuple[str, ...], rows: int) -> list[range]:
        shares = [1, 1]
        if members == _QKV:
            config = text_config(self.model.config)
            heads = config.get("num_attention_heads") or 0
            shares = [heads, *[config.get("num_key_value_heads") or heads] * 2]
        if not all(shares) or rows % sum(shares):
            return []
        bounds = [rows // sum(shares) * n for n in itertools.accumulate(shares, initial=0)]
        return list(itertools.starmap(range, itertools.pairwise(bounds)))
