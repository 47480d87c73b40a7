"""Which stored tensors fill each of a skeleton's parameters, by transformers' own conversions."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from quantship.checkpoint.conventions import leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem, RefusedError
from quantship.model.kinds import task_of, text_prefix
from quantship.model.skeleton import Skeleton, build_skeleton, explained, unsupported
from quantship.model.stacks import unstacked
from quantship.model.structure import Mixture, Stack, block_name
from quantship.system.text import listed, natural_order

Load = Callable[[str], torch.Tensor]
Rename = Callable[[str], tuple[str, Any, Any]]

_ONE_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.(weight|bias)")
_MEMBERS = {"gate_up_proj": ("gate_proj", "up_proj")}
_PLAIN_STACKING = {"MergeModulelist", "Concatenate", "Transpose", "Interleave"}
_RECOMPUTED = r"rotary_emb|\.(masked_bias|position_ids)$"  # buffers that older releases saved
_MTP_SETTINGS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


@dataclass(frozen=True)
class Source:
    """The stored tensors that one or more parameters are made from."""

    stored: tuple[str, ...]
    converter: Any = None  # transformers' WeightConverter, unless it only renames them
    patterns: tuple[str, ...] = ()  # the converter's that each stored name matched
    first: str = ""  # the first parameter that it makes

    @property
    def operations(self) -> list[str]:
        return [type(op).__name__ for op in self.converter.operations] if self.converter else []

    def convert(self, load: Load, skeleton: Skeleton) -> dict[str, torch.Tensor]:
        """All the parameters that a converter makes, by their paths."""
        converter = copy.deepcopy(self.converter)
        for name, pattern in zip(self.stored, self.patterns, strict=True):
            converter.add_tensor(self.first, name, pattern, load(name))
        made = converter.convert(self.first, model=skeleton, config=skeleton.config)
        return {path: each[0] if isinstance(each, list) else each for path, each in made.items()}


@dataclass(frozen=True)
class Sources:
    """Where all of a model's parameters come from. Paths here start at the whole model."""

    parameters: Mapping[str, Source]  # but for the mixtures'
    mixtures: Mapping[str, Mixture]
    tied: Mapping[str, str]  # a parameter, and the one whose value it takes
    unused: tuple[str, ...]  # stored tensors that transformers does not load


def is_experts(module: torch.nn.Module) -> bool:
    """Whether a module holds experts in the stacks that transformers' classes have in common."""
    stacks = {name for name, p in module.named_parameters(recurse=False) if p.ndim == 3}
    return stacks in ({"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"})


def stacks_in_memory(experts: Any, mixture: Mixture) -> dict[str, Stack]:
    """How transformers holds a mixture's weights and biases, by the parameter's name."""
    # Llama 4's class does not say, and has the inputs first.
    transposed = getattr(experts, "is_transposed", True)
    interleaved = not getattr(experts, "is_concatenated", True)
    stacks = {}
    for name, _ in experts.named_parameters(recurse=False):
        weight = name.removesuffix("_bias")
        if weight in ("gate_up_proj", "up_proj", "down_proj"):
            stacks[name] = Stack(
                f"{mixture.name}.{name}",
                (mixture.output,) if weight == "down_proj" else mixture.inputs,
                "weight" if name == weight else "bias",
                interleaved and weight == "gate_up_proj",
                transposed and name == weight,
            )
    return stacks


def find_sources(skeleton: Skeleton, model: ModelInfo) -> Sources:
    """Names and shapes must agree both ways, or part of the model would go unused or unset."""
    empty, rename = skeleton.state_dict(), _renamer(skeleton, model)
    found, unused = match_tensors(skeleton, model)
    owners, mixtures = _experts_apart(found, unused), {}
    shapes: dict[str, tuple[int, ...]] = {}  # of each expert's linears
    for path, module in skeleton.named_modules():
        if is_experts(module) and (mixture := _mixture(model, path, module, found, owners, rename)):
            mixtures[path] = mixture
            for name, stack in stacks_in_memory(module, mixture).items():
                found.pop(f"{path}.{name}", None)
                shapes |= _expert_shapes(mixture, stack, empty.pop(f"{path}.{name}").shape)
    parameters = _with_all_targets(found, skeleton, model)
    tied = _ties(skeleton, model, parameters)
    unused = [name for name in unused if name not in shapes]
    parameters |= {path: parameters[other] for path, other in tied.items()}

    stored = unstacked(model, mixtures.values()).tensors
    missing = [path for path in empty if path not in parameters]
    shared = skeleton.get_expanded_tied_weights_keys(all_submodels=True).keys() & missing
    if any(is_experts(skeleton.get_submodule(path.rpartition(".")[0])) for path in shared):
        raise unsupported(model, "two of their modules share one set of experts")
    _refuse_missing(model, [*missing, *(name for name in shapes if name not in stored)])
    wrong = [
        f"{n} is {stored[n].shape}, not {s}" for n, s in shapes.items() if stored[n].shape != s
    ]
    wrong += _misshapen(parameters, empty, skeleton, model)
    if wrong := wrong + [f"{n} is present, not absent" for n in _strays(unused, skeleton, model)]:
        cause = f"the tensors do not fit the config: {listed(wrong, most=3)}"
        remedy = "Use the config.json that was saved with the weights."
        raise RefusedError(Problem(cause, model.label, remedy, "tensors"))
    return Sources(parameters, mixtures, tied, tuple(unused))


def match_tensors(skeleton: Skeleton, model: ModelInfo) -> tuple[dict[str, Source], list[str]]:
    """Each source by the first parameter that it makes, and the tensors that make none."""
    empty, rename = skeleton.state_dict(), _renamer(skeleton, model)
    groups: dict[str, list[tuple[str, Any, Any]]] = defaultdict(list)
    unused = []
    for name in sorted(model.tensors, key=natural_order):
        path, pattern, converter = rename(name)
        if path in empty:
            groups[path].append((name, pattern, converter))
        else:
            unused.append(name)
    found = {}
    for path, group in groups.items():
        if converter := group[0][2]:  # a stable sort, so experts keep their order
            group.sort(key=lambda entry: converter.source_patterns.index(entry[1]))
        names, patterns, _ = zip(*group, strict=True)
        found[path] = Source(names, converter, patterns, path)
    return found, unused


def _renamer(skeleton: Skeleton, model: ModelInfo) -> Rename:
    """A function from a stored name to its parameter, and the pattern and converter, if any."""
    transforms, empty = get_model_conversion_mapping(skeleton), skeleton.state_dict()
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    wrapper = text_prefix(model.config)

    def rename(name: str) -> tuple[str, Any, Any]:
        name, base = name.removeprefix(wrapper), skeleton.base_model_prefix
        path, pattern = rename_source_key(name, renamings, converters, base, empty)
        if path not in empty and name in empty:  # it already has the name that it has in memory
            return name, None, None
        return path, pattern, by_pattern.get(pattern or "")

    return rename


def _experts_apart(found: Mapping[str, Source], unused: Sequence[str]) -> dict[str, str]:
    """By a block's path, experts that are stored one by one where transformers wants stacks."""
    blocks = {block_name(source.stored[0]): block_name(path) for path, source in found.items()}
    names = {one[1] for name in unused if (one := _ONE_EXPERT.fullmatch(name))}
    return {
        blocks[block_name(n)]: n for n in names if leaf(n) == "experts" and block_name(n) in blocks
    }


def _mixture(
    model: ModelInfo,
    path: str,
    experts: Any,
    found: Mapping[str, Source],
    owners: Mapping[str, str],
    rename: Rename,
) -> Mixture | None:
    """How a module's experts are stored, or None if they are not stored at all."""
    first = "gate_up_proj" if hasattr(experts, "gate_up_proj") else "up_proj"
    inputs, count = _MEMBERS.get(first, (first,)), len(experts.down_proj)
    plain = Mixture(owners.get(block_name(path), ""), path, count, inputs, "down_proj")
    if plain.name and f"{path}.down_proj" not in found:
        # Under the files' own name for the module if transformers knows that, or else under its.
        is_known = rename(f"{plain.name}.down_proj")[0] == f"{path}.down_proj"
        named = plain if is_known else replace(plain, name=path)
        return replace(plain, restacked=tuple(stacks_in_memory(experts, named).values()))
    sources = {name: found.get(f"{path}.{name}") for name in stacks_in_memory(experts, plain)}
    if not (up := sources[first]) or not (down := sources["down_proj"]):
        return None
    if odd := {op for s in sources.values() if s for op in s.operations} - _PLAIN_STACKING:
        raise unsupported(model, f"their experts are loaded through {listed(sorted(odd))}")
    if len(model.tensors[down.stored[0]].shape) == 2:
        ups, downs = ([_ONE_EXPERT.fullmatch(name) for name in s.stored] for s in (up, down))
        names = tuple(dict.fromkeys(one[3] for one in ups if one))
        if (
            len(names) != len(inputs)
            or not downs[0]
            or {"Transpose", "Interleave"} & {*up.operations}
        ):
            raise unsupported(model, f"their experts are not stored as linears: {up.stored[0]}")
        return replace(plain, name=downs[0][1], inputs=names, output=downs[0][3])
    parent = down.stored[0].removesuffix(".weight").rpartition(".")[0]
    plain = replace(plain, name=parent if leaf(parent) == "experts" else f"{parent}.experts")
    turned = _is_turned(model, up, down, getattr(experts, first), experts.down_proj)
    stacks = [
        replace(
            stack,
            tensor=tensor,
            linears=stack.linears[at : at + 1] if source.stored[1:] else stack.linears,
            interleaved=stack.interleaved != ("Interleave" in source.operations),
            transposed=stack.part == "weight" and stack.transposed != turned,
        )
        for name, stack in stacks_in_memory(experts, plain).items()
        if (source := sources[name])
        for at, tensor in enumerate(source.stored)
    ]
    return replace(plain, stacks=tuple(stacks))


def _is_turned(model: ModelInfo, up: Source, down: Source, *held: torch.Tensor) -> bool:
    """Whether stacks are stored the other way round. Of gated experts, one is never square."""
    for source, parameter in zip((down, up), held[::-1], strict=True):
        if parameter.shape[1] != parameter.shape[2] and not source.stored[1:]:
            return model.tensors[source.stored[0]].shape != parameter.shape
    return "Transpose" in down.operations


def _expert_shapes(mixture: Mixture, stack: Stack, held: Sequence[int]) -> dict[str, Any]:
    rows, *columns = held[:0:-1] if stack.transposed else held[1:]
    names = (f"{n}.{linear}" for n in range(mixture.count) for linear in stack.linears)
    shape = (rows // len(stack.linears), *columns)
    return {f"{mixture.name}.{name}.{stack.part}": shape for name in names}


def _hollow(model: ModelInfo) -> Load:
    return lambda name: torch.empty(model.tensors[name].shape, device="meta")


def _with_all_targets(
    found: Mapping[str, Source], skeleton: Skeleton, model: ModelInfo
) -> dict[str, Source]:
    parameters = dict(found)
    for source in found.values():
        if source.converter:
            parameters |= dict.fromkeys(source.convert(_hollow(model), skeleton), source)
    return parameters


def _ties(skeleton: Skeleton, model: ModelInfo, stored: Mapping[str, Source]) -> dict[str, str]:
    """A tied head is the embedding. Where another is stored, the description unties them."""
    pairs = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    if not pairs and model.config.get("tie_word_embeddings") is None:
        paths = {module: path for path, module in skeleton.named_modules()}
        head = paths.get(skeleton.get_output_embeddings())
        if head and text_config(model.config).get("tie_word_embeddings"):
            pairs = {f"{head}.weight": f"{paths[skeleton.get_input_embeddings()]}.weight"}
    turned = {other: path for path, other in pairs.items() if other not in stored}
    return {path: other for path, other in (pairs | turned).items() if other in stored}


def _refuse_missing(model: ModelInfo, missing: Sequence[str]) -> None:
    if missing:
        cause = f"tensors are missing: {listed(sorted(missing, key=natural_order))}"
        remedy = (
            "The checkpoint is incomplete: copy it again, or redo the step that wrote it. Or it is "
            f"not one of the `{model.config['model_type']}` models, as its config.json says."
        )
        raise RefusedError(Problem(cause, model.label, remedy, "tensors"))


def _misshapen(
    parameters: Mapping[str, Source],
    empty: Mapping[str, torch.Tensor],
    skeleton: Skeleton,
    model: ModelInfo,
) -> Iterator[str]:
    for path, wanted in empty.items():
        name, source = parameters[path].stored[0], parameters[path]
        shape = model.tensors[name].shape
        if source.converter:
            made = source.convert(_hollow(model), skeleton)
            shape = tuple(made[path].shape)
        elif source.stored[1:]:
            yield f"{name} is also stored as {source.stored[1]}"
        if shape != wanted.shape and (shape, wanted.shape) != ((), (1,)):
            yield f"{name} is {shape}, not {tuple(wanted.shape)}"


def _strays(unused: Sequence[str], skeleton: Skeleton, model: ModelInfo) -> list[str]:
    """Those of the unused tensors that nothing explains."""
    wrapper = text_prefix(model.config)
    unused = [name for name in unused if name.startswith(wrapper)]
    config, patterns = text_config(model.config), [_RECOMPUTED, r"(^|\.)mtp[._]"]
    patterns += skeleton._keys_to_ignore_on_load_unexpected or ()
    if extra := next((config[key] for key in _MTP_SETTINGS if config.get(key)), 0):
        depth = skeleton.config.get_text_config().num_hidden_layers
        patterns += [rf"layers\.{depth + number}\." for number in range(extra)]
    if task_of(model) != "generate":
        patterns.append(r"(^|\.)lm_head\.")
    explained = re.compile("|".join(patterns))
    return [name for name in unused if not explained.search(name)]


def saved_shapes(model: ModelInfo) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor that transformers would save, for a model of this config."""
    skeleton = build_skeleton(model, torch.device("meta"), torch.float32)
    tied = skeleton.get_expanded_tied_weights_keys(all_submodels=True)
    held = {path: tensor for path, tensor in skeleton.state_dict().items() if path not in tied}
    with explained(model, "to name its tensors"):
        return {n: tuple(t.shape) for n, t in revert_weight_conversion(skeleton, held).items()}
