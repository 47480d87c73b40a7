"""Discover the structures that quantship ships: `python -m support.known` in tests/ writes them."""

from dataclasses import replace

from transformers import AutoConfig

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import TensorInfo
from quantship.model import catalog
from quantship.model.discovery import discover
from quantship.model.sources import saved_shapes
from quantship.system.files import write_json

TYPES = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")


def entry(model_type):
    """One block of the type's default config."""
    model = ModelInfo("", AutoConfig.for_model(model_type, num_hidden_layers=1).to_dict(), {}, {})
    tensors = {name: TensorInfo("float16", shape) for name, shape in saved_shapes(model).items()}
    return {
        "tensors": sorted(name for name in tensors if not name.endswith(".bias")),
        "structure": catalog.to_json(discover(replace(model, tensors=tensors))),
    }


if __name__ == "__main__":
    write_json(catalog.KNOWN, {model_type: entry(model_type) for model_type in TYPES})
