"""Tiny vision-language models, and rows with images."""

import json
import shutil
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from support import models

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
