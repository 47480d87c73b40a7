"""Tiny classifiers and embedding models, and what transformers computes with them."""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForSequenceClassification

from support import models

MODULE = "sentence_transformers.models.{}"
MODES = ("cls_token", "mean_tokens", "max_tokens", "lasttoken")


def classifier(base, labels=3, **settings):
    """A classifier on `base`, with the random head that training starts from."""
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=labels, dtype=torch.float32, **settings
    ).eval()


def bare(base):
    return AutoModel.from_pretrained(base, dtype=torch.float32).eval()


def save_adapter(model, folder, task_type=None, **options):
    live = models.random_adapter(model, task_type=task_type, **options)
    live.save_pretrained(folder)
    return live


def add_modules(folder, mode="mean_tokens", dense=0, normalize=True):
    """Write sentence-transformers' files. Returns the Dense layer, which a tanh follows."""
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalize]
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{kind}" if n else "", "type": MODULE.format(kind)}
        for n, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    pooling = {f"pooling_mode_{name}": name == mode for name in MODES}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({"word_embedding_dimension": 128, **pooling, "include_prompt": True})
    )
    if not dense:
        return None
    layer, activation = torch.nn.Linear(128, dense), "torch.nn.modules.activation.Tanh"
    settings = {"in_features": 128, "out_features": dense, "bias": True}
    (folder / "2_Dense").mkdir()
    (folder / "2_Dense/config.json").write_text(
        json.dumps(settings | {"activation_function": activation})
    )
    save_file(layer.state_dict(prefix="linear."), folder / "2_Dense/model.safetensors")
    return layer


@torch.no_grad()
def scores(model, rows):
    return torch.cat([model(input_ids=row[None]).logits for row in rows])


@torch.no_grad()
def states(model, rows):
    return [model(input_ids=row[None]).last_hidden_state[0] for row in rows]
