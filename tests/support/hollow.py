"""Checkpoints of any size that take no room: a real header, and holes for the weights."""

import json

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import encode_header
from quantship.model.from_config import describe_from_config

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}


def described(config):
    """The tensors that a config implies."""
    declared = config.get("quantization_config", {})
    return describe_from_config(ModelInfo("model", config, {}, {}, declared=declared))


def write_hollow(model, folder):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(model.config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(encode_header(dict(model.tensors)))
        for name, tensor in model.tensors.items():
            start = file.tell()
            if name.endswith(".weight_shape"):
                shape = model.packed[name.rpartition(".")[0]].shape
                file.write(b"".join(size.to_bytes(8, "little") for size in shape))
            file.seek(start + tensor.size)
        file.truncate()
    return folder
