"""Putting a checkpoint's weights into a skeleton, and taking them out again."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from quantship.checkpoint.reader import DenseModel
from quantship.model.hardware import OnHost
from quantship.model.skeleton import Skeleton, within
from quantship.model.sources import find_sources, stacks_in_memory
from quantship.model.stacks import member_weights, unstacked_weights
from quantship.model.structure import Structure
from quantship.model.workspace import Workspace

Weights = dict[str, torch.Tensor]  # by path


class Loader:
    """Makes a skeleton's parameters from stored tensors. Paths here start at the whole model.

    With `unbiased`, float32 weights are rounded at random. Rounding to nearest would erase a
    fine-tune whose update is smaller than the spacing of 16-bit numbers.
    """

    def __init__(
        self,
        skeleton: Skeleton,
        weights: DenseModel,
        structure: Structure,
        workspace: Workspace,
        unbiased: bool,
    ) -> None:
        self._skeleton, self._workspace, self._unbiased = skeleton, workspace, unbiased
        self._sources = find_sources(skeleton, weights.info)
        self._weights = unstacked_weights(weights, self._sources.mixtures.values())
        self._empty: Weights = skeleton.state_dict()
        holder = structure.blocks[0].path.rpartition(".")[0]
        self.outer = [path for path in self._empty if not within(path, holder)]
        self.present: set[str] = set()
        for path in self.outer:
            # NaN stands in, and not the meta device: models ask a parameter which device to use.
            if (empty := self._empty[path]).is_floating_point():
                nan = torch.full((), torch.nan, dtype=empty.dtype, device=workspace.device)
                self._empty[path] = nan.expand(empty.shape)
                assign(skeleton, path, self._empty[path])

    def read(self, paths: Iterable[str]) -> dict[str, OnHost]:
        """Parameters in their stored types, ready to upload. Any thread may call this."""
        stage, staged = self._workspace.hardware.stage, {}
        converted: Weights = {}
        for path in paths:
            if not (source := self._sources.parameters.get(path)):
                staged[path] = OnHost(self._read_stack(path))
                continue
            if not source.converter:
                converted = {path: self._weights.load(*source.stored)}
            elif path not in converted:
                converted = source.convert(self._weights.load, self._skeleton)
            staged[path] = OnHost(stage([converted[path].flatten()]).view(self._empty[path].shape))
        return staged

    def upload(self, staged: dict[str, OnHost]) -> Weights:
        return {path: self._workspace.hardware.upload(staged.pop(path)) for path in list(staged)}

    def cast(self, path: str, weight: torch.Tensor) -> torch.Tensor:
        """A weight in the type that it runs in. A few, such as a router's bias, stay wide."""
        if not weight.is_floating_point():
            return weight
        wide = self._skeleton._keep_in_fp32_modules_strict or ()
        dtype = torch.float32 if any(re.search(p, path) for p in wide) else self._empty[path].dtype
        return round_at_random(weight, dtype) if self._unbiased else weight.to(dtype)

    def stored_name(self, path: str) -> str | None:
        """The tensor that a parameter is a plain copy of, if it is one and is tied to no other."""
        source, tied = self._sources.parameters.get(path), self._sources.tied
        is_plain = source and not source.converter and path not in (*tied, *tied.values())
        return source.stored[0] if source and is_plain else None

    def converted(self, path: str, changed: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """A parameter as transformers would make it, if some stored tensors were `changed`."""

        def load(name: str) -> torch.Tensor:
            tensor = changed[name] if name in changed else self._weights.load(name)
            return tensor.to(self._workspace.device, self._empty[path].dtype)

        source = self._sources.parameters[path]
        if not source.converter:
            return load(*source.stored)
        return source.convert(load, self._skeleton)[path]

    def load(self, paths: Iterable[str]) -> None:
        for path in [path for path in paths if path not in self.present]:
            assign(self._skeleton, path, self.cast(path, self.upload(self.read([path]))[path]))
            self.present.add(path)

    @contextmanager
    def loaded(self, paths: Iterable[str]) -> Iterator[None]:
        absent = [path for path in paths if path not in self.present]
        try:
            self.load(absent)
            yield
        finally:
            for path in absent:
                assign(self._skeleton, path, self._empty[path])
            self.present.difference_update(absent)

    def _read_stack(self, path: str) -> torch.Tensor:
        """Experts' weights, each with its outputs first in memory, however the module sees them."""
        owner, _, name = path.rpartition(".")
        mixture = self._sources.mixtures[owner]
        stack = stacks_in_memory(self._skeleton.get_submodule(owner), mixture)[name]
        joined = self._workspace.hardware.stage(member_weights(self._weights, mixture, stack))
        whole = torch.unflatten(joined, 0, (mixture.count, -1))
        return whole.mT if stack.transposed else whole


def assign(root: nn.Module, path: str, tensor: torch.Tensor) -> None:
    """Put a tensor in the place of a parameter or a buffer."""
    owner, _, name = path.rpartition(".")
    module = root.get_submodule(owner)
    if name in module._parameters:
        module._parameters[name] = nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[name] = tensor


def round_at_random(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to one of the two neighbours in `dtype`, so that the mean is the weight itself."""
    nearest = weight.to(dtype)
    if weight.itemsize <= dtype.itemsize:
        return nearest
    generator = torch.Generator(weight.device).manual_seed(0)
    spacing = torch.exp2(torch.frexp(weight).exponent - 1.0).mul_(torch.finfo(dtype).eps)
    noise = torch.empty_like(weight).uniform_(-0.5, 0.5, generator=generator)
    return noise.mul_(spacing).add_(weight).to(dtype).where(nearest != weight, nearest)
