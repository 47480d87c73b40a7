"""Turn rows with images into model inputs, with a vision-language model's own processor."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModel, AutoProcessor, ProcessorMixin
from transformers.models.auto import processing_auto
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from quantship.checkpoint.reader import Checkpoint
from quantship.data.rows import ImagePlaceError, Row, image_token
from quantship.errors import Problem, RefusedError, refusal
from quantship.model.catalog import structure_of
from quantship.model.skeleton import weightless

Inputs = Mapping[str, torch.Tensor]

_PROCESSORS = processing_auto.PROCESSOR_MAPPING_NAMES  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Processor:
    """Turns a text and its images into `input_ids`, with placeholders, and the other inputs."""

    process: Callable[[str, Sequence[Image.Image]], Inputs]
    marker: str  # what stands for an image in the text


def open_images(row: Row) -> list[Image.Image]:
    images = []
    for source in row.images:
        try:
            with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
                images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            cause, remedy = "the image cannot be read", "Save it again as PNG or JPEG."
            raise RefusedError(Problem(cause, row.place, remedy, quote=str(error))) from None
    return images


def load_processor(checkpoint: Checkpoint, tokenizer: Any) -> Processor:
    """Load the model's processor for still images, without torchvision where it can do without."""
    config = checkpoint.info.config
    try:
        settings, _ = ProcessorMixin.get_processor_dict(checkpoint.path)
        name = settings.get("processor_class") or _PROCESSORS[config["model_type"]]
        pixels = AutoImageProcessor.from_pretrained(checkpoint.path, trust_remote_code=False)
        if name == "PixtralProcessor":
            return _pixtral_processor(settings, pixels, tokenizer)
        if not hasattr(tokenizer, "image_token") and (token := image_token(config)) is not None:
            tokenizer.image_token = tokenizer.convert_ids_to_tokens(token)
        return _still_processor(getattr(transformers, name), settings, pixels, tokenizer)
    except (AttributeError, ImportError, KeyError, OSError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:200]
        cause = f"the image processor does not load: {type(error).__name__}: {reason}"
        remedy = "Save it again with `processor.save_pretrained`, or use rows of text alone."
        if "torchvision" in str(error).lower():
            remedy = "Install torchvision beside quantship, or use rows of text alone."
        raise refusal(cause, checkpoint.path, remedy) from error


def _still_processor(
    kind: Any, settings: Mapping[str, Any], pixels: Any, tokenizer: Any
) -> Processor:
    """Build a processor without its parts for sound and for video, which needs torchvision."""
    lenient: Any = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: 0})
    parts = {"image_processor": pixels, "tokenizer": tokenizer}
    processor = lenient.from_dict({**settings, **dict.fromkeys(kind.get_attributes()), **parts})

    def process(text: str, images: Sequence[Image.Image]) -> Inputs:
        inputs = processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
        )
        return {name: value for name, value in inputs.items() if name != "attention_mask"}

    return Processor(process, str(getattr(processor, "image_token", "<image>")))


def _pixtral_processor(settings: Mapping[str, Any], pixels: Any, tokenizer: Any) -> Processor:
    """Assemble Pixtral's and Mistral 3's processor, whose own module imports torchvision."""
    side = settings.get("patch_size", 16) * settings.get("spatial_merge_size", 1)
    patch = settings.get("image_token", "[IMG]")
    line_end = settings.get("image_break_token", "[IMG_BREAK]")
    end = settings.get("image_end_token", "[IMG_END]")

    def process(text: str, images: Sequence[Image.Image]) -> Inputs:
        inputs = dict(pixels(list(images), patch_size=side, return_tensors="pt"))
        written, *rest = text.split(patch)
        if len(rest) != len(images):
            raise ImagePlaceError("the template does not give one placeholder for each image")
        for (lines, columns), after in zip(inputs["image_sizes"] // side, rest, strict=True):
            written += line_end.join([patch * int(columns)] * int(lines)) + end + after
        ids = tokenizer.encode(written, add_special_tokens=False, return_tensors="pt")
        return inputs | {"input_ids": ids}

    return Processor(process, patch)


def minicpm_processor(checkpoint: Checkpoint) -> Processor:
    """Build MiniCPM-V's processor, which exists only as the model's own code, like its tower.

    That code runs only on `trust_remote_code: true`. It gives the language model's input
    embeddings, and from there on everything is transformers' own Qwen2.
    """
    dense, structure = checkpoint.dense(), structure_of(checkpoint.info)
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
        name
        for name in dense.info.tensors
        if structure.in_a_tower(name) or name.startswith(structure.embedding)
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

    return Processor(process, "(<image>./</image>)")
