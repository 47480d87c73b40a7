"""Model families as data: where the blocks are, and which linear layer does what."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from quantship.checkpoint.conventions import find_embedding_and_head, leaf, text_config
from quantship.checkpoint.description import ModelInfo, as_dense
from quantship.errors import refusal
from quantship.system.text import listed, natural_order


@dataclass(frozen=True)
class Sublayer:
    """Attention or the MLP: a norm, linears that all read it, then one linear out.

    Tensor parallelism splits the `inputs` by output row and the `output` by input column. The last
    rows of the last input (values, or the up projection) reach the output linearly.
    """

    kind: Literal["attention", "mlp", "experts"]
    module: str  # as the files name it; for experts, each is under `<module>.experts.<number>`
    norm: str
    inputs: tuple[str, ...]  # one name if they are fused
    output: str
    adds_to_residual: bool = True  # false where another norm stands between the two

    @property
    def input_paths(self) -> tuple[str, ...]:
        return tuple(f"{self.module}.{name}" for name in self.inputs)

    @property
    def output_path(self) -> str:
        return f"{self.module}.{self.output}"

    def expert(self, number: int) -> "Sublayer":
        return replace(self, kind="mlp", module=f"{self.module}.experts.{number}")


@dataclass(frozen=True)
class Family:
    sublayers: tuple[Sublayer, ...]
    tied_by_default: bool = False  # saved configs leave defaults out
    norm_offset: float = 0.0  # Gemma's norms multiply by 1 + weight
    towers: tuple[str, ...] = ()  # modules beside the language model, which stay unquantized
    text_type: str | None = None  # for remote code: the transformers type of its language model
    # Found in each checkpoint by `family_of`.
    decoder: str = ""
    head: str = ""

    @property
    def blocks(self) -> str:
        return f"{self.decoder}.layers"

    @property
    def embedding(self) -> str:
        return f"{self.decoder}.embed_tokens"

    def in_a_tower(self, name: str) -> bool:
        return any(f".{tower}." in f".{name}." for tower in self.towers)


_QKV, _GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
_ATTENTION = Sublayer("attention", "self_attn", "input_layernorm", _QKV, "o_proj")
_MLP = Sublayer("mlp", "mlp", "post_attention_layernorm", _GATE_UP, "down_proj")
_EXPERTS = replace(_MLP, kind="experts")
_LLAMA = Family((_ATTENTION, _MLP))
_GEMMA = replace(_LLAMA, tied_by_default=True, norm_offset=1.0)
_GEMMA2 = replace(
    _GEMMA,
    sublayers=(
        replace(_ATTENTION, adds_to_residual=False),
        replace(_MLP, norm="pre_feedforward_layernorm", adds_to_residual=False),
    ),
)
_MIXTRAL_EXPERTS = replace(_EXPERTS, module="block_sparse_moe", inputs=("w1", "w3"), output="w2")

# By the config's `model_type`.
FAMILIES = {
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA2,
    "phi3": Family(
        (replace(_ATTENTION, inputs=("qkv_proj",)), replace(_MLP, inputs=("gate_up_proj",)))
    ),
    "mixtral": Family((_ATTENTION, _MIXTRAL_EXPERTS)),
    "qwen3_moe": Family((_ATTENTION, _EXPERTS)),
    "qwen2_vl": replace(_LLAMA, towers=("visual",)),
    "qwen2_5_vl": replace(_LLAMA, towers=("visual",)),
    "idefics3": replace(_LLAMA, towers=("vision_model", "connector")),
    "minicpmv": replace(_LLAMA, towers=("vpm", "resampler"), text_type="qwen2"),
}
# Types that vLLM dropped, and the family that rewrites.py turns each into.
REWRITABLE = {"baichuan": "llama", "qwen": "qwen2"}


def family_of(model: ModelInfo) -> Family:
    """The model's family, once its tensors are seen to be all there."""
    model_type, config = model.config.get("model_type"), text_config(model.config)
    if model_type not in FAMILIES or (
        str(config.get("version", 2.6)) != "2.6" and model_type == "minicpmv"
    ):
        remedy = f"It works on: {', '.join(FAMILIES)}. `merge` and `publish` work on any model."
        if model_type in REWRITABLE:
            remedy = f"Put `- uses: align` above it, which rewrites it as {REWRITABLE[model_type]}."
        cause = f"this step does not know the layout of `{model_type}` models"
        raise refusal(cause, model.label, remedy)
    sizes = ("num_hidden_layers", "num_attention_heads", "hidden_size", "vocab_size")
    if unset := [key for key in sizes if not isinstance(config.get(key), int)]:
        remedy = "Use the config.json that was saved with the weights."
        raise refusal(f"the config gives no number for {listed(unset)}", model.label, remedy)
    dense = as_dense(model, model.dtype)
    embedding, head = find_embedding_and_head(dense.tensors) or ("model.embed_tokens", "lm_head")
    family = replace(
        FAMILIES[model_type], decoder=embedding.removesuffix(f".{leaf(embedding)}"), head=head
    )
    if missing := _missing_tensors(dense, family):
        remedy = "The checkpoint is incomplete. Copy it again, or redo the step that wrote it."
        raise refusal(f"tensors are missing: {listed(missing)}", model.label, remedy)
    return family


def block_count(model: ModelInfo) -> int:
    return int(text_config(model.config)["num_hidden_layers"])


def head_counts(model: ModelInfo) -> tuple[int, int]:
    """Query heads, and key and value heads."""
    config = text_config(model.config)
    return config["num_attention_heads"], config.get("num_key_value_heads") or config[
        "num_attention_heads"
    ]


def expert_count(model: ModelInfo) -> int:
    config = text_config(model.config)
    return int(config.get("num_experts") or config.get("num_local_experts") or 0)


def width_key(model: ModelInfo, kind: str) -> str:
    """The config's name for the width of an MLP or an expert."""
    is_apart = kind == "experts" and model.config["model_type"] != "mixtral"
    return "moe_intermediate_size" if is_apart else "intermediate_size"


def routers(model: ModelInfo, family: Family) -> list[str]:
    modules = (name.removesuffix(".weight") for name in model.tensors if ".gate." in name)
    return [m for m in modules if leaf(m) == "gate" and m.startswith(f"{family.blocks}.")]


def is_tied(model: ModelInfo, family: Family) -> bool:
    default = text_config(model.config).get("tie_word_embeddings", family.tied_by_default)
    return bool(model.config.get("tie_word_embeddings", default))


def sublayers_of(model: ModelInfo, family: Family, block: int) -> Iterator[Sublayer]:
    """Qwen3-MoE may have a plain MLP in some blocks."""
    for sublayer in family.sublayers:
        plain = f"{family.blocks}.{block}.{sublayer.output_path}"
        is_plain = plain in model.packed or f"{plain}.weight" in model.tensors
        yield replace(sublayer, kind="mlp") if sublayer.kind == "experts" and is_plain else sublayer


def units(model: ModelInfo, family: Family) -> Iterator[Sublayer]:
    """Every attention, MLP and single expert in the model, with its module's full name."""
    for block in range(block_count(model)):
        for sublayer in sublayers_of(model, family, block):
            named = replace(sublayer, module=f"{family.blocks}.{block}.{sublayer.module}")
            if named.kind == "experts":
                yield from map(named.expert, range(expert_count(model) or 1))
            else:
                yield named


def all_linears(model: ModelInfo, family: Family) -> list[str]:
    return [path for unit in units(model, family) for path in (*unit.input_paths, unit.output_path)]


def linear_shape(model: ModelInfo, module: str) -> tuple[int, ...]:
    packing = model.packed.get(module)
    return packing.shape if packing else model.tensors[f"{module}.weight"].shape


def widest_activation(model: ModelInfo, family: Family) -> int:
    """The most features that one token has at any point in a block, over all of its experts."""
    routes = int(text_config(model.config).get("num_experts_per_tok") or 1)
    return max(
        max(linear_shape(model, unit.output_path)) * (routes if ".experts." in unit.module else 1)
        for unit in units(model, family)
    )


def _missing_tensors(dense: ModelInfo, family: Family) -> list[str]:
    modules = [family.embedding, f"{family.decoder}.norm", *all_linears(dense, family)]
    if not is_tied(dense, family):
        modules.append(family.head)
    expected = {f"{module}.weight" for module in modules}
    # Whatever else one block has, such as a norm or a bias, they all need.
    pattern = re.compile(rf"{re.escape(family.blocks)}\.\d+\.(.*(?:norm\.weight|\.bias))")
    in_a_block = {found[1] for name in dense.tensors if (found := pattern.fullmatch(name))}
    expected |= {f"{family.blocks}.{i}.{n}" for i in range(block_count(dense)) for n in in_a_block}
    return sorted(expected - dense.tensors.keys(), key=natural_order)
