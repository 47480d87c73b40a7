"""Patterns by which a config gives each module of a mixed checkpoint its scheme.

One module has up to three names: in the files, in transformers, and in vLLM, which also fuses it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.schemes import Scheme
from quantship.errors import refusal
from quantship.model.fusion import fused, parts_of, plain_linears, renamed
from quantship.model.structure import Block, Stage, Structure
from quantship.system.text import listed

# Loaders rename what comes before `layers`, each in its own way.
_IN_A_BLOCK = re.compile(r"(?:.*?\.)??([^.]+)\.(\d+)\.(.+)")


def mixed_targets(
    structure: Structure, model_type: str, schemes: Mapping[str, Scheme]
) -> tuple[Scheme, dict[Scheme, tuple[str, ...]]]:
    """The commonest scheme, which needs no pattern, and regular expressions for the other modules.

    Routed experts always have theirs, and come first, since transformers takes the first group
    that mentions experts for all of them.
    """
    plain: dict[Scheme, list[str]] = defaultdict(list)
    routed: dict[Scheme, list[str]] = defaultdict(list)
    counts: Counter[Scheme] = Counter()
    for block in structure.blocks:
        for module, linears in fused(plain_linears(block)).items():
            if scheme := _shared_scheme(linears, schemes):
                plain[scheme] += _spellings(block, module, linears, model_type)
                counts[scheme] += 1
        for mixture in block.mixtures:
            if scheme := _shared_scheme(mixture.linears, schemes):
                routed[scheme].append(mixture.name)
    main = max(counts or routed, key=lambda scheme: counts[scheme])
    targets = {scheme: tuple(_expert_patterns(names)) for scheme, names in routed.items()}
    for scheme, names in plain.items():
        if scheme != main:
            targets[scheme] = (*targets.get(scheme, ()), *_linear_patterns(names))
    return main, targets


def _shared_scheme(linears: Iterable[str], schemes: Mapping[str, Scheme]) -> Scheme | None:
    """vLLM would take one part's scheme for all, and misread the others without a word."""
    objects = {id(scheme): scheme for name in linears if (scheme := schemes.get(name))}
    if len(found := dict.fromkeys(objects.values())) > 1:
        labels = " and ".join(scheme.label for scheme in found)
        cause = f"vLLM fuses {listed(linears, 3)}, so they cannot be a mix of {labels}"
        raise refusal(cause, remedy="Give them all one scheme.")
    return next(iter(found), None)


def _spellings(block: Block, module: str, linears: list[str], model_type: str) -> Iterator[str]:
    """Every name by which a loader may look up a module of vLLM's, or one of its linears."""
    names = [*linears, *parts_of(module), module] if linears[1:] else linears
    yield from (spelling for name in names for spelling in (name, renamed(name, model_type)))
    for stage in block.stages:
        if isinstance(stage, Stage) and not stage.converted:
            paths = zip(stage.linears, stage.paths, strict=True)
            yield from (f"{block.path}.{path}" for name, path in paths if name in linears)


def _linear_patterns(names: Iterable[str]) -> Iterator[str]:
    """One pattern for all the linears of a parent that are named in the same blocks."""
    leaves: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, blocks in _blocks_by_name(names).items():
        leaves[blocks, name.removesuffix(leaf(name))].append(leaf(name))
    for (blocks, parent), found in leaves.items():
        yield f"{blocks}{re.escape(parent)}{_any_of(found)}$"


def _expert_patterns(names: Iterable[str]) -> Iterator[str]:
    """Loaders differ in what they call the experts' parent, and their linears."""
    for name, blocks in _blocks_by_name(names).items():
        yield rf"{blocks}(.*\.)?{_any_of([leaf(name), 'experts'])}(\..*)?$"


def _blocks_by_name(names: Iterable[str]) -> dict[str, str]:
    """For each name within a block, a pattern for the blocks in which it is given."""
    found: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for match in filter(None, map(_IN_A_BLOCK.fullmatch, names)):
        lists, numbers = found[match[3]]
        lists.append(match[1])
        numbers.append(match[2])
    return {
        name: rf"(.*\.)?{_any_of(lists)}\.{_any_of(numbers)}\."
        for name, (lists, numbers) in found.items()
    }


def _any_of(words: Iterable[str]) -> str:
    first, *others = map(re.escape, dict.fromkeys(words))
    return f"({'|'.join([first, *others])})" if others else first
