"""Proving, on a few tokens, that replaying a model's stages computes what the model computes.

The model's own forward pass and the replay go through the blocks side by side, so that each block
is read once. While a block is there, the folds for AWQ and smoothing are tried on it.
"""

from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from quantship.errors import FailedError, Problem
from quantship.model.batches import TokenRow
from quantship.model.experts import Experts, as_result
from quantship.model.replay import State, stubbed
from quantship.model.sizes import head_counts
from quantship.model.streamed import StreamedModel
from quantship.model.structure import Block, Mixture
from quantship.progress import Progress
from quantship.quantization.folds import Fold, exact_folds, mixture_folds
from quantship.quantization.stream import Stream

PROBE_TOKENS = 16
DATA_FREE_REMEDY = "Use `method: rtn`, with no static scales and no `kv_cache`."
TOLERANCE = 1e-4  # both sides run the same kernels on the same numbers


def prove_replay(
    model: StreamedModel,
    rows: Sequence[TokenRow],
    scaled: Collection[str],
    progress: Progress,
    smoothed: Collection[str] = (),
) -> dict[str, Fold]:
    """Stop if the replay is not the model. Give the exact folds for the `scaled` linears.

    Of experts that are `smoothed`, the inputs may be scaled too, and their router's with them.
    """
    if model.dtype == torch.float16:  # which might overflow, and loses bits of small numbers
        model = StreamedModel(model.weights, model.workspace, torch.bfloat16)
    longest = max(rows, key=lambda row: len(row.ids))
    row = next(
        (r for r in rows if r.image_inputs), replace(longest, ids=longest.ids[:PROBE_TOKENS])
    )
    (batch,), space, folds = model.batches([row]), model.workspace, {}
    replays, states = model.embed([batch])

    def run_block(index: int, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        progress("checking the model's structure", index, model.depth)
        layout, block = model.structure.blocks[index], model.block(index)

        def run() -> Any:
            return block(hidden_states.clone(), *args, **kwargs)

        def name_of(path: str) -> str | None:
            return model.loader.stored_name(f"{layout.path}.{path}")

        def all_that_it_gives() -> torch.Tensor:
            """With what it leaves for later blocks, which a fold must not change either."""
            given = [run(), *(dict(kwargs.get(name) or {}) for name in model.structure.shared)]
            tensors = (each for each in tree_leaves(given) if isinstance(each, torch.Tensor))
            return torch.cat([tensor.flatten().float() for tensor in tensors])

        if scaled:
            heads = head_counts(model.weights.info)
            folds.update(exact_folds(layout, block, all_that_it_gives, scaled, heads))
        for mixture in (each for each in layout.mixtures if each.linears[0] in smoothed):
            folds.update(mixture_folds(layout, mixture, block, all_that_it_gives, scaled, name_of))
        states[:] = _in_stages(Stream(block, model.calls(index, replays, states), space), layout)
        with ExitStack() as stack:
            for mixture in layout.mixtures:
                experts = Experts(block.get_submodule(mixture.path), mixture)
                checked = partial(_checked_experts, experts, experts.module.forward)
                stack.enter_context(stubbed(experts.module, checked))
            result = run()
        _require_close(states[0].hidden(), _first(result), layout.names[0], "hidden states")
        return result

    own = model.own_outputs(batch, run_block, PROBE_TOKENS)
    final = model.finish(replays[0], states[0])
    if model.structure.task == "generate":
        own, final = own[:, -PROBE_TOKENS:], final[:, -PROBE_TOKENS:]
    with model.head():
        _require_close(model.outputs(final), own, model.weights.info.label, "logits", rounded=True)
    return folds


def _in_stages(stream: Stream, layout: Block) -> list[State]:
    """Take a stream through its block as quantizing does, but leave the weights as they are."""
    for stage in layout.stages:
        seen = list(stream.capture(stage)) if isinstance(stage, Mixture) or stage.ends else []
        if isinstance(stage, Mixture):
            experts = Experts(stream.module(stage.path), stage)
            routings = (experts.routing(*each.args, **each.kwargs) for each in seen)
            stream.finish_with(stage, map(experts.forward, routings))
        else:
            stream.finish(stage)
    return stream.advance()


def _checked_experts(experts: Experts, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Our result in place of the module's own, once they agree, lest rounding change a route."""
    ours, theirs = experts.forward(experts.routing(*args, **kwargs)), forward(*args, **kwargs)
    summed = theirs.view(-1, *ours.shape).sum(0)
    _require_close(ours, summed, experts.mixture.name, "expert outputs", rounded=True)
    return as_result(ours, theirs)


def _first(result: Any) -> torch.Tensor:
    first: torch.Tensor = result if isinstance(result, torch.Tensor) else result[0]
    return first


def _require_close(
    ours: torch.Tensor, theirs: torch.Tensor, place: str, what: str, rounded: bool = False
) -> None:
    """`rounded` allows for sums in another order. What is not finite has its own error later."""
    tolerance = max(TOLERANCE, 4 * torch.finfo(ours.dtype).eps if rounded else 0)
    if ours.shape == theirs.shape:
        miss = (ours.double() - theirs.double()).norm() / theirs.double().norm().clamp(min=1e-30)
        if not theirs.isfinite().all() or miss <= tolerance:
            return
    by = f"by {miss:.2%}" if ours.shape == theirs.shape else "in shape"
    cause = f"replaying the model a block at a time gives {what} that differ from its own {by}"
    remedy = f"It cannot be calibrated. {DATA_FREE_REMEDY} Please report this model's type."
    raise FailedError(Problem(cause, place, remedy))
