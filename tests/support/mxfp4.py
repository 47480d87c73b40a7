"""A tiny gpt-oss in the files that it is published in."""

import torch

from support import architectures, models

DECLARED = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


def save_gpt_oss(folder):
    """Its experts hold random codes, of about the size of the other weights."""

    def pack(tensors):
        for name in [n for n in tensors if n.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, groups, dtype=torch.uint8)

    models.save_model(architectures.tiny_model("gpt_oss"), folder, torch.bfloat16)
    models.edit_tensors(folder / "model.safetensors", pack)
    models.edit_json(folder / "config.json", quantization_config=DECLARED)
    return folder
