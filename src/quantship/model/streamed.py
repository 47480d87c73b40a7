"""A transformers model whose weights are loaded one block at a time."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any, cast

import torch
from torch import nn

from quantship.checkpoint.reader import DenseModel
from quantship.model.batches import Batch, TokenRow, make_batches
from quantship.model.catalog import structure_of
from quantship.model.hardware import OnHost
from quantship.model.loader import Loader, Weights, assign
from quantship.model.replay import BlockCall, Replay, State, blocks_stubbed, record, stubbed
from quantship.model.rounding import round_in_block
from quantship.model.sizes import table_shape, widest_activation
from quantship.model.skeleton import Skeleton, build_skeleton, within
from quantship.model.workspace import Activation, Workspace
from quantship.progress import Progress, tracked

CPU_LOGITS_PER_CHUNK = 1 << 24
BYTES_PER_LOGIT = 32  # three models' float32 log-probabilities, and what comparing them takes
BYTES_PER_FEATURE = 24  # of a token's widest activation, while two streams pass through a block


class StreamedModel:
    """A model that runs in `dtype` on the workspace's device. For `unbiased`, see `Loader`."""

    def __init__(
        self,
        weights: DenseModel,
        workspace: Workspace,
        dtype: torch.dtype = torch.float32,
        unbiased: bool = False,
    ) -> None:
        self.weights, self.workspace, self.dtype = weights, workspace, dtype
        self.structure = structure = structure_of(weights.info)
        self._skeleton = skeleton = build_skeleton(weights.info, workspace.device, dtype)
        self.loader = loader = Loader(skeleton, weights, structure, workspace, unbiased)
        self._decoder = skeleton.get_submodule(structure.decoder)
        self._blocks = [skeleton.get_submodule(block.path) for block in structure.blocks]
        self._decoder_output: Any = None  # its class, once it has run
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[dict[str, OnHost]]] = {}

        # Towers, the head and tables of tokens are loaded when needed. The small rest stays.
        self._towers = [p for p in loader.outer if any(within(p, t) for t in structure.tower_paths)]
        self._head = self._parameters_of([skeleton.get_output_embeddings()])
        vocabulary = table_shape(weights.info, structure)[0]
        self._table_modules = [
            module
            for module in skeleton.modules()
            if isinstance(module, nn.Embedding) and 2 * len(module.weight) >= vocabulary
        ]
        tables = self._parameters_of(self._table_modules)
        self._tables = [
            path for path in tables if path in loader.outer and path not in self._towers
        ]
        loader.load(
            path for path in loader.outer if path not in {*self._towers, *self._head, *tables}
        )

    @property
    def depth(self) -> int:
        return len(self._blocks)

    def batches(self, rows: Sequence[TokenRow]) -> list[Batch]:
        """The rows in batches as large as the device has room for."""
        size = BYTES_PER_FEATURE * widest_activation(self.weights.info, self.structure)
        tokens, is_causal = self.workspace.batch_tokens(size), self.structure.task == "generate"
        return make_batches(rows, self.workspace.device, tokens, padding=is_causal)

    def block_weights(self, index: int, step: int = 1) -> Weights:
        """A block's weights on the device, in their own types. One `step` on is read meanwhile."""
        ahead = self._ahead.pop(index, None)
        staged = ahead.result() if ahead else self.loader.read(self._block_paths(index))
        if 0 <= (later := index + step) < self.depth:
            self._ahead = {later: self._reader.submit(self.loader.read, self._block_paths(later))}
        start = f"{self.structure.blocks[index].path}."
        return {path.removeprefix(start): t for path, t in self.loader.upload(staged).items()}

    def block(self, index: int, weights: Weights | None = None) -> nn.Module:
        """A block that is ready to run. It shares those `weights` that are already in `dtype`."""
        block, start = copy.deepcopy(self._blocks[index]), self.structure.blocks[index].path
        vars(block).pop("forward", None)  # the original may be stubbed just now
        for path, weight in (weights or self.block_weights(index)).items():
            assign(block, path, self.loader.cast(f"{start}.{path}", weight))
        if rounding := self.weights.rounding:
            round_in_block(block, index, self.weights.info, rounding)
        return cast(nn.Module, block)

    def embed(self, batches: Sequence[Batch]) -> tuple[list[Replay], list[State]]:
        """Each batch's replay, and its input to the first block."""
        if self.structure.stateful:  # the decoder will run again for each block
            self.loader.load(self._tables)
        parts = (self._decoder, self._blocks, self.structure, self.workspace)
        with self.loader.loaded(self._input_paths(batches)):
            pairs = [record(partial(self._forward, batch), *parts) for batch in batches]
        return [replay for replay, _ in pairs], [state for _, state in pairs]

    def calls(
        self, index: int, replays: Sequence[Replay], states: Sequence[State]
    ) -> list[BlockCall]:
        """Each batch's call of a block, from the states that the one before it left."""
        with self._tables_stubbed():
            return [
                replay.call(index, state) for replay, state in zip(replays, states, strict=True)
            ]

    def finish(self, replay: Replay, state: State) -> torch.Tensor:
        """A batch's last hidden states, from the state that the last block left."""
        with self._tables_stubbed():
            output = replay.finish(state)
        self._decoder_output = type(output)
        return cast(torch.Tensor, output[0])

    def final_states(
        self, batches: Sequence[Batch], activity: str, progress: Progress
    ) -> list[Activation]:
        """Each batch's last hidden states, after the final norm."""
        replays, states = self.embed(batches)
        for index in tracked(range(self.depth), activity, progress):
            block = self.block(index)
            for number, replay in enumerate(replays):
                states[number] = self.calls(index, [replay], [states[number]])[0](block)
            del block
        return [self.workspace.store(self.finish(replay, states.pop(0))) for replay in replays]

    @contextmanager
    def head(self) -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
        """Gives a function from some tokens' last hidden states to log-probabilities."""

        def log_probabilities(states: torch.Tensor) -> torch.Tensor:
            return self.outputs(states[None])[0].log_softmax(-1, dtype=torch.float32)

        with self.loader.loaded(self._head):
            yield log_probabilities

    def outputs(self, states: torch.Tensor) -> torch.Tensor:
        """What the model makes of last hidden states: logits, or else the states themselves."""
        ids = states.new_zeros(states.shape[:2], dtype=torch.long)
        decoded = self._decoder_output(last_hidden_state=states)
        self.forget_positions()
        with stubbed(self._decoder, lambda *_, **__: decoded), self._tables_stubbed():
            return cast(torch.Tensor, self._skeleton(input_ids=ids, use_cache=False)[0])

    def own_outputs(self, batch: Batch, run_block: Callable[..., Any], last: int) -> torch.Tensor:
        """The model's own forward pass, in which `run_block(index, ...)` stands for each block.

        It gives the logits of at least the `last` so many positions.
        """
        keeps = "logits_to_keep" in signature(self._skeleton.forward).parameters
        with ExitStack() as inputs, ExitStack() as head:

            def forward(index: int, *args: Any, **kwargs: Any) -> Any:
                inputs.close()
                result = run_block(index, *args, **kwargs)
                if index + 1 == self.depth:
                    head.enter_context(self.loader.loaded(self._head))
                return result

            inputs.enter_context(self.loader.loaded(self._input_paths([batch])))
            with blocks_stubbed(self._blocks, forward):
                said = self._forward(batch, **{"logits_to_keep": last} if keeps else {})
        return cast(torch.Tensor, said[0])

    @contextmanager
    def whole(self) -> Iterator[tuple[Skeleton, Sequence[nn.Module]]]:
        """Gives transformers' model with all of its weights on the device, and its blocks."""
        with ExitStack() as stack:
            stack.enter_context(self.loader.loaded([*self._tables, *self._head, *self._towers]))
            for index in range(self.depth):
                stack.enter_context(self.loader.loaded(self._block_paths(index)))
            yield self._skeleton, self._blocks

    @property
    def tokens_per_chunk(self) -> int:
        """How many tokens to give the head at once, so that their logits fit."""
        vocabulary = table_shape(self.weights.info, self.structure)[0]
        if self.workspace.device.type == "cpu":
            return max(1, CPU_LOGITS_PER_CHUNK // vocabulary)
        return self.workspace.batch_tokens(BYTES_PER_LOGIT * vocabulary)

    def forget_positions(self) -> None:
        """Qwen-VL keeps an offset from the last input that had images, as if it were generating."""
        for module in (self._skeleton, self._skeleton.base_model):
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None

    def _forward(self, batch: Batch, **options: Any) -> Any:
        self.forget_positions()
        return self._skeleton(**batch.inputs(self.dtype), **options, use_cache=False)

    def _parameters_of(self, modules: Iterable[nn.Module | None]) -> list[str]:
        paths = {module: path for path, module in self._skeleton.named_modules()}
        return [f"{paths[m]}.{name}" for m in modules if m is not None for name in m.state_dict()]

    def _block_paths(self, index: int) -> list[str]:
        start = self.structure.blocks[index].path
        return [f"{start}.{path}" for path in self._blocks[index].state_dict()]

    def _input_paths(self, batches: Sequence[Batch]) -> list[str]:
        seeing = any(batch.rows[0].image_inputs for batch in batches)
        return self._tables + (self._towers if seeing else [])

    @contextmanager
    def _tables_stubbed(self) -> Iterator[None]:
        """Embeddings that are not loaded give zeros, for passes that do not use what they give."""

        def zeros(width: int, ids: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            return ids.new_zeros((*ids.shape, width), dtype=self.dtype)

        with ExitStack() as stack:
            for table in (
                self._table_modules if self.loader.present.isdisjoint(self._tables) else ()
            ):
                stack.enter_context(stubbed(table, partial(zeros, table.embedding_dim)))
            yield
