"""The checkpoint that quantizing will write, worked out from headers alone."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.packed import Scheme, WritableFormat
from quantship.errors import Problem, refusal, refuse_any
from quantship.model.families import Family, all_linears, family_of, units
from quantship.model.layout import packed_layout
from quantship.system.text import listed, suggestion


def quantized_layout(
    model: ModelInfo, format: WritableFormat, scheme: Scheme, skip: Sequence[str] = ()
) -> ModelInfo:
    # Quantized kernels compute in 16 bits, and only bfloat16 has float32's range.
    dense = as_dense(model, "float16" if model.dtype == "float16" else "bfloat16")
    family = family_of(dense)
    linears = all_linears(dense, family)
    skipped = {name for name in linears if any(_matches(name, pattern) for pattern in skip)}
    refuse_any(_skip_problems(dense, family, skip, skipped))
    if not (chosen := [module for module in linears if module not in skipped]):
        raise refusal("`skip` leaves nothing to quantize", remedy="Narrow its patterns.")
    return packed_layout(dense, format, scheme, chosen)


def _matches(module: str, pattern: str) -> bool:
    """A pattern stands for whole parts of a name, anywhere in it."""
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _skip_problems(
    model: ModelInfo, family: Family, patterns: Sequence[str], skipped: set[str]
) -> Iterator[Problem]:
    modules = [family.head, *(name.rpartition(".")[0] for name in model.tensors)]
    for pattern in patterns:
        if not any(_matches(module, pattern) for module in modules):
            names = sorted(set(map(leaf, all_linears(model, family))))
            yield Problem(f"`skip: {pattern}` matches no module", remedy=suggestion(pattern, names))
    fused: dict[str, list[str]] = {}
    for unit in units(model, family):
        mixture, is_expert, _ = unit.module.partition(".experts.")
        fused.setdefault(mixture, []).extend(
            (*unit.input_paths, unit.output_path) if is_expert else unit.input_paths
        )
    for group in fused.values():
        if (left := [name for name in group if name not in skipped]) and len(left) < len(group):
            cause = f"vLLM fuses {listed(group, 3)}, so they are all quantized or none"
            yield Problem(cause, remedy=f"Add {listed(map(leaf, left), 3)} to `skip`.")
            return
