"""Settle the format and the group sizes that a spec leaves open, and describe the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeVar

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.schemes import PER_CHANNEL, PRESETS, Scheme
from quantship.errors import Problem
from quantship.quantization.engines import ENGINES
from quantship.quantization.layout import quantized_layout, written_dtype
from quantship.quantization.rescaling import with_method_recorded
from quantship.serving.layers import Layer
from quantship.serving.rules import ShardChecker, repacked
from quantship.serving.versions import GROUP_SIZES
from quantship.steps.common.options import Target
from quantship.steps.quantize.options import (
    COMPRESSED_TENSORS,
    WEIGHT_ONLY_INTEGERS,
    Override,
    Quantize,
    named_schemes,
    scheme_of,
    with_defaults,
)

Rule = TypeVar("Rule", Quantize, Override)
Storage = tuple[str, Scheme]  # a spec's format, and the scheme in it
# For the layers that `average_bits` has yet to decide. Any layer holds it, and no override has it.
_UNDECIDED = Scheme(8, PER_CHANNEL, True, scale_dtype="float32")


@dataclass(frozen=True)
class Settled:
    """Options with nothing left open, and the checkpoint that they give."""

    options: Quantize
    checker: ShardChecker
    misfits: Sequence[Problem]  # whole layers that their scheme cannot hold

    @property
    def layout(self) -> ModelInfo:
        return self.checker.given


def layout_of(options: Quantize, model: ModelInfo) -> ModelInfo:
    """Describe what options with their defaults will write."""
    own, *others = schemes_of(options, model)
    overrides = [(o.match, scheme) for o, scheme in zip(options.overrides, others, strict=True)]
    format, has_cache = str(options.format), bool(options.kv_cache)
    layout = quantized_layout(model, format, own, options.skip, overrides, has_cache)
    return with_method_recorded(layout, str(options.method))


def schemes_of(options: Quantize, model: ModelInfo) -> list[Scheme]:
    """The step's own scheme, and then each override's."""
    dtype = written_dtype(model, [PRESETS[str(r.scheme)] for _, r in named_schemes(options)])
    # Beside `bits`, whose scales are float16, an override that says the same must be the same.
    like_bits = dtype if options.scheme or options.average_bits else "float16"
    return [
        _UNDECIDED if options.average_bits else scheme_of(options, dtype),
        *(
            scheme_of(override, like_bits if override.scheme in WEIGHT_ONLY_INTEGERS else dtype)
            for override in options.overrides
        ),
    ]


def settle(asked: Quantize, model: ModelInfo, target: Target) -> Settled:
    """Choose the format and each group size.

    That is the usual format unless only another serves, and the largest group that serves at every
    target size, on the fast kernels if any does. Failing that it is the largest that fits whole
    layers, and `align` has to pad them.
    """
    usual = with_defaults(asked)
    checker = ShardChecker(layout_of(usual, model), target.rules)
    own, *others = schemes_of(usual, model)
    sizes, format = target.tensor_parallel, str(usual.format)
    best, misfits = usual, list[Problem]()
    if not usual.average_bits:
        best, misfits = _Layers(checker, sizes, own).best(_candidates(asked, usual, own))
    overrides = []
    for override, scheme in zip(usual.overrides, others, strict=True):
        candidates = [(o, (format, _grouped(scheme, o))) for o in _with_each_group(override)]
        chosen, found = _Layers(checker, sizes, scheme).best(candidates)
        overrides.append(chosen)
        misfits += found
    best = best.model_copy(update={"overrides": tuple(overrides)})
    if (best.format, schemes_of(best, model)) != (format, [own, *others]):
        checker = ShardChecker(layout_of(best, model), target.rules)
    return Settled(best, checker, misfits)


def _candidates(asked: Quantize, usual: Quantize, scheme: Scheme) -> list[tuple[Quantize, Storage]]:
    """List each way to settle what the step leaves open, the usual one first."""
    formats = [usual.format] if asked.format else [usual.format, COMPRESSED_TENSORS]
    storages = [(format, usual.symmetric) for format in formats]
    if asked.symmetric is None and asked.engine not in ENGINES:
        storages.append((formats[-1], True))
    stored = (
        usual.model_copy(update={"format": f, "symmetric": s}) for f, s in dict.fromkeys(storages)
    )
    every = (grouped for options in stored for grouped in _with_each_group(options))
    return [(options, (str(options.format), _grouped(scheme, options))) for options in every]


def _with_each_group(rule: Rule) -> list[Rule]:
    if rule.group_size != "auto" or rule.scheme not in (None, *WEIGHT_ONLY_INTEGERS):
        return [rule]
    return [rule.model_copy(update={"group_size": size}) for size in GROUP_SIZES]


def _grouped(scheme: Scheme, rule: Quantize | Override) -> Scheme:
    if rule.scheme not in (None, *WEIGHT_ONLY_INTEGERS):
        return scheme
    return replace(scheme, group_size=int(rule.group_size), symmetric=bool(rule.symmetric))


@dataclass(frozen=True)
class _Layers:
    """The layers of a checkpoint that have one scheme, to be tried in others."""

    checker: ShardChecker
    sizes: Sequence[int]
    scheme: Scheme

    def best(self, candidates: Sequence[tuple[Rule, Storage]]) -> tuple[Rule, list[Problem]]:
        """Return the best candidate, the first among equals, with its first misfit if any."""
        (best, stored), *others = candidates
        if others:
            best, stored = min(candidates, key=lambda c: self._faults(c[1], candidates[0][1]))
        return best, self._misfits(stored)[:1]

    def _as(self, stored: Storage) -> list[Layer]:
        own = (x for x in self.checker.layers if not x.packing or x.packing.scheme == self.scheme)
        return [repacked(layer, *stored) for layer in own]

    @cached_property
    def _shapes(self) -> dict[tuple[int, ...], str]:
        """The first module of each shape."""
        packed = reversed(list(self.checker.given.packed.items()))
        return {packing.shape: name for name, packing in packed if packing.scheme == self.scheme}

    def _misfits(self, stored: Storage) -> list[Problem]:
        """The faults of whole layers, for which the files could not even be written."""
        if self.checker.uncovered:
            return [p for shape, n in self._shapes.items() for p in _misfits(n, shape, *stored)]
        found = self.checker.layer_problems(self._as(stored), [1])
        return [problem for problem in found if problem.code in ("group", "packing")]

    def _faults(self, stored: Storage, usual: Storage) -> tuple[bool, ...]:
        checker, sizes, own = self.checker, self.sizes, self._as(stored)
        found = {p.place for p in checker.layer_problems(own, sizes) if p.code != "packed-experts"}
        return (
            bool(self._misfits(stored)),
            any(p.code == "format" for p in checker.layer_problems(own, [1])),
            any(x.module in found and x.kind not in checker.architecture.widths for x in own),
            bool(found),
            (stored[0], stored[1].symmetric) != (usual[0], usual[1].symmetric),
            any(checker.parts_experts(own, ranks) for ranks in sizes),
            any("experts" in why for ranks in sizes for why in checker.slow_kernels(ranks, own)),
        )


def _misfits(name: str, shape: tuple[int, ...], format: str, scheme: Scheme) -> Iterator[Problem]:
    """Yield the reasons that a whole layer cannot be packed, in a model of any type."""
    (outputs, inputs), group, per_word = shape, scheme.group_size, 32 // scheme.bits
    if group != PER_CHANNEL and inputs % group:
        yield Problem(f"{inputs} inputs are not a multiple of the group size {group}", name)
    if scheme.preset not in (*WEIGHT_ONLY_INTEGERS, "W4AFP8"):  # only those are packed in words
        return
    if inputs % per_word:
        yield Problem(f"{inputs} inputs do not fill words of {per_word} values", name)
    if outputs % per_word and not (format == COMPRESSED_TENSORS and scheme.symmetric):
        yield Problem(f"{outputs} outputs do not fill words of {per_word} values", name)
