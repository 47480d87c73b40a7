"""A transformers model whose weights are loaded one block at a time.

The model is built without weights. Its own forward pass runs with every block stubbed, which shows
the arguments that it really passes to each. The real blocks are then replayed with those, so
masks, rotary tables and scaling are always transformers' own.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from quantship.checkpoint.families import family_of
from quantship.checkpoint.reader import DenseModel
from quantship.errors import refusal
from quantship.progress import Progress, tracked
from quantship.streaming.batches import Batch
from quantship.streaming.workspace import Kept, Workspace
from quantship.text import listed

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
        self._skeleton = _build_skeleton(weights.info.config, workspace.device)
        self._skeleton_blocks = list(self._skeleton.get_submodule(self.family.blocks).children())
        self._tied = bool(self._skeleton.config.tie_word_embeddings)
        self._check_tensors()

    @property
    def depth(self) -> int:
        return len(self._skeleton_blocks)

    def block(self, index: int) -> nn.Module:
        """A loaded block, in float32, which the caller owns."""
        config = self._skeleton.config
        block = copy.deepcopy(self._skeleton_blocks[index], {id(config): config})
        self._fill(block, f"{self.family.blocks}.{index}")
        return block

    def embed(self, batches: Sequence[Batch]) -> tuple[list[Kept], list[list[BlockCall]]]:
        """The first block's input for each batch, and each block's call for each batch."""
        hidden: list[Kept] = []
        calls: list[list[BlockCall]] = [[] for _ in range(self.depth)]

        def record(index: int, states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            if index == 0:
                hidden.append(self.workspace.keep(states))
            calls[index].append(BlockCall(args, kwargs))
            return states

        family = self.family
        with (
            self._loaded(
                {family.embedding: family.embedding, family.final_norm: family.final_norm}
            ),
            self._blocks_stubbed(record),
        ):
            for batch in batches:
                self._skeleton.base_model(batch.ids.to(self.workspace.device), use_cache=False)
        return hidden, calls

    def run_blocks(self, batches: Sequence[Batch], activity: str, progress: Progress) -> list[Kept]:
        """The last block's output for each batch."""
        hidden, calls = self.embed(batches)
        for index in tracked(range(self.depth), activity, progress):
            block = self.block(index)
            for number, call in enumerate(calls[index]):
                hidden[number] = self.workspace.keep(call(block, hidden[number]()))
        return hidden

    @contextmanager
    def head(self) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """Gives a function from the last block's output for some tokens to log-probabilities."""

        def log_probabilities(states: torch.Tensor) -> torch.Tensor:
            with self._blocks_stubbed(lambda *_, **__: states[None]):
                logits = self._skeleton(inputs_embeds=states[None], use_cache=False).logits
            return cast(torch.Tensor, logits[0].log_softmax(-1))

        family = self.family
        table = family.embedding if self._tied else family.head  # as vLLM reads a tied model
        with self._loaded({family.head: table, family.final_norm: family.final_norm}):
            yield log_probabilities

    @property
    def tokens_per_chunk(self) -> int:
        """How many tokens to give the head at once, so that their logits stay small."""
        return max(1, LOGITS_PER_CHUNK // int(self.weights.info.config["vocab_size"]))

    @contextmanager
    def _blocks_stubbed(self, forward: Callable[..., torch.Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for index, block in enumerate(self._skeleton_blocks):
                stack.enter_context(stubbed(block, partial(forward, index)))
            yield

    @contextmanager
    def _loaded(self, sources: Mapping[str, str]) -> Iterator[None]:
        modules = {path: self._skeleton.get_submodule(path) for path in sources}
        empty = {path: module.state_dict() for path, module in modules.items()}
        try:
            for path, module in modules.items():
                self._fill(module, sources[path])
            yield
        finally:
            for path, module in modules.items():
                module.load_state_dict(empty[path], assign=True)

    def _fill(self, module: nn.Module, prefix: str) -> None:
        device = self.workspace.device
        state = {
            n: self.weights.load(f"{prefix}.{n}").to(device).float() for n in module.state_dict()
        }
        module.load_state_dict(state, assign=True)

    def _check_tensors(self) -> None:
        """Names and shapes must agree both ways, or part of the model would go unused or unset."""
        wanted = {name: tuple(t.shape) for name, t in self._skeleton.state_dict().items()}
        stored = {name: t.shape for name, t in self.weights.info.tensors.items()}
        if self._tied:
            for shapes in (wanted, stored):
                shapes.pop(f"{self.family.head}.weight", None)
        wrong = [
            f"{name} is {stored.get(name, 'missing')}, not {wanted.get(name, 'absent')}"
            for name in sorted(wanted.keys() | stored.keys())
            if wanted.get(name) != stored.get(name) and "rotary_emb" not in name
        ]
        if wrong:
            cause = f"the tensors do not fit the config: {listed(wrong, most=3)}"
            remedy = "Use the config.json that was saved with the weights."
            raise refusal(cause, self.weights.info.label, remedy)


class _Skeleton(nn.Module):
    """For the type checker: what we use of transformers' model classes."""

    config: Any
    base_model: nn.Module


def _build_skeleton(settings: Mapping[str, Any], device: torch.device) -> _Skeleton:
    """Parameters stay on the meta device. Buffers, such as rotary frequencies, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    config = AutoConfig.for_model(**copy.deepcopy(dict(settings)))
    # Fused attention leaves Gemma 2's soft cap out.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else "sdpa"
    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation=attention
        )
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return cast(_Skeleton, model.eval())
