"""The published shapes of a dense model and of a mixture of experts."""

from itertools import product

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import TensorInfo

_COMMON = {"head_dim": 128, "tie_word_embeddings": False, "dtype": "bfloat16"}
SHAPES = {
    "8B": _COMMON
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "30B-A3B": _COMMON
    | {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "vocab_size": 151936,
    },
}


def describe(shape, **changes):
    """The checkpoint that transformers would save for a shape, with experts one by one."""
    config, shapes = SHAPES[shape] | changes, {}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    for name, tensor in model.state_dict().items():
        stack, _, joined = name.rpartition(".")
        if not stack.endswith(".experts"):
            shapes[name] = tuple(tensor.shape)
            continue
        linears = joined.replace("gate_up", "gate_proj up").split()
        for number, linear in product(range(len(tensor)), linears):
            size = (tensor.shape[1] // len(linears), tensor.shape[2])
            shapes[f"{stack}.{number}.{linear}.weight"] = size
    return ModelInfo(
        shape, config, {n: TensorInfo(config["dtype"], s) for n, s in shapes.items()}, {}
    )
