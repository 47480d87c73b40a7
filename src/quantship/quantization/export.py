"""Solved blocks, and their way into a packed checkpoint on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from queue import Full, Queue
from typing import Any

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PackedWeight
from quantship.checkpoint.reader import DenseModel
from quantship.checkpoint.writer import is_finite, write_checkpoint
from quantship.errors import refusal
from quantship.model.catalog import structure_of
from quantship.model.hardware import Cpu
from quantship.model.stacks import unstacked_weights
from quantship.progress import Progress
from quantship.quantization.hessian import ATTEMPTS

Modules = tuple[str, ...]  # the names of a stack's members


@dataclass(frozen=True)
class PackedBlock:
    """A block's tensors as they will be stored, and what there is to say of them, by module."""

    tensors: Mapping[str, torch.Tensor]
    errors: Mapping[str, float]
    recoveries: Mapping[str, str]


@dataclass(frozen=True)
class SolvedBlock:
    """A block's results as they gather on the device, where no one has had to wait for them."""

    packed: dict[Modules, PackedWeight] = field(default_factory=dict)
    rescaled: dict[str, torch.Tensor] = field(default_factory=dict)  # norms and biases, by AWQ
    errors: dict[Modules, torch.Tensor] = field(default_factory=dict)
    attempts: dict[Modules, torch.Tensor] = field(default_factory=dict)  # at factoring
    routed: dict[Modules, torch.Tensor] = field(default_factory=dict)  # tokens, for each expert

    def pack(self, planned: ModelInfo, hardware: Cpu) -> PackedBlock:
        """Pack each stack on the device, bring everything to the host, and part it there."""
        stacks = {
            (modules, part): hardware.download(tensor)
            for modules, weight in self.packed.items()
            for part, tensor in WRITABLE[planned.packed[modules[0]].format].pack(weight).items()
        }
        tensors = {name: hardware.download(t).read() for name, t in self.rescaled.items()}
        for (modules, part), stack in stacks.items():
            shape = (len(modules), *planned.tensors[f"{modules[0]}.{part}"].shape)
            names = (f"{module}.{part}" for module in modules)
            tensors.update(zip(names, stack.read().expand(shape), strict=True))
        recoveries = {
            module: "damping raised to {} in {}".format(*ATTEMPTS[int(attempt)])
            for module, attempt in _by_module(self.attempts).items()
            if attempt
        }
        unpicked = (expert for expert, count in _by_module(self.routed).items() if not count)
        recovery = "the router never picked it, so it was calibrated on others' tokens"
        recoveries |= dict.fromkeys(unpicked, recovery)
        return PackedBlock(tensors, _by_module(self.errors), recoveries)


def _by_module(figures: Mapping[Modules, torch.Tensor]) -> dict[str, float]:
    values = torch.cat(list(figures.values())).cpu().tolist() if figures else []
    return dict(zip((module for modules in figures for module in modules), values, strict=True))


def require_finite(weight: torch.Tensor, module: str) -> None:
    if not is_finite(weight):
        remedy = "The model is damaged, or its training diverged. Use an earlier one."
        raise refusal("its weight holds NaN or infinity", module, remedy)


def packed_by_block(source: ModelInfo, planned: ModelInfo) -> Iterator[list[str]]:
    """The names of the modules to quantize, for each block."""
    for block in structure_of(source).blocks:
        yield [module for module in block.linears if module in planned.packed]


def planned_loader(source: DenseModel, planned: ModelInfo) -> Callable[[str], torch.Tensor]:
    """Load the source's tensors by the names of its export, in which packed experts are apart."""
    structure = structure_of(source.info)

    @lru_cache(1)  # so that a stack of experts is held only while its block is under way
    def weights_of(block: int | None) -> DenseModel:
        mixtures = () if block is None else structure.blocks[block].mixtures
        return unstacked_weights(source, [m for m in mixtures if m.expert(0)[0] in planned.packed])

    return lambda name: weights_of(structure.block_of(name)).load(name)


@dataclass(frozen=True)
class Exported:
    """A written checkpoint's shard digests, its errors and recoveries by module, and the rest."""

    digests: dict[str, str] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    recoveries: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def export(
    source: DenseModel,
    blocks: Iterable[PackedBlock],
    planned: ModelInfo,
    folder: Path,
    progress: Progress,
    activity: str = "quantizing blocks",
) -> Exported:
    """Write the checkpoint in a thread, each block while the next one is being solved."""
    structure, read = structure_of(source.info), planned_loader(source, planned)
    waiting: Queue[PackedBlock | None] = Queue(1)  # None: the solver has stopped
    ready: dict[str, torch.Tensor] = {}
    taken = 0

    def produce(name: str) -> torch.Tensor:
        nonlocal taken
        while (index := structure.block_of(name)) is not None and taken <= index:
            if not (block := waiting.get()):
                raise CancelledError
            ready.update(block.tensors)
            taken += 1
        return ready.pop(name) if name in ready else read(name)

    def hand_over(block: PackedBlock | None) -> None:
        while not writing.done():
            with suppress(Full):
                waiting.put(block, timeout=0.1)
                return

    errors: dict[str, float] = {}
    recoveries: dict[str, str] = {}
    progress(activity, 0, len(structure.blocks))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write_checkpoint, folder, planned, produce)
        try:
            for done, block in enumerate(blocks, 1):
                hand_over(block)
                if writing.done():
                    writing.result()  # the writer's failure, before more time is spent
                errors.update(block.errors)
                recoveries.update(block.recoveries)
                progress(activity, done, len(structure.blocks))
        finally:
            hand_over(None)
        return Exported(writing.result(), errors, recoveries)
