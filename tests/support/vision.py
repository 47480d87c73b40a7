"""Tiny vision-language models, and rows with images."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import architectures, models

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<|vision|><|image|>' }}{% endfor %}"
    "<|end|>\n{% endfor %}"
)
TOWERS = {
    "qwen2_vl": {"embed_dim": 32, "hidden_size": 128},
    "qwen2_5_vl": {
        "hidden_size": 32,
        "out_hidden_size": 128,
        "intermediate_size": 60,
        "fullatt_block_indexes": [0],
    },
}


@dataclass(frozen=True)
class Processing:
    """What a published model's files say of images, with sizes to suit the tiny model."""

    marker: str  # what the chat template writes for an image
    tokens: dict  # by the config's key for each id, less `_token_id` or `_token_index`
    pixels: dict
    settings: dict


def _qwen(processor, patch):
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {"vision_start": "vision_start", "vision_end": "vision_end"}
    sizes = {"patch_size": patch, "size": {"shortest_edge": 56 * 56, "longest_edge": 128 * 128}}
    return Processing(
        "<|vision_start|><|image_pad|><|vision_end|>",
        {key: f"<|{name}|>" for key, name in names.items()},
        {"image_processor_type": "Qwen2VLImageProcessor", **sizes},
        {"processor_class": processor},
    )


# Where these are left out, vLLM does not normalize, and transformers takes its defaults.
NORMALIZED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
PROCESSING = {
    "qwen2_vl": _qwen("Qwen2VLProcessor", 14),
    "qwen2_5_vl": _qwen("Qwen2_5_VLProcessor", 14),
    **dict.fromkeys(
        ["qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"], _qwen("Qwen3VLProcessor", 16)
    ),
    "gemma3": Processing(
        "<start_of_image>",
        {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 64, "width": 64}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    ),
    "gemma4": Processing(
        "<|image|>",
        {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "video": "<|video|>"}
        | {"boa": "<|audio>", "eoa": "<audio|>", "audio": "<|audio|>"},
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70}
        | {"do_normalize": False},
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
    ),
    "mistral3": Processing(
        "[IMG]",
        {"image": "[IMG]", "image_break": "[IMG_BREAK]", "image_end": "[IMG_END]"},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 56}},
        {"processor_class": "PixtralProcessor", "patch_size": 14, "spatial_merge_size": 2},
    ),
    "llama4": Processing(
        "<|image|>",
        {"boi": "<|image_start|>", "eoi": "<|image_end|>", "image": "<|patch|>"},
        {"image_processor_type": "Llama4ImageProcessor"},
        {"processor_class": "Llama4Processor"},
    ),
}


def seeing_model(model_type, folder, **text_settings):
    """Save a type's tiny model with a tokenizer, template and processor like the published ones."""
    processing, tokenizer = PROCESSING[model_type], models.make_tokenizer()
    tokenizer.add_tokens(list(processing.tokens.values()), special_tokens=True)
    if model_type == "gemma3":  # vLLM looks these up
        tokenizer.add_tokens(["\n" * count for count in range(1, 5)])
    tokenizer.chat_template = TEMPLATE.replace("<|vision|><|image|>", processing.marker)
    architectures.tiny_model(model_type, **text_settings).half().save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    config = json.loads((folder / "config.json").read_text())
    ids = {
        key: tokenizer.convert_tokens_to_ids(token)
        for name, token in processing.tokens.items()
        for key in (f"{name}_token_id", f"{name}_token_index")
        if key in config
    }
    _as_published(config, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | ids))
    if model_type.startswith("gemma"):  # whose processors ask the tokenizer
        named = {f"{name}_token": token for name, token in processing.tokens.items()}
        models.edit_json(folder / "tokenizer_config.json", extra_special_tokens=named)
    (folder / "preprocessor_config.json").write_text(json.dumps(NORMALIZED | processing.pixels))
    (folder / "processor_config.json").write_text(json.dumps(processing.settings))
    return folder


def _as_published(config, weights):
    """Restore what vLLM needs, and a model that was built from a default config lacks."""

    def nest_tower(tensors):
        for name in [name for name in tensors if name.startswith("vision_tower.")]:
            tensors[name.replace(".", ".vision_model.", 1)] = tensors.pop(name)

    if config["model_type"] == "gemma3":
        models.edit_tensors(weights, nest_tower)


def qwen_vl(model_type, folder):
    torch.manual_seed(0)
    tokenizer = models.make_tokenizer()
    tokenizer.add_tokens(["<|vision|>", "<|image|>"], special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    config = AutoConfig.for_model(
        model_type,
        text_config=models.SHAPE | {"rope_parameters": rope, "initializer_range": 0.06},
        vision_config={"depth": 1, "num_heads": 2, "initializer_range": 0.06, **TOWERS[model_type]},
        vision_start_token_id=len(tokenizer) - 2,
        image_token_id=len(tokenizer) - 1,
    )
    model = AutoModelForImageTextToText.from_config(config).half()
    for saved in (model, tokenizer, Qwen2VLImageProcessorPil()):
        saved.save_pretrained(folder)
    return folder


def minicpm_v(folder):
    """With a model-written miniature of the remote code, which has the real one's interface."""
    roles = {"AutoConfig": "Config", "AutoModel": "Model", "AutoProcessor": "Processor"}
    auto_map = {role: f"remote_minicpmv.{name}" for role, name in roles.items()}
    models.save_module(models.minicpm_v(), folder, models.MINICPM_V_CONFIG | {"auto_map": auto_map})
    models.make_tokenizer().save_pretrained(folder)
    models.edit_json(folder / "tokenizer_config.json", tokenizer_class="MiniCPMVTokenizerFast")
    (folder / "preprocessor_config.json").write_text(json.dumps({"auto_map": auto_map}))
    shutil.copy(Path(__file__).with_name("remote_minicpmv.py"), folder)
    return folder


def image_rows(folder, count=6):
    """Images of several sizes, placed in both ways, and one row of text alone."""
    (folder / "images").mkdir(parents=True)
    rows = [{"messages": models.chats()[0]}]
    for number, (question, answer) in enumerate(models.chats()[1 : count + 1]):
        torch.manual_seed(number)
        pixels = torch.randint(256, (56 + 28 * (number % 3), 84, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / (name := f"images/{number}.png"))
        if number % 2:
            parts = [
                {"type": "image", "image": name},
                {"type": "text", "text": question["content"]},
            ]
            rows.append({"messages": [question | {"content": parts}, answer]})
        else:
            tagged = question | {"content": f"<image>{question['content']}"}
            rows.append({"messages": [tagged, answer], "images": [name]})
    return models.write_rows(folder / "rows.jsonl", rows)
