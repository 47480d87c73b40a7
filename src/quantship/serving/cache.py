"""The memory that one sequence takes in vLLM's cache on each rank, from shapes and the config."""

from dataclasses import dataclass

from quantship.checkpoint.conventions import Config, leaf, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.model.catalog import structure_of
from quantship.model.fusion import plain_linears
from quantship.model.sizes import head_counts, linear_shape
from quantship.model.structure import Block

PAGE = 16  # tokens
_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")
_STATE_COPIES = 2  # prefix caching keeps the one before
# One block in so many sees the whole context, where an older config does not list each block's.
_GLOBAL_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "gpt_oss": 2, "llama4_text": 4}


@dataclass(frozen=True)
class Attention:
    """What one layer keeps for each token."""

    values: int  # its keys and values together, or its latent vector
    heads: int  # ranks beyond this number hold copies
    window: int = 0  # 0 if it sees the whole context


@dataclass(frozen=True)
class Cache:
    """What a model keeps for a sequence."""

    attention: tuple[Attention, ...]
    state_bytes: int  # of its recurrent layers, whatever the length

    def size(self, tokens: int, ranks: int, itemsize: int, in_flight: int) -> int:
        """Compute one rank's bytes. A window also keeps the tokens that are being computed."""
        total = _STATE_COPIES * self.state_bytes // ranks
        for layer in self.attention:
            kept = min(tokens, layer.window + in_flight) if layer.window else tokens
            total += -(-kept // PAGE) * PAGE * itemsize * layer.values // min(ranks, layer.heads)
        return total


def cache_of(model: ModelInfo) -> Cache | None:
    """Describe a model's cache, or return None if its layers' names do not tell it."""
    blocks, config = structure_of(model).blocks, text_config(model.config)
    attention, state_bytes = [], 0
    for index, block in enumerate(
        blocks[: len(blocks) - (config.get("num_kv_shared_layers") or 0)]
    ):
        shapes = {leaf(name): linear_shape(model, name) for name in plain_linears(block)}
        if kept := _kept_by_attention(shapes, head_counts(model)[0]):
            attention.append(Attention(*kept, _window(config, index)))
        state_bytes += _state_bytes(model, block, config)
    return Cache(tuple(attention), state_bytes) if attention or state_bytes else None


def is_latent(model: ModelInfo) -> bool:
    """Whether it caches one latent vector in place of keys and values, as DeepSeek's MLA does."""
    return bool(text_config(model.config).get("kv_lora_rank"))


def _kept_by_attention(shapes: dict[str, tuple[int, ...]], heads: int) -> tuple[int, int] | None:
    """A block's cached values for each token, and how many heads they make."""
    if latent := shapes.get("kv_a_proj_with_mqa"):
        return latent[0], 1
    if not (output := shapes.get("o_proj") or shapes.get("out_proj") or shapes.get("dense")):
        return None
    if keys := shapes.get("k_proj"):  # Gemma 4 may store no v_proj, and caches values all the same
        values = keys[0] + shapes.get("v_proj", keys)[0]
    elif joined := shapes.get("qkv_proj") or shapes.get("query_key_value"):
        values = joined[0] - output[1]
    else:
        return None
    return values, max(1, heads * values // (2 * output[1]))


def _window(config: Config, index: int) -> int:
    sliding, chunk = config.get("sliding_window") or 0, config.get("attention_chunk_size") or 0
    if index < len(kinds := config.get("layer_types") or ()):
        return {"sliding_attention": sliding, "chunked_attention": chunk}.get(kinds[index], 0)
    every = config.get("sliding_window_pattern") or _GLOBAL_EVERY.get(config["model_type"])
    if isinstance(every, int) and (index + 1) % every == 0:
        return 0
    is_off = not config.get("use_sliding_window", not config["model_type"].startswith("qwen"))
    return 0 if is_off or index < config.get("max_window_layers", 0) else sliding or chunk


def _state_bytes(model: ModelInfo, block: Block, config: Config) -> int:
    """A recurrent layer's last inputs, in 16 bits, and its state, which may be in float32."""
    size, total = max(config.get(key) or 0 for key in _STATE_SIZES), 0
    for name in (name for name in plain_linears(block) if leaf(name) == "out_proj"):
        kernels = (f"{name.removesuffix('out_proj')}{conv}.weight" for conv in ("conv1d", "conv"))
        if kernel := next(filter(None, map(model.tensors.get, kernels)), None):
            total += 2 * kernel.count + 4 * size * linear_shape(model, name)[1]
    return total
