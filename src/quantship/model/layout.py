"""A dense model's description, with some of its linears packed."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import storage
from quantship.checkpoint.headers import TensorInfo
from quantship.checkpoint.packed import Packing, Selection
from quantship.checkpoint.schemes import Scheme
from quantship.errors import refusal
from quantship.model.catalog import structure_of
from quantship.model.fusion import FUSED, RENAMED, fused, parts_of, plain_linears, renamed
from quantship.model.sizes import linear_shape
from quantship.model.stacks import unstacked
from quantship.model.structure import Stage, Structure
from quantship.model.targets import mixed_targets
from quantship.system.text import listed

SMALLEST_GROUP = 32
_CACHED = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")  # as compressed-tensors tells attention
_USE_COMPRESSED_TENSORS = "Set `format: compressed-tensors`."
_BLOCK = re.compile(r"^.*?\.\d+\.")


def is_thin(name: str, outputs: int, inputs: int) -> bool:
    """Whether a linear gives a few gates or step sizes, or reads a low rank that fills no group."""
    is_gate = outputs < 128 and outputs <= inputs / 16 and leaf(name) not in ("k_proj", "v_proj")
    is_low_rank = inputs < 256 and inputs <= outputs / 2 and inputs % SMALLEST_GROUP > 0
    return is_gate or is_low_rank or inputs < SMALLEST_GROUP


def attention_modules(model: ModelInfo) -> dict[str, str]:
    """The modules that get `k_scale` and `v_scale`: each one's name, and its path in its block."""
    return {
        name.rpartition(".")[0]: stage.paths[0 if stage.converted else index].rpartition(".")[0]
        for block in structure_of(model).blocks
        for stage in block.stages
        if isinstance(stage, Stage)
        for index, name in enumerate(stage.linears)
        if leaf(name) in _CACHED
    }


def cache_readers(model: ModelInfo) -> list[str]:
    """The attention modules that read another's cache. vLLM does so with scales of their own."""
    if not text_config(model.config).get("num_kv_shared_layers"):
        return []
    linears = (name for block in structure_of(model).blocks for name in plain_linears(block))
    writers = attention_modules(model)
    parents = (name.removesuffix(".q_proj") for name in linears if leaf(name) == "q_proj")
    return [parent for parent in parents if parent not in writers]


def cache_layout(dense: ModelInfo) -> dict[str, TensorInfo]:
    """The tensors that an FP8 cache adds to a model."""
    modules, scale = (
        [*attention_modules(dense), *cache_readers(dense)],
        TensorInfo(dense.dtype, (1,)),
    )
    return {f"{module}.{part}": scale for module in modules for part in ("k_scale", "v_scale")}


def packed_layout(
    dense: ModelInfo, format: str, schemes: Mapping[str, Scheme], kv_cache: bool = False
) -> ModelInfo:
    """Pack each of these linears in its scheme. Experts that are among them leave their stacks."""
    structure, scales = structure_of(dense), _cache_scales(dense, format) if kv_cache else {}
    dense = unstacked(
        dense,
        [m for m in structure.mixtures if m.stacks and not schemes.keys().isdisjoint(m.linears)],
    )
    kinds = {id(scheme): scheme for scheme in schemes.values()}  # an id is quicker to hash

    @cache
    def stored(shape: tuple[int, ...], kind: int) -> tuple[Packing, list[tuple[str, TensorInfo]]]:
        own = storage(format, kinds[kind])
        parts = own.layout(shape[0], shape[1], kinds[kind])
        return Packing(own.name, shape, kinds[kind], tuple(parts)), list(parts.items())

    tensors, packed = {**dense.tensors, **scales}, {}
    for module, scheme in schemes.items():
        shape = tensors.pop(f"{module}.weight").shape
        # Experts are nearly all of a large model's linears, and never GPT-2's transposed ones.
        shape = shape if ".experts." in module else linear_shape(dense, module)
        packed[module], parts = stored(shape, id(scheme))
        for part, info in parts:
            tensors[f"{module}.{part}"] = info

    model_type = dense.config["model_type"]
    selection = replace(_selection(structure, model_type, schemes), kv_cache=kv_cache)
    main, *others = dict.fromkeys(kinds.values())
    if others:
        if format == "awq":
            raise refusal("the awq format cannot mix schemes", remedy=_USE_COMPRESSED_TENSORS)
        main, targets = mixed_targets(structure, model_type, schemes)
        selection = replace(selection, schemes=targets)
    declared = storage(format, main).declare(main, selection)
    config = {**dense.config, "quantization_config": declared}
    return replace(dense, config=config, tensors=tensors, packed=packed, declared=declared)


def _cache_scales(dense: ModelInfo, format: str) -> dict[str, TensorInfo]:
    if format != "compressed-tensors":
        cause = f"the {format} format has no place for the KV cache's scales"
        raise refusal(cause, remedy=_USE_COMPRESSED_TENSORS)
    if not (scales := cache_layout(dense)):
        cause = f"loaders look for the KV cache's scales beside {listed(_CACHED, 4)}; it has none"
        raise refusal(cause, dense.label, "Remove `kv_cache`.")
    return scales


def _selection(structure: Structure, model_type: str, chosen: Collection[str]) -> Selection:
    """Name what is packed and what is not, as the files do and as vLLM does."""
    decoder = re.sub(r"[^.]*\.\d+$", "", structure.blocks[0].names[0])

    def spelled(names: Iterable[str]) -> list[str]:
        """Loaders rename what comes before `layers`, each in its own way."""
        both = (new for name in names for new in (name, renamed(name, model_type)))
        return list(dict.fromkeys(name.removeprefix(decoder) for name in both))

    packed, dense = _parted(structure, chosen)
    beside = [*structure.towers, *structure.carried, *structure.others]
    beside += [structure.head] if structure.task == "classify" else []
    is_as_stored = all(name in chosen or leaf(name) in FUSED for name in packed)
    if is_as_stored and model_type not in RENAMED and not dense and not beside:
        return Selection()
    packed, dense = spelled(packed), spelled(dense)
    in_blocks = _within_blocks(packed)
    # vLLM drops the `model.` above a tower. A short name must not hit a packed one as well.
    short, everything = (
        [*spelled(beside), *(n.removeprefix("model.") for n in beside)],
        str(in_blocks),
    )
    beside += [name for name in short if name not in everything]
    is_uniform = set(in_blocks).isdisjoint(_within_blocks(dense))
    # Experts are too many to name in each block, and the list of dense modules overrules this one.
    listed = in_blocks if is_uniform or any(structure.mixtures) else packed
    return Selection(tuple(listed), tuple(dict.fromkeys([*beside, *dense])))


def _parted(structure: Structure, chosen: Collection[str]) -> tuple[list[str], list[str]]:
    """List the blocks' packed modules and their dense ones, with those that vLLM makes of them."""
    packed: list[str] = []
    dense: list[str] = []
    named: set[tuple[str, ...]] = set()
    for block in structure.blocks:
        for module, linears in fused(plain_linears(block)).items():
            states = {name in chosen for name in linears}
            if linears[1:] and len(states) == 1:
                (packed if True in states else dense).extend([module, *parts_of(module)])
            else:
                packed += [name for name in linears if name in chosen]
                dense += [name for name in linears if name not in chosen]
        for mixture in block.mixtures:
            if mixture.expert(0)[0] not in chosen:
                dense.append(mixture.name)
            elif (kind := tuple(_within_blocks(mixture.expert(mixture.count - 1)))) not in named:
                named.add(kind)  # they are listed only by their names within a block
                packed += mixture.linears
        dense += [*block.routers, *block.others]
    return packed, dense


def _within_blocks(names: Iterable[str]) -> list[str]:
    return sorted({_BLOCK.sub("", name, count=1) for name in names})
