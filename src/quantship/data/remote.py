"""Images for MiniCPM-V, whose processor and vision tower exist only as the model's own code.

That code runs only on `trust_remote_code: true`. It gives the language model's input embeddings,
and from there on everything is transformers' own Qwen2.
"""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoProcessor

from quantship.checkpoint.families import family_of
from quantship.checkpoint.reader import Checkpoint
from quantship.checkpoint.weightless import weightless
from quantship.data.pictures import Inputs, Processor
from quantship.errors import refusal


def remote_processor(checkpoint: Checkpoint) -> Processor:
    dense, family = checkpoint.dense(), family_of(checkpoint.info)
    try:
        processor = AutoProcessor.from_pretrained(checkpoint.path, trust_remote_code=True)
        config = AutoConfig.from_pretrained(checkpoint.path, trust_remote_code=True)
        with weightless():
            model: Any = AutoModel.from_config(config, trust_remote_code=True, dtype=torch.float32)
    except Exception as error:  # it is not our code, and was written for an older transformers
        cause = f"its own code does not load: {type(error).__name__}: {str(error).strip()[:200]}"
        remedy = "Install what it imports, or use text rows, which need none of that code."
        raise refusal(cause, checkpoint.path, remedy) from error
    needed = [
        n for n in dense.info.tensors if family.in_a_tower(n) or n.startswith(family.embedding)
    ]
    model.load_state_dict({n: dense.load(n).float() for n in needed}, strict=False, assign=True)
    model.eval()

    @torch.no_grad()
    def process(text: str, images: Sequence[Image.Image]) -> Inputs:
        inputs = processor([text], [list(images)], return_tensors="pt")
        return {
            "input_ids": inputs["input_ids"],
            "inputs_embeds": model.get_vllm_embedding(inputs)[0],
        }

    return process
