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
from quantship.model.batches import Batch, TokenRow, make_batches
from quantship.model.families import family_of, widest_activation
from quantship.model.hardware import OnHost
from quantship.model.skeleton import Skeleton, build_skeleton, find_sources
from quantship.model.workspace import Activation, Workspace
from quantship.progress import Progress, tracked

State = dict[str, torch.Tensor]

CPU_LOGITS_PER_CHUNK = 1 << 24
BYTES_PER_LOGIT = 32  # three models' float32 log-probabilities, and what comparing them takes
BYTES_PER_FEATURE = 24  # of a token's widest activation, while two streams pass through a block


@dataclass(frozen=True)
class BlockCall:
    """What a block is called with, besides the hidden states."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __call__(self, block: nn.Module, hidden: torch.Tensor) -> torch.Tensor:
        return cast(torch.Tensor, block(hidden, *self.args, **self.kwargs))


@contextmanager
def stubbed(module: nn.Module, forward: Callable[..., object]) -> Iterator[None]:
    """Replace a module's forward pass for a while."""
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


class StreamedModel:
    """A model that runs in `dtype` on the workspace's device.

    With `unbiased`, float32 weights are rounded to `dtype` at random. Rounding to nearest would
    erase a fine-tune whose update is smaller than the spacing of 16-bit numbers.
    """

    def __init__(
        self,
        weights: DenseModel,
        workspace: Workspace,
        dtype: torch.dtype = torch.float32,
        unbiased: bool = False,
    ) -> None:
        self.weights, self.workspace, self.dtype = weights, workspace, dtype
        self.family = family_of(weights.info)
        self._unbiased = unbiased
        self._skeleton = build_skeleton(weights.info, self.family, workspace.device, dtype)
        self._sources = find_sources(self._skeleton, weights.info, self.family)
        self._paths = {module: path for path, module in self._skeleton.named_modules()}
        decoder = next(
            m for m in self._paths if hasattr(m, "embed_tokens") and hasattr(m, "layers")
        )
        self._embedding, self._norm = decoder.embed_tokens, decoder.norm
        self._blocks: list[nn.Module] = list(decoder.layers)
        parts = self._skeleton.base_model.named_children()
        self._towers = [module for name, module in parts if name in self.family.towers]
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[dict[str, OnHost]]] = {}

    @property
    def depth(self) -> int:
        return len(self._blocks)

    def batches(self, rows: Sequence[TokenRow]) -> list[Batch]:
        """The rows in batches as large as the device has room for."""
        size = BYTES_PER_FEATURE * widest_activation(self.weights.info, self.family)
        return make_batches(rows, self.workspace.device, self.workspace.batch_tokens(size))

    def block_weights(self, index: int) -> State:
        """A block's weights on the device, in their own types. The next block is read meanwhile."""
        ahead = self._ahead.pop(index, None)
        staged = ahead.result() if ahead else self._read(self._blocks[index])
        if index + 1 < self.depth:
            self._ahead = {index + 1: self._reader.submit(self._read, self._blocks[index + 1])}
        return self._upload(staged)

    def block(self, index: int, weights: State | None = None) -> nn.Module:
        """A block that is ready to run. It shares those `weights` that are already in `dtype`."""
        block = copy.deepcopy(self._blocks[index])
        self._fill(block, weights or self.block_weights(index))
        return block

    def embed(self, batches: Sequence[Batch]) -> tuple[list[Activation], list[list[BlockCall]]]:
        """The first block's input for each batch, and each block's call for each batch."""
        hidden: list[Activation] = []
        calls: list[list[BlockCall]] = [[] for _ in range(self.depth)]

        def record(index: int, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if index == 0:
                hidden.append(self.workspace.store(states))
            calls[index].append(BlockCall(args, kwargs))
            return states

        body, towers = self._skeleton.base_model, self._towers
        seeing = any(batch.rows[0].image_inputs for batch in batches)
        with (
            self._loaded([self._embedding, self._norm, *(towers if seeing else ())]),
            self._blocks_stubbed(record),
        ):
            for batch in batches:
                inputs = batch.inputs(self.dtype)
                if towers and not seeing:  # it might move ids to its unloaded tower's device
                    inputs = {"inputs_embeds": self._embedding(batch.ids)}
                self.forget_positions()
                body(**inputs, use_cache=False)
        return hidden, calls

    def run_blocks(
        self, batches: Sequence[Batch], activity: str, progress: Progress
    ) -> list[Activation]:
        """The last block's output for each batch."""
        hidden, calls = self.embed(batches)
        for index in tracked(range(self.depth), activity, progress):
            block = self.block(index)
            for number, call in enumerate(calls[index]):
                hidden[number] = self.workspace.store(call(block, hidden[number]()))
            del block
        return hidden

    @contextmanager
    def head(self) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """Gives a function from the last block's output for some tokens to log-probabilities."""

        def log_probabilities(states: torch.Tensor) -> torch.Tensor:
            self.forget_positions()
            with self._blocks_stubbed(lambda *_, **__: states[None]):
                logits = self._skeleton(inputs_embeds=states[None], use_cache=False).logits
            return cast(torch.Tensor, logits[0].log_softmax(-1, dtype=torch.float32))

        with self._loaded([self._skeleton.get_output_embeddings(), self._norm]):
            yield log_probabilities

    @contextmanager
    def whole(self) -> Iterator[tuple[Skeleton, Sequence[nn.Module]]]:
        """Gives transformers' model with all of its weights on the device, and its blocks."""
        head = self._skeleton.get_output_embeddings()
        with self._loaded([self._embedding, *self._blocks, self._norm, head, *self._towers]):
            yield self._skeleton, self._blocks

    @property
    def tokens_per_chunk(self) -> int:
        """How many tokens to give the head at once, so that their logits fit."""
        vocabulary = int(text_config(self.weights.info.config)["vocab_size"])
        if self.workspace.device.type == "cpu":
            return max(1, CPU_LOGITS_PER_CHUNK // vocabulary)
        return self.workspace.batch_tokens(BYTES_PER_LOGIT * vocabulary)

    def forget_positions(self) -> None:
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
                self._fill(module, self._upload(self._read(module)))
            yield
        finally:
            for module, state in empty.items():
                module.load_state_dict(state, assign=True)

    def _read(self, module: nn.Module) -> dict[str, OnHost]:
        stage, prefix = self.workspace.hardware.stage, self._paths[module]
        staged = {}
        for name, empty in module.state_dict().items():
            sources = self._sources[f"{prefix}.{name}"]
            staged[name] = OnHost(stage([*map(self.weights.load, sources)]).view(empty.shape))
        return staged

    def _upload(self, staged: dict[str, OnHost]) -> State:
        return {name: self.workspace.hardware.upload(staged.pop(name)) for name in list(staged)}

    def _fill(self, module: nn.Module, weights: State) -> None:
        convert = round_at_random if self._unbiased else torch.Tensor.to
        module.load_state_dict({n: convert(w, self.dtype) for n, w in weights.items()}, assign=True)


def round_at_random(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to one of the two neighbours in `dtype`, so that the mean is the weight itself."""
    nearest = weight.to(dtype)
    if weight.itemsize <= dtype.itemsize:
        return nearest
    generator = torch.Generator(weight.device).manual_seed(0)
    spacing = torch.exp2(torch.frexp(weight).exponent - 1.0).mul_(torch.finfo(dtype).eps)
    noise = torch.empty_like(weight).uniform_(-0.5, 0.5, generator=generator)
    return noise.mul_(spacing).add_(weight).to(dtype).where(nearest != weight, nearest)
