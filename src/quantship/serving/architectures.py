"""The model types that our rules cover, and what transformers cannot tell of each.

The facts are from vLLM 0.35's model files, and tests/serving/test_oracle.py holds them to it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final, Literal

Kind = Literal["attention", "mlp", "experts", "shared expert", "other"]


@dataclass(frozen=True)
class Architecture:
    """How vLLM builds one model type."""

    generator: str  # the class that generates text
    pools: bool = False  # whether vLLM also converts its classifier and its bare model
    decoder: str = "model"  # vLLM's name for the module above `layers`
    # The settings that give each kind of MLP its width, or a whole fraction of it.
    widths: Mapping[Kind, str] = field(default_factory=lambda: {"mlp": "intermediate_size"})
    needs: Mapping[str, object] = field(default_factory=dict)  # settings that it has no code beyond
    # A tower is split among the ranks, copied to each with a flag, or always copied.
    tower: Literal["split", "copied on request", "copied"] = "split"
    tower_heads: int = 16  # if the config leaves them out
    quantizes_towers: bool = True  # unless the quantization config excludes them
    quantizes_routers: bool = False  # likewise
    drops_mtp: bool = False  # whether it passes over the tensors for speculative decoding
    renames_lists: bool = True  # whether the config's lists of modules are renamed as tensors are
    wraps_bare_names: bool = False  # whether a bare model's exact names in them get its `model.`
    unlisted_fusions: tuple[str, ...] = ()  # that it looks up there by their own name only
    tied: bool | None = None  # whether the head is the embedding, if it does not ask the config
    reorders_rotary_rows: bool = False  # of q and k, and only in weights and scales
    transposed_stacks: bool = False  # whether dense ones are experts x inputs x outputs
    scales_cache: bool = True  # whether its attention takes the scales of an FP8 cache
    shares_kv_heads: bool = True  # whether ranks can, where there are fewer of them than ranks
    expert_for_each_rank: bool = False  # whether it refuses fewer experts than ranks
    # `all` takes packed experts like any linear. `split` takes them only when each rank has a share
    # of every one, and does not report them as loaded.
    packed_experts: Literal["all", "split", "none"] = "all"

    @property
    def classes(self) -> tuple[str, ...]:
        stem = self.generator.removesuffix("ForCausalLM")
        pooling = (f"{stem}ForSequenceClassification", f"{stem}Model") if self.pools else ()
        return (self.generator, *pooling)


def _seeing(text: Architecture, stem: str, **changes: object) -> Architecture:
    """The multimodal model around a language model."""
    around = {"generator": f"{stem}ForConditionalGeneration", "decoder": "language_model.model"}
    return replace(text, **(around | {"pools": False} | changes))  # type: ignore[arg-type]


_SILU = {"hidden_act": "silu"}
_ONE_WIDTH: Mapping[Kind, str] = {"experts": "intermediate_size"}
_MOE: Mapping[Kind, str] = {"mlp": "intermediate_size", "experts": "moe_intermediate_size"}
_COPIED: Final = "copied on request"

_LLAMA = Architecture("LlamaForCausalLM", pools=True, wraps_bare_names=True)
_NATIVE = replace(_LLAMA, needs=_SILU, wraps_bare_names=False)  # Llama runs on transformers' code
_GEMMA_3 = Architecture("Gemma3ForCausalLM")
_GEMMA_4 = Architecture("Gemma4ForCausalLM", widths=_MOE)
_LLAMA_4 = Architecture(
    "Llama4ForCausalLM",
    widths={**_ONE_WIDTH, "mlp": "intermediate_size_mlp", "shared expert": "intermediate_size"},
    reorders_rotary_rows=True,
    transposed_stacks=True,
)
_QWEN_3 = replace(_NATIVE, generator="Qwen3ForCausalLM")
_QWEN_3_MOE = replace(
    _NATIVE,
    generator="Qwen3MoeForCausalLM",
    widths=_MOE,
    quantizes_routers=True,
    expert_for_each_rank=True,
)
_QWEN_3_NEXT = replace(
    _QWEN_3_MOE,
    generator="Qwen3NextForCausalLM",
    widths={**_MOE, "shared expert": "shared_expert_intermediate_size"},
    tied=False,
    drops_mtp=True,
)
_QWEN_3_5 = Architecture("Qwen3_5ForCausalLM", needs=_SILU, drops_mtp=True)
_QWEN_3_5_MOE = replace(_QWEN_3_NEXT, generator="Qwen3_5MoeForCausalLM", pools=False, tied=None)
_DEEPSEEK_3 = replace(
    _NATIVE,
    generator="DeepseekV3ForCausalLM",
    widths={**_MOE, "shared expert": "moe_intermediate_size"},
    tied=False,
    drops_mtp=True,
)

# By the config's `model_type`.
ARCHITECTURES = {
    "deepseek_v3": _DEEPSEEK_3,
    "gemma": replace(_LLAMA, generator="GemmaForCausalLM"),
    "gemma2": Architecture(
        "Gemma2ForCausalLM",
        pools=True,
        needs={"hidden_activation": "gelu_pytorch_tanh"},
        tied=True,
    ),
    "gemma3": _seeing(_GEMMA_3, "Gemma3", tower_heads=12),
    "gemma3_text": _GEMMA_3,
    "gemma4": _seeing(_GEMMA_4, "Gemma4", tower="copied"),
    "gemma4_text": _GEMMA_4,
    "glm4_moe": replace(_DEEPSEEK_3, generator="Glm4MoeForCausalLM"),
    "gpt_oss": Architecture(
        "GptOssForCausalLM",
        widths=_ONE_WIDTH,
        tied=False,
        transposed_stacks=True,
        shares_kv_heads=False,
        packed_experts="none",
    ),
    "granite": replace(_NATIVE, generator="GraniteForCausalLM"),
    "granitemoehybrid": Architecture(
        "GraniteMoeHybridForCausalLM",
        widths={**_ONE_WIDTH, "shared expert": "shared_intermediate_size"},
        needs=_SILU,
        renames_lists=False,
        packed_experts="split",
    ),
    "idefics3": _seeing(_LLAMA, "Idefics3", decoder="model.text_model"),
    "lfm2": Architecture("Lfm2ForCausalLM", pools=True, scales_cache=False),
    "llama": _LLAMA,
    "llama4": _seeing(_LLAMA_4, "Llama4", tower=_COPIED, quantizes_towers=False),
    "llama4_text": _LLAMA_4,
    "minicpmv": Architecture("MiniCPMV", decoder="llm.model", tower=_COPIED),
    "minimax_m2": Architecture(
        "MiniMaxM2ForCausalLM",
        widths=_ONE_WIDTH,
        tied=False,
        renames_lists=False,
        expert_for_each_rank=True,
    ),
    "ministral3": replace(_NATIVE, generator="Ministral3ForCausalLM"),
    "mistral": replace(_NATIVE, generator="MistralForCausalLM", wraps_bare_names=True),
    "mistral3": _seeing(_NATIVE, "Mistral3"),
    "mixtral": Architecture("MixtralForCausalLM", pools=True, widths=_ONE_WIDTH),
    "nemotron_h": Architecture(
        "NemotronHForCausalLM",
        widths={**_MOE, "shared expert": "moe_shared_expert_intermediate_size"},
        drops_mtp=True,
    ),
    "olmo3": replace(_LLAMA, generator="Olmo3ForCausalLM"),
    "phi3": replace(_LLAMA, generator="Phi3ForCausalLM"),
    "qwen2": replace(_LLAMA, generator="Qwen2ForCausalLM"),
    "qwen2_5_vl": _seeing(_NATIVE, "Qwen2_5_VL", tower=_COPIED),
    "qwen2_vl": _seeing(_NATIVE, "Qwen2VL", tower=_COPIED),
    "qwen3": _QWEN_3,
    "qwen3_5": _seeing(_QWEN_3_5, "Qwen3_5", tower=_COPIED),
    "qwen3_5_moe": _seeing(_QWEN_3_5_MOE, "Qwen3_5Moe", tower=_COPIED),
    "qwen3_5_moe_text": _QWEN_3_5_MOE,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_moe": _QWEN_3_MOE,
    "qwen3_next": _QWEN_3_NEXT,
    "qwen3_vl": _seeing(_QWEN_3, "Qwen3VL", tower=_COPIED),
    "qwen3_vl_moe": _seeing(
        _QWEN_3_MOE,
        "Qwen3VLMoe",
        tower=_COPIED,
        transposed_stacks=True,
        unlisted_fusions=("gate_up_proj",),
    ),
}
