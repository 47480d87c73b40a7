"""Model families as data: where the blocks are, and which linear layer does what."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.errors import refusal
from quantship.text import listed, natural_order


@dataclass(frozen=True)
class Sublayer:
    """Attention or the MLP: a norm, linears that all read it, then one linear out.

    Tensor parallelism splits the `inputs` by output row and the `output` by input column.
    """

    kind: Literal["attention", "mlp"]
    module: str
    norm: str
    inputs: tuple[str, ...]
    output: str
    adds_to_residual: bool = True  # false where another norm stands between the two

    @property
    def input_paths(self) -> tuple[str, ...]:
        return tuple(f"{self.module}.{name}" for name in self.inputs)

    @property
    def output_path(self) -> str:
        return f"{self.module}.{self.output}"


@dataclass(frozen=True)
class Family:
    sublayers: tuple[Sublayer, ...]
    tied_by_default: bool = False  # saved configs leave defaults out
    blocks: str = "model.layers"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    def linears(self, block: int) -> Iterator[str]:
        for sublayer in self.sublayers:
            for path in (*sublayer.input_paths, sublayer.output_path):
                yield f"{self.blocks}.{block}.{path}"


_ATTENTION = Sublayer(
    "attention", "self_attn", "input_layernorm", ("q_proj", "k_proj", "v_proj"), "o_proj"
)
_MLP = Sublayer("mlp", "mlp", "post_attention_layernorm", ("gate_proj", "up_proj"), "down_proj")
_LLAMA = Family((_ATTENTION, _MLP))
_GEMMA2 = Family(
    (
        replace(_ATTENTION, adds_to_residual=False),
        replace(_MLP, norm="pre_feedforward_layernorm", adds_to_residual=False),
    ),
    tied_by_default=True,
)

# By the config's `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": replace(_LLAMA, tied_by_default=True),
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
}


def family_of(model: ModelInfo) -> Family:
    """The model's family, once its tensors are seen to be all there."""
    model_type = model.config.get("model_type")
    if model_type not in FAMILIES:
        raise refusal(
            f"this step does not know the layout of `{model_type}` models",
            model.label,
            f"It works on: {', '.join(FAMILIES)}. `merge` and `publish` work on any model.",
        )
    family = FAMILIES[model_type]
    sizes = ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size")
    if unset := [key for key in sizes if not isinstance(model.config.get(key), int)]:
        remedy = "Use the config.json that was saved with the weights."
        raise refusal(f"the config gives no number for {listed(unset)}", model.label, remedy)
    if missing := _missing_tensors(model, family):
        remedy = "The checkpoint is incomplete. Copy it again, or redo the step that wrote it."
        raise refusal(f"tensors are missing: {listed(missing)}", model.label, remedy)
    return family


def block_count(model: ModelInfo) -> int:
    return int(model.config["num_hidden_layers"])


def all_linears(model: ModelInfo, family: Family) -> list[str]:
    return [name for block in range(block_count(model)) for name in family.linears(block)]


def linear_shape(model: ModelInfo, module: str) -> tuple[int, ...]:
    packing = model.packed.get(module)
    return packing.shape if packing else model.tensors[f"{module}.weight"].shape


def _missing_tensors(model: ModelInfo, family: Family) -> list[str]:
    names = as_dense(model, model.dtype).tensors.keys()
    modules = [family.embedding, family.final_norm, *all_linears(model, family)]
    if not model.config.get("tie_word_embeddings", family.tied_by_default):
        modules.append(family.head)
    expected = {f"{module}.weight" for module in modules}
    # Whatever one block has, such as a norm or a bias, they all need.
    prefix = f"{family.blocks}."
    in_a_block = {n.removeprefix(prefix).partition(".")[2] for n in names if n.startswith(prefix)}
    expected |= {f"{prefix}{i}.{name}" for i in range(block_count(model)) for name in in_a_block}
    return sorted(expected - names, key=natural_order)
