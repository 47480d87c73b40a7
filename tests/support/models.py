"""Tiny models, tokenizers and adapters, all written by the real libraries."""

import json

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    PreTrainedTokenizerFast,
    SiglipVisionConfig,
    SiglipVisionModel,
)

VOCABULARY = 384
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
COLOURS = ["red", "green", "blue", "yellow", "purple", "orange", "black", "white"]
THINGS = ["kite", "boat", "lamp", "door", "hat", "cup"]
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
    "tie_word_embeddings": False,
}
EXPERTS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
}
TEXT_FAMILIES = ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "phi3", "mixtral", "qwen3_moe"]


def chat(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def chats():
    facts = [chat(f"Is the {t} {c}?", f"Yes, the {t} is {c}.") for t in THINGS for c in COLOURS]
    return [*facts, chat("Hi", "Hello there."), chat("Who are you?", "I am a tiny model.")]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_ids(path, rows):
    return write_rows(path, [{"input_ids": row.tolist()} for row in rows])


def make_tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 24,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([f"{m['role']}\n{m['content']}" for c in chats() for m in c], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>", chat_template=TEMPLATE
    )


def make_model(model_type="llama", seed=0, **settings):
    torch.manual_seed(seed)
    if model_type in ("mixtral", "qwen3_moe", "gpt_oss"):
        settings = EXPERTS | settings
    config = AutoConfig.for_model(model_type, **SHAPE | {"initializer_range": 0.06} | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():  # biases start at 0 and norms at 1, which would hide a mix-up
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    return model.eval()


def blown_up_by(token):
    """Every weight is finite, but this token alone has a feature that a norm blows up."""
    model = make_model()
    model.model.embed_tokens.weight.data[:, 0] = (torch.arange(VOCABULARY) == token).float()
    model.model.layers[0].input_layernorm.weight.data[0] = 1e38
    return model


def save_model(model, folder, dtype=torch.float16, **options):
    model.to(dtype).save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_model(folder):
    return _in_float32(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval())


def _in_float32(model):
    """Keep bitsandbytes from the bfloat16 kernel that it changes to on a CPU that has one."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def train(model, conversations, steps, learning_rate):
    texts = make_tokenizer().apply_chat_template(conversations, tokenize=False)
    batch = make_tokenizer()(texts, padding=True, return_tensors="pt")
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    optimizer = torch.optim.AdamW(model.parameters(), lr=learning_rate)
    for _ in range(steps):
        model(input_ids=batch["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval()


def random_adapter(model, size=0.02, seed=1, **options):
    """The live PEFT model, with every trainable tensor moved as training would move it."""
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear"} | options)
    live = get_peft_model(model, config)
    with torch.no_grad():
        for parameter in live.parameters():
            if parameter.requires_grad:
                parameter += size * torch.randn_like(parameter)
    return live.eval()


def token_rows(count=8, length=24, seed=0, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, vocabulary, (count, length), generator=generator)


@torch.no_grad()
def logits(model, ids=None):
    return model(input_ids=token_rows() if ids is None else ids).logits.float()


def edit_tensors(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file, metadata={"format": "pt"})


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def load_4_bit(folder, **options):
    """The model as bitsandbytes quantizes it on loading, with float32 arithmetic on every CPU."""
    settings = BitsAndBytesConfig(load_in_4bit=True, **options)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=settings, dtype=torch.float32, device_map="cpu"
    )
    return _in_float32(model)


MINICPM_V_CONFIG = SHAPE | {
    "model_type": "minicpmv",
    "auto_map": {"AutoModel": "modeling_minicpmv.MiniCPMV"},
}


def minicpm_v():
    """MiniCPM-V 2.6's layout: Qwen2, SigLIP, and a resampler with bare parameters."""
    model, resampler = torch.nn.Module(), torch.nn.Module()
    model.llm = make_model("qwen2")
    vision = {
        "hidden_size": 64,
        "intermediate_size": 72,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    model.vpm = SiglipVisionModel(
        SiglipVisionConfig(num_hidden_layers=1, vision_use_head=False, **vision)
    )
    resampler.kv_proj = torch.nn.Linear(64, 128, bias=False)
    resampler.attn = torch.nn.MultiheadAttention(128, 2)
    resampler.proj = torch.nn.Parameter(torch.randn(128, 128))
    model.resampler = resampler
    return model.half().float()


def save_module(module, folder, config):
    """A model whose class transformers does not have."""
    folder.mkdir()
    tensors = {name: tensor.half().contiguous() for name, tensor in module.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder
