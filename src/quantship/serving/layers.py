"""A model's linears as vLLM divides them among its ranks."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from quantship.checkpoint.conventions import Config, leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import Packing
from quantship.model.fusion import FUSED, fused, plain_linears
from quantship.model.sizes import head_counts, linear_shape
from quantship.model.stacks import expert_shape
from quantship.model.structure import Block, Mixture, Structure
from quantship.serving.architectures import Kind

OUTPUTS, INPUTS = 0, 1

# For each segment: its share of the axis, and the most pieces that it can be cut into.
Shares = tuple[tuple[int, int | None], ...]
EVENLY: Shares = ((1, None),)
WHOLE: Shares = ((1, 1),)

# By a linear's own name. Those in `_BY_SETTINGS` have segments that the config gives.
_MLP = {
    **dict.fromkeys(("gate_proj", "up_proj", "w1", "w3"), (OUTPUTS, EVENLY)),
    **dict.fromkeys(("gate_up_proj", "input_linear"), (OUTPUTS, EVENLY * 2)),
    **dict.fromkeys(("down_proj", "w2", "output_linear"), (INPUTS, EVENLY)),
}
_OTHERS = {
    **dict.fromkeys(("o_proj", "out_proj"), (INPUTS, EVENLY)),
    **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), (OUTPUTS, EVENLY)),
    **dict.fromkeys(("in_proj_qkvz", "in_proj_ba"), (OUTPUTS, EVENLY)),
    **dict.fromkeys(("in_proj_z", "in_proj_b", "in_proj_a"), (OUTPUTS, EVENLY)),
    **dict.fromkeys(("q_a_proj", "kv_a_proj_with_mqa", "shared_expert_gate"), (OUTPUTS, WHOLE)),
    **dict.fromkeys(("per_layer_input_gate", "per_layer_projection"), (OUTPUTS, WHOLE)),
    **dict.fromkeys(("fc1_latent_proj", "fc2_latent_proj"), (OUTPUTS, WHOLE)),
}
_ATTENTION = ("q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj")
_BY_SETTINGS = ("k_proj", "v_proj", "qkv_proj", "in_proj_qkv", "in_proj")


@dataclass(frozen=True)
class Segment:
    """A whole layer, or q, k, v, gate or up within a fused one. Each is divided on its own."""

    start: int
    size: int
    pieces: int  # fewer than the ranks where they share it, as with a key and value head


@dataclass(frozen=True)
class Layer:
    """A linear layer as vLLM shards it. Two that differ only in their block or expert are equal."""

    module: str = field(compare=False)
    role: str  # the last part of its name
    kind: Kind
    axis: int  # the one that is divided
    shape: tuple[int, ...]
    packing: Packing | None
    shares: Shares = EVENLY
    # All the layers of the module that vLLM makes of this one and others, if it does. A mixture's
    # are those of its first expert, and then those of any other that is packed differently.
    fused: tuple["Layer", ...] = ()

    @property
    def module_layers(self) -> tuple["Layer", ...]:
        return self.fused or (self,)

    @property
    def is_last(self) -> bool:
        """Whether its outputs end those of its module."""
        return self.role == self.module_layers[-1].role

    @property
    def is_replicated(self) -> bool:
        return self.shares == WHOLE and self.role not in _ATTENTION

    @property
    def width(self) -> int:
        """The width of the MLP or expert that the layer belongs to."""
        return self.shape[self.axis] // len(self.shares)

    def widened(self, width: int) -> "Layer":
        shape = list(self.shape)
        shape[self.axis] = width * len(self.shares)
        packing = self.packing and replace(self.packing, shape=tuple(shape))
        fused = tuple(layer.widened(width) for layer in self.fused)
        return replace(self, shape=tuple(shape), packing=packing, fused=fused)

    def segments(self, ranks: int) -> Iterator[Segment]:
        start, total = 0, sum(share for share, _ in self.shares)
        for share, most in self.shares:
            size = self.shape[self.axis] * share // total
            yield Segment(start, size, min(ranks, most or ranks))
            start += size


def unknown_linears(structure: Structure) -> list[str]:
    """List the linears of which we cannot say how vLLM divides them."""
    known = {*_MLP, *_OTHERS, *_BY_SETTINGS}
    return [n for block in structure.blocks for n in plain_linears(block) if leaf(n) not in known]


def is_in_an_mlp(linear: str) -> bool:
    """Whether a linear is part of an MLP, an expert or a shared expert."""
    return leaf(linear) in _MLP


def layer_counts(model: ModelInfo, structure: Structure) -> Counter[Layer]:
    """Count each kind and shape of layer."""
    counts = Counter[Layer]()
    for block in structure.blocks:
        counts.update(_plain_layers(model, block))
        for mixture in block.mixtures:
            counts.update(_expert_counts(model, mixture))
    return counts


def every_layer(model: ModelInfo, structure: Structure) -> Iterator[Layer]:
    """Yield every layer under its own name, those of experts in stacks included."""
    for block in structure.blocks:
        yield from _plain_layers(model, block)
        for mixture in block.mixtures:
            first = expert_layers(model, mixture)
            for number in range(mixture.count):
                for layer, name in zip(first, mixture.expert(number), strict=True):
                    yield replace(layer, module=name, packing=_packing(model, mixture, name))


def expert_layers(model: ModelInfo, mixture: Mixture) -> list[Layer]:
    """The layers of a mixture's first expert, the output last."""
    return list(_expert_counts(model, mixture))[: len(mixture.inputs) + 1]


def _expert_counts(model: ModelInfo, mixture: Mixture) -> dict[Layer, int]:
    """Count a mixture's layers, beginning with its first expert's."""
    stacks, roles = model.packed.get(mixture.name), len(mixture.inputs) + 1
    shape = stacks.shape if stacks else expert_shape(model, mixture)
    counts = Counter[Layer]()
    # Equal packings are mostly one object, and an id is far quicker to hash.
    ids = list(map(id, map(model.packed.get, mixture.linears)))
    is_uniform = ids == ids[:roles] * mixture.count
    for index, name in enumerate(mixture.linears[: roles if is_uniform else None]):
        axis, size = (INPUTS, shape) if index % roles == roles - 1 else (OUTPUTS, shape[::-1])
        layer = Layer(name, leaf(name), "experts", axis, size, _packing(model, mixture, name))
        counts[layer] += mixture.count if is_uniform else 1
    return {replace(layer, fused=tuple(counts)): count for layer, count in counts.items()}


def _packing(model: ModelInfo, mixture: Mixture, linear: str) -> Packing | None:
    return model.packed.get(linear) or model.packed.get(mixture.name)  # gpt-oss packs its stacks


def _plain_layers(model: ModelInfo, block: Block) -> Iterator[Layer]:
    layers = {}
    for name in (linears := plain_linears(block)):
        role, shape = leaf(name), linear_shape(model, name)
        kind: Kind = "attention" if role in _ATTENTION or ".self_attn." in name else "other"
        if role in _MLP:
            kind = "shared expert" if ".shared_" in name else "mlp"
        fixed = _MLP.get(role) or _OTHERS.get(role)
        axis, shares = fixed or (OUTPUTS, _shares(model, name, linears))
        layers[name] = Layer(name, role, kind, axis, shape, model.packed.get(name), shares)
    for module, names in fused(linears).items():
        if names[1:]:
            by_role = {leaf(name): layers[name] for name in names}
            # Where Gemma 4 stores no values' projection, vLLM loads that of the keys again.
            parts = tuple(by_role.get(role) or layers[names[-1]] for role in FUSED[leaf(module)])
            layers |= {name: replace(layers[name], fused=parts) for name in names}
    yield from layers.values()


def _shares(model: ModelInfo, name: str, linears: Sequence[str]) -> Shares:
    parent, _, role = name.rpartition(".")
    config, outputs = text_config(model.config), linear_shape(model, name)[0]
    # What the module's last linear reads: all heads' values, or the width of a state space.
    last = next(n for n in linears if n in (f"{parent}.o_proj", f"{parent}.out_proj"))
    inner = linear_shape(model, last)[1]
    if role == "in_proj_qkv":
        return (((outputs - inner) // 2, None),) * 2 + ((inner, None),)
    if role == "in_proj":
        return EVENLY * 3 if outputs == 3 * inner else _mamba_shares(config, outputs, inner)
    heads = head_counts(model)[0]
    if role == "qkv_proj":
        kv_heads = heads * (outputs - inner) // (2 * inner)
        return ((heads, None), (kv_heads, kv_heads), (kv_heads, kv_heads))
    return ((1, max(1, heads * outputs // inner)),)  # blocks may differ in their key heads


def _mamba_shares(config: Config, outputs: int, inner: int) -> Shares:
    """Gates, inputs, two projections for each group of heads, and a step size for each head."""
    heads, groups = mamba_counts(config)
    grouped = ((outputs - 2 * inner - heads) // 2, 1 if groups == 1 else None)
    return ((inner, None), (inner, None), grouped, grouped, (heads, None))


def mamba_counts(config: Config) -> tuple[int, int]:
    """The heads and the groups of a Mamba layer, with the defaults of each config class."""
    if config.get("model_type") == "nemotron_h":
        groups = config.get("n_groups", config.get("mamba_n_groups", 8))
        return config.get("mamba_num_heads", 128), groups
    return config.get("mamba_n_heads", 128), config.get("mamba_n_groups", 1)
