"""Edit the files that a trainer saves beside an adapter."""

import json
from dataclasses import replace

import torch
from transformers import AutoConfig

from quantship.lora import settings

from support import models
from support.merging import assert_close, load_strictly

SPARE = len(models.make_tokenizer())  # the first row that no token has
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


def read(file):
    return json.loads(file.read_text())


def write(file, content):
    file.write_text(json.dumps(content))


def save_config(base, adapter, **changes):
    write(adapter / "config.json", read(base / "config.json") | changes)


def key_of(checked):
    return checked.facts, sorted(checked.inputs)


def as_transformers_4(folder):
    config = read(folder / "config.json")
    text = config.get("text_config", config)
    rope = text.pop("rope_parameters")
    if local := rope.pop("sliding_attention", None):
        rope, text["rope_local_base_freq"] = rope["full_attention"], local["rope_theta"]
    text["rope_theta"] = rope.pop("rope_theta")
    text["rope_scaling"] = {**rope, "type": "mrope"} if "mrope_section" in rope else None
    write(folder / "config.json", config)


def recording(monkeypatch, **fields):
    real = settings.read_record
    monkeypatch.setattr(settings, "read_record", lambda folder: replace(real(folder), **fields))


def live_with(base, adapter, **changes):
    """The live PEFT model of an adapter that was trained with these changes to the config."""
    config = AutoConfig.from_pretrained(base)
    if scaling := changes.pop("rope_scaling", None):
        config.rope_parameters.get("full_attention", config.rope_parameters).update(scaling)
    config.update(changes)
    model = models.AutoModelForCausalLM.from_pretrained(base, config=config, dtype=torch.float32)
    live = models.random_adapter(model)
    live.save_pretrained(adapter)
    return live


def assert_is_live(ran, live, base):
    assert_close(*map(models.logits, (load_strictly(ran.path), live, models.load_model(base))))
