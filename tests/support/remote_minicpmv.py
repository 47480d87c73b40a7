"""Copied into a tiny model's folder as its remote code."""

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)

MARK = "(<image>./</image>)"
QUERIES = 4


class Config(Qwen2Config):
    model_type = "minicpmv"


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.llm = Qwen2ForCausalLM(config)
        self.resampler = torch.nn.ModuleDict({"kv_proj": torch.nn.Linear(64, 128, bias=False)})

    def get_vllm_embedding(self, data):
        embeddings = self.llm.model.embed_tokens(data["input_ids"])
        for pixels, (start, stop) in zip(
            data["pixel_values"][0], data["image_bound"][0], strict=True
        ):
            embeddings[0, start:stop] = self.resampler.kv_proj(pixels)
        return embeddings, None


class Processor:
    @classmethod
    def register_for_auto_class(cls):
        pass

    @classmethod
    def from_pretrained(cls, folder, **options):
        processor = cls()
        processor.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
        return processor

    def __call__(self, texts, images, return_tensors):
        before, after = map(self.tokenizer.encode, texts[0].split(MARK))
        pixels = list(images[0][0].convert("L").resize((64, QUERIES)).tobytes())
        return {
            "input_ids": torch.tensor([before + [0] * QUERIES + after]),
            "pixel_values": [[torch.tensor(pixels).view(QUERIES, 64) / 255]],
            "image_bound": [[(len(before), len(before) + QUERIES)]],
        }
