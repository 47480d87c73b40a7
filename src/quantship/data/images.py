"""Turn rows with images into model inputs, with a vision-language model's own processor."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModel, AutoProcessor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import Row
from quantship.errors import refusal
from quantship.model.families import family_of
from quantship.model.skeleton import weightless

Inputs = Mapping[str, torch.Tensor]


class Processor(Protocol):
    def __call__(self, text: str, images: Sequence[Image.Image]) -> Inputs:
        """Return `input_ids` with each image's placeholders, and the model's other inputs."""


def open_images(row: Row) -> list[Image.Image]:
    images = []
    for path in row.images:
        try:
            with Image.open(path) as image:
                images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except (OSError, Image.DecompressionBombError) as error:
            cause = f"the image cannot be read: {error}"
            raise refusal(cause, row.place, "Save it again as PNG or JPEG.") from None
    return images


def load_processor(model: ModelInfo, folder: Path, tokenizer: Any) -> Processor:
    if model.config["model_type"] in ("qwen2_vl", "qwen2_5_vl"):
        return _qwen_processor(model, folder, tokenizer)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)

    def process(text: str, images: Sequence[Image.Image]) -> Inputs:
        inputs = processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    return process


def _qwen_processor(model: ModelInfo, folder: Path, tokenizer: Any) -> Processor:
    """Assemble Qwen2-VL's processor, since its own needs torchvision, which only videos use."""
    patches: Any = Qwen2VLImageProcessorPil.from_pretrained(folder)
    placeholder = model.config["image_token_id"]

    def process(text: str, images: Sequence[Image.Image]) -> Inputs:
        inputs = dict(patches(list(images), return_tensors="pt"))
        counts = (inputs["image_grid_thw"].prod(1) // patches.merge_size**2).tolist()
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        if (ids == placeholder).sum() != len(counts):
            raise ValueError("the template does not give one placeholder for each image")
        repeats = torch.ones_like(ids).masked_scatter(ids == placeholder, torch.tensor(counts))
        ids = ids.repeat_interleave(repeats)[None]
        return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == placeholder).int()}

    return process


def minicpm_processor(checkpoint: Checkpoint) -> Processor:
    """Build MiniCPM-V's processor, which exists only as the model's own code, like its tower.

    That code runs only on `trust_remote_code: true`. It gives the language model's input
    embeddings, and from there on everything is transformers' own Qwen2.
    """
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
