"""Discovering a model's structure, from a trace of transformers' own code."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import nn

from quantship.checkpoint.description import ModelInfo
from quantship.model.kinds import task_of, text_type
from quantship.model.skeleton import Skeleton, build_skeleton, explained, unsupported, within
from quantship.model.sources import Sources, find_sources
from quantship.model.stages import BlockReader, matrices
from quantship.model.structure import Structure
from quantship.model.tracing import POSITIONS, ROWS, Call, Trace, Value, ancestors, trace


def discover(model: ModelInfo) -> Structure:
    """The structure of a dense model, or a refusal that says why it cannot be replayed."""
    skeleton = build_skeleton(model, torch.device("meta"), torch.float32)
    with explained(model, "to match its tensors"):
        sources = find_sources(skeleton, model)
    with explained(model, "to run it on text"):
        traced = trace(skeleton)
    calls = _block_calls(skeleton, traced, model)
    holder = calls[0].path.rpartition(".")[0]
    blocks = tuple(BlockReader.of(call, traced, sources, model).block() for call in calls)
    if not any(block.stages for block in blocks):
        raise unsupported(model, "their blocks have no plain linear layer")

    def stored(paths: Iterable[str]) -> list[str]:
        return [name for path in paths for name in sources.parameters[path].stored]

    outer = [path for path in sources.parameters if not within(path, holder)]
    idle = [path for path in outer if not traced.parameters[path].readers]
    has_towers = len(skeleton.config.sub_configs) > 1 or hasattr(skeleton.config, "vision_config")
    tower_paths = _covering(idle, set(traced.parameters) - _unread(traced)) if has_towers else ()
    in_towers = [path for path in idle if any(within(path, tower) for tower in tower_paths)]
    towers, carried = stored(in_towers), list(sources.unused)
    if text_type(model.config):  # its towers are remote code, which transformers does not load
        towers, carried = [name for name in carried if "rotary_emb" not in name], []
    embedding, head, tied = _tables(skeleton, traced, sources)
    outside = matrices(model, stored(path for path in outer if path not in in_towers))
    return Structure(
        task_of(model),
        blocks,
        embedding,
        head,
        tied,
        decoder=_caller(holder, traced),
        towers=_covering(towers, model.tensors.keys() - set(towers)),
        carried=_covering(carried, model.tensors.keys() - set(carried)),
        others=tuple(name for name in outside if name not in (embedding, head)),
        tower_paths=tower_paths,
        stateful=_is_stateful(calls, traced, model),
        shared=tuple(dict.fromkeys(name for call in calls for name in call.filled)),
        results=calls[0].results,
    )


def _block_calls(skeleton: Skeleton, traced: Trace, model: ModelInfo) -> list[Call]:
    """The calls of the blocks, which are the largest list of modules that text passes through."""
    lists = {
        path: module
        for path, module in skeleton.named_modules()
        if isinstance(module, nn.ModuleList) and f"{path}.0" in traced.calls
    }
    if not lists:
        raise unsupported(model, "they have no list of blocks")
    holder = max(lists, key=lambda path: sum(p.numel() for p in lists[path].parameters()))
    paths = [f"{holder}.{index}" for index in range(len(lists[holder]))]
    for path in paths:
        if (count := len(traced.calls.get(path, ()))) != 1:
            raise unsupported(model, f"text passes {count} times through the block {path}")
    if [path for path in traced.calls if path in paths] != paths:
        raise unsupported(model, "their blocks do not run in order")
    return [traced.calls[path][0] for path in paths]


def _caller(path: str, traced: Trace) -> str:
    while path not in traced.calls:
        path = path.rpartition(".")[0]
    return path


def _unread(traced: Trace) -> set[str]:
    return {path for path, value in traced.parameters.items() if not value.readers}


def _covering(names: Iterable[str], others: Iterable[str]) -> tuple[str, ...]:
    """The fewest modules that hold all the `names` and none of the `others`."""
    if not (names := list(names)):
        return ()
    taken = {"model"} | {outer for name in others for outer in _outer_first(name)}
    free = (next((o for o in _outer_first(name) if o not in taken), name) for name in names)
    return tuple(dict.fromkeys(free))


def _outer_first(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[:count]) for count in range(1, len(parts) + 1))


def _tables(skeleton: Skeleton, traced: Trace, sources: Sources) -> tuple[str, str, bool]:
    """The names of the embedding and the head, and whether they are tied."""

    def name(path: str) -> str:
        return sources.parameters[f"{path}.weight"].stored[0].removesuffix(".weight")

    called = {calls[0].module: path for path, calls in traced.calls.items()}
    tables = [path for module, path in called.items() if isinstance(module, nn.Embedding)]
    embedding = name(called.get(skeleton.get_input_embeddings()) or tables[0])
    head = called.get(skeleton.get_output_embeddings())
    if not head and type(skeleton).__name__.endswith("Classification"):
        head = [path for module, path in called.items() if isinstance(module, nn.Linear)][-1]
    if not head or f"{head}.weight" not in sources.tied:
        return embedding, name(head) if head else "", False
    owner = embedding.removesuffix("model.embed_tokens") if ".model.embed" in embedding else ""
    return embedding, f"{owner}{head.rpartition('.')[2]}", True


def _is_stateful(calls: Sequence[Call], traced: Trace, model: ModelInfo) -> bool:
    """Whether a block needs more of those before it than the last one's hidden states."""
    holder, index_of = calls[0].path.rpartition(".")[0], {c.path: n for n, c in enumerate(calls)}
    origins: dict[Value, set[int]] = defaultdict(set)  # the blocks whose results it is made of
    for value in traced.values:
        if value.module.startswith(f"{holder}."):
            number = value.module.removeprefix(f"{holder}.").partition(".")[0]
            origins[value] = {index_of[f"{holder}.{number}"]}
        else:
            origins[value] = set().union(*(origins[each] for each in value.inputs))
    last = traced.calls[_caller(holder, traced)][0].outputs[:1]
    for index, wanted in enumerate([*(call.inputs for call in calls[1:]), last]):
        made = (value for value in wanted if value not in calls[index].outputs)
        reads_shared = wanted is not last and any(call.filled for call in calls)
        if not reads_shared and any(origins[value] - {index} for value in made):
            raise unsupported(model, "they go back to the outputs of earlier blocks")
    stateful = any(call.filled or call.results != calls[0].results for call in calls)
    stateful |= calls[0].inputs[0] in ancestors(last, "", until=calls[-1].outputs)
    for before, call in pairwise(calls):
        hidden, *rest = call.inputs
        stateful |= hidden is not before.outputs[0] or any(origins[value] for value in rest)
    return stateful or any(call.shape[:-1] != (ROWS, POSITIONS) for call in calls)
