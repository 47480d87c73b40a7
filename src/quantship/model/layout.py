"""A dense model's description, with some of its linears packed."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import Packing, Scheme, Selection, WritableFormat
from quantship.model.families import all_linears, family_of, routers


def packed_layout(
    dense: ModelInfo, format: WritableFormat, scheme: Scheme, modules: Sequence[str]
) -> ModelInfo:
    family, tensors, packed = family_of(dense), dict(dense.tensors), {}
    for module in modules:
        outputs, inputs = tensors.pop(f"{module}.weight").shape
        parts = format.layout(outputs, inputs, scheme)
        tensors |= {f"{module}.{part}": info for part, info in parts.items()}
        packed[module] = Packing(format.name, (outputs, inputs), scheme, tuple(parts))

    def within_decoder(names: Iterable[str]) -> tuple[str, ...]:
        """Loaders rename what comes before `layers`, each in its own way."""
        return tuple(name.removeprefix(f"{family.decoder}.") for name in names)

    selection = Selection(
        packed=within_decoder(packed),
        skipped=within_decoder(n for n in all_linears(dense, family) if n not in packed),
        routers=within_decoder(routers(dense, family)),
        towers=family.towers,
    )
    declared = format.declare(scheme, selection)
    config = {**dense.config, "quantization_config": declared}
    return replace(dense, config=config, tensors=tensors, packed=packed, declared=declared)
