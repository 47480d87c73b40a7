"""What tensor names mean across all models, including those of no known family."""

import re
from collections.abc import Collection, Mapping
from typing import Any

Config = Mapping[str, Any]

# An attention module's tensors for an FP8 cache. ModelOpt gives them to its projections.
CACHE_PARTS = frozenset(
    "q_scale k_scale v_scale kv_scale prob_scale q_zero_point k_zero_point v_zero_point".split()
)
_EMBEDDINGS = "embed_tokens wte word_embeddings tok_embeddings embed_in embeddings embed".split()
_HEADS = "lm_head embed_out output output_layer head unembed".split()
_TOWERS = {
    "projector": r"resampler|projector|connector|merger|mlp1",
    "vision": r"vision|visual|vpm",
    "audio": r"audio|apm",
}
_WRAPPERS = frozenset(
    "base_model model module _orig_mod language_model llm transformer vision_model".split()
)
_RENAMED = {"block_sparse_moe": "mlp", "embed_out": "lm_head"}
_EXPERT_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # Mixtral's files
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "btlm", "jais")
_LLAMA_LIKE = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "gemma", "gemma2", "phi3")


def leaf(module: str) -> str:
    return module.rpartition(".")[2]


def canonical_name(name: str) -> str:
    """Strip the wrappers and renames that come and go between libraries and releases."""
    parts = name.split(".")
    first_index = next((i for i, part in enumerate(parts) if part.isdigit()), len(parts))
    kept = [part for i, part in enumerate(parts) if i > first_index or part not in _WRAPPERS]
    renamed = _RENAMED | _EXPERT_NAMES if "experts" in parts else _RENAMED
    return ".".join(renamed.get(part, part) for part in kept)


def text_config(config: Config) -> Config:
    """Return the language model's settings, which may be at the top, nested, or both."""
    return {**config, **(config.get("text_config") or config.get("llm_config") or {})}


def method_of(declared: Config) -> str:
    """A config's `quant_method` in lower case, with ModelOpt's several spellings as one."""
    method = str(declared.get("quant_method") or "").lower()
    return "modelopt" if method.startswith("modelopt") else method


def tower(name: str) -> str:
    return next((tower for tower, words in _TOWERS.items() if re.search(words, name)), "language")


def is_conv1d(config: Config, module: str) -> bool:
    """Whether the module is GPT-2's Conv1D, which stores inputs first.

    Qwen's and BigCode's layers have the same names, and do not.
    """
    return config.get("model_type") in _CONV1D_MODELS and leaf(module).startswith(("c_", "q_attn"))


def is_unbiased(config: Config, module: str) -> bool:
    """Whether the architecture is known to give this linear no bias."""
    if config.get("model_type") not in _LLAMA_LIKE:
        return False
    if ".mlp." in module:
        return not config.get("mlp_bias")
    if config["model_type"] == "qwen2":
        return leaf(module) == "o_proj"
    return ".self_attn." in module and not config.get("attention_bias")


def find_embedding_and_head(names: Collection[str]) -> tuple[str, str] | None:
    """Name the modules of the token embedding and the head, which a tied model need not store."""
    endings = tuple(f"{name}.weight" for name in (*_EMBEDDINGS, *_HEADS))
    modules = [
        name.removesuffix(".weight")
        for name in names
        if name.endswith(endings) and tower(name) == "language" and not re.search(r"\.\d+\.", name)
    ]
    named = {leaf(module): module for module in reversed(modules) if not module.startswith("mtp")}
    embedding = next((named[name] for name in _EMBEDDINGS if name in named), None)
    if not embedding:
        return None
    owner = re.fullmatch(r"(.+\.)model\.embed_tokens", embedding)
    unstored = f"{owner[1] if owner else ''}lm_head"
    return embedding, next((named[name] for name in _HEADS if name in named), unstored)
