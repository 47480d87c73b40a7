"""A transformers model whose weights are loaded one block at a time.

The model is built without weights. Its own forward pass runs with every block stubbed, which shows
the arguments that it really passes to each. The real blocks are then replayed with those, so
masks, rotary tables, scaling and image features are always transformers' own.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.reader import DenseModel
from quantship.model.batches import Batch
from quantship.model.families import family_of
from quantship.model.skeleton import build_skeleton, find_sources
from quantship.model.workspace import Activation, OnHost, Workspace
from quantship.progress import Progress, tracked

LOGITS_PER_CHUNK = 1 << 24


@dataclass(frozen=True)
class BlockCall:
    """What a block is called with, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, block: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, block(hidden, *self.args, **self.kwargs))


@contextmanager
def stubbed(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class StreamedModel:
    def __init__(self, weights: DenseModel, workspace: Workspace) -> None:
        self.weights, self.workspace = weights, workspace
        self.family = family_of(weights.info)
        self._skeleton = build_skeleton(weights.info, self.family, workspace.device)
        self._sources = find_sources(self._skeleton, weights.info, self.family)
        self._paths = {module: path for path, module in self._skeleton.named_modules()}
        decoder = next(
            m for m in self._paths if hasattr(m, "embed_tokens") and hasattr(m, "layers")
        )
        self._embedding, self._norm = decoder.embed_tokens, decoder.norm
        self._blocks: list[nn.Module] = list(decoder.layers)
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[dict[str, OnHost]]] = {}

    @property
    def depth(self) -> int:
        return len(self._blocks)

    def block(self, index: int) -> nn.Module:
        """A loaded block, in float32, which the caller owns. The next one is read meanwhile."""
        ahead = self._ahead.pop(index, None)
        state = ahead.result() if ahead else self._read(self._blocks[index])
        if index + 1 < self.depth:
            self._ahead = {index + 1: self._reader.submit(self._read, self._blocks[index + 1])}
        block = copy.deepcopy(self._blocks[index])
        self._fill(block, state)
        return block

    def embed(self, batches: Sequence[Batch]) -> tuple[list[Activation], list[list[BlockCall]]]:
        """The first block's input for each batch, and each block's call for each batch."""
        hidden: list[Activation] = []
        calls: list[list[BlockCall]] = [[] for _ in range(self.depth)]

        def record(index: int, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if index == 0:
                hidden.append(self.workspace.keep(states))
            calls[index].append(BlockCall(args, kwargs))
            return states

        body, device = self._skeleton.base_model, self.workspace.device
        towers = [module for name, module in body.named_children() if name in self.family.towers]
        seeing = any(batch.rows[0].image_inputs for batch in batches)
        with (
            self._loaded([self._embedding, self._norm, *(towers if seeing else ())]),
            self._blocks_stubbed(record),
        ):
            for batch in batches:
                image_inputs = batch.rows[0].image_inputs
                inputs = image_inputs(batch.ids) if image_inputs else {"input_ids": batch.ids}
                if (
                    towers and not seeing
                ):  # else it may move the text to its unloaded tower's device
                    inputs = {"inputs_embeds": self._embedding(batch.ids.to(device))}
                self._forget_positions()
                body(**{name: value.to(device) for name, value in inputs.items()}, use_cache=False)
        return hidden, calls

    def run_blocks(
        self, batches: Sequence[Batch], activity: str, progress: Progress
    ) -> list[Activation]:
        """The last block's output for each batch."""
        hidden, calls = self.embed(batches)
        for index in tracked(range(self.depth), activity, progress):
            block = self.block(index)
            for number, call in enumerate(calls[index]):
                hidden[number] = self.workspace.keep(call(block, hidden[number]()))
            del block
        return hidden

    @contextmanager
    def head(self) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """Gives a function from the last block's output for some tokens to log-probabilities."""

        def log_probabilities(states: torch.Tensor) -> torch.Tensor:
            self._forget_positions()
            with self._blocks_stubbed(lambda *_, **__: states[None]):
                logits = self._skeleton(inputs_embeds=states[None], use_cache=False).logits
            return cast(torch.Tensor, logits[0].log_softmax(-1))

        with self._loaded([self._skeleton.get_output_embeddings(), self._norm]):
            yield log_probabilities

    @property
    def tokens_per_chunk(self) -> int:
        """How many tokens to give the head at once, so that their logits stay small."""
        return max(1, LOGITS_PER_CHUNK // int(text_config(self.weights.info.config)["vocab_size"]))

    def _forget_positions(self) -> None:
        """Qwen-VL keeps an offset from the last input that had images, as if it were generating."""
        if hasattr(self._skeleton.base_model, "rope_deltas"):
            self._skeleton.base_model.rope_deltas = None

    @contextmanager
    def _blocks_stubbed(self, forward: Callable[..., torch.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for index, block in enumerate(self._blocks):
                stack.enter_context(stubbed(block, partial(forward, index)))
            yield

    @contextmanager
    def _loaded(self, modules: Iterable[Any]) -> Iterator[None]:
        empty = {module: module.state_dict() for module in modules}
        try:
            for module in empty:
                self._fill(module, self._read(module))
            yield
        finally:
            for module, state in empty.items():
                module.load_state_dict(state, assign=True)

    def _read(self, module: nn.Module) -> dict[str, OnHost]:
        state = {}
        for name, empty in module.state_dict().items():
            parts = [
                self.weights.load(part) for part in self._sources[f"{self._paths[module]}.{name}"]
            ]
            whole = torch.cat(parts) if parts[1:] else parts[0]
            state[name] = self.workspace.transfers.staged(whole.view(empty.shape))
        return state

    def _fill(self, module: nn.Module, state: dict[str, OnHost]) -> None:
        upload = self.workspace.transfers.upload
        module.load_state_dict({n: upload(state.pop(n)).float() for n in list(state)}, assign=True)
