"""The checkpoint that quantizing will write, worked out from headers alone."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from quantship.checkpoint.conventions import leaf
from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.checkpoint.families import Family, all_linears, family_of, units
from quantship.checkpoint.packed import Packing, Scheme, Selection, WritableFormat
from quantship.errors import Problem, refusal, refuse_any
from quantship.text import listed, suggestion


def quantized_layout(
    model: ModelInfo, format: WritableFormat, scheme: Scheme, skip: Sequence[str] = ()
) -> ModelInfo:
    # Quantized kernels compute in 16 bits, and only bfloat16 has float32's range.
    dense = as_dense(model, "float16" if model.dtype == "float16" else "bfloat16")
    family = family_of(dense)
    linears = all_linears(dense, family)
    skipped = {name for name in linears if any(_matches(name, pattern) for pattern in skip)}
    refuse_any(_skip_problems(dense, family, skip, skipped))
    tensors, packed = dict(dense.tensors), {}
    for module in linears:
        if module not in skipped:
            outputs, inputs = tensors.pop(f"{module}.weight").shape
            parts = format.layout(outputs, inputs, scheme)
            tensors |= {f"{module}.{part}": info for part, info in parts.items()}
            packed[module] = Packing(format.name, (outputs, inputs), scheme, tuple(parts))
    if not packed:
        raise refusal("`skip` leaves nothing to quantize", remedy="Narrow its patterns.")

    def within_decoder(modules: Sequence[str]) -> tuple[str, ...]:
        """Loaders rename what comes before `layers`, each in its own way."""
        return tuple(module.removeprefix(f"{family.decoder}.") for module in modules)

    in_blocks = [n.removesuffix(".weight") for n in tensors if n.startswith(f"{family.blocks}.")]
    selection = Selection(
        packed=within_decoder(list(packed)),
        skipped=within_decoder([name for name in linears if name in skipped]),
        routers=within_decoder([name for name in in_blocks if leaf(name) == "gate"]),
        towers=family.towers,
    )
    config = {**dense.config, "quantization_config": format.declare(scheme, selection)}
    return replace(dense, config=config, tensors=tensors, packed=packed)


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
