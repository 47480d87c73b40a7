"""Baichuan2 and first-generation Qwen: their files, and an independent forward pass."""

import base64
import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from torch.nn import functional
from transformers.convert_slow_tokenizer import bytes_to_unicode

from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.packed import PackedWeight

from support import models

HIDDEN, HEADS, LAYERS, WIDTH, VOCABULARY = 256, 4, 2, 384, 640
BASE = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
BASE |= {"vocab_size": VOCABULARY, "torch_dtype": "float16", "max_position_embeddings": 1024}
CONFIGS = {
    "baichuan": {"architectures": ["BaichuanForCausalLM"], "intermediate_size": WIDTH}
    | {"rms_norm_eps": 1e-3, "bos_token_id": 1, "eos_token_id": 2},
    "qwen": {"architectures": ["QWenLMHeadModel"], "intermediate_size": 2 * WIDTH}
    | {
        "layer_norm_epsilon": 1e-3,
        "rotary_emb_base": 500,
        "seq_length": 768,
        "use_logn_attn": True,
    },
}
NAMES = {
    "baichuan": "model.embed_tokens model.norm model.layers input_layernorm self_attn.W_pack"
    " self_attn.o_proj post_attention_layernorm mlp.gate_proj mlp.up_proj mlp.down_proj",
    "qwen": "transformer.wte transformer.ln_f transformer.h ln_1 attn.c_attn"
    " attn.c_proj ln_2 mlp.w2 mlp.w1 mlp.c_proj",
}
TEXTS = [m["content"] for chat in models.chats() for m in chat] + ["你好世界 the 12 kites"]


def random_weights(kind):
    torch.manual_seed(0)
    embedding, norm, blocks, *inner = NAMES[kind].split()
    shapes = {embedding: (VOCABULARY, HIDDEN), norm: (HIDDEN,), "lm_head": (VOCABULARY, HIDDEN)}
    sizes = [(HIDDEN,), (3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (HIDDEN,)]
    sizes += [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    for n in range(LAYERS):
        shapes |= {f"{blocks}.{n}.{name}": size for name, size in zip(inner, sizes, strict=True)}
    weights = {f"{m}.weight": 0.08 * torch.randn(s) + (len(s) == 1) for m, s in shapes.items()}
    if kind == "qwen":
        weights |= {
            f"{blocks}.{n}.attn.c_attn.bias": torch.randn(3 * HIDDEN) for n in range(LAYERS)
        }
    return {name: tensor.half() for name, tensor in weights.items()}


def forward(kind, weights, ids):
    embedding, final, blocks, ln1, qkv, out, ln2, gate, up, down = NAMES[kind].split()
    weights = {name: tensor.float() for name, tensor in weights.items()}
    half = HIDDEN // HEADS // 2
    theta = CONFIGS[kind].get("rotary_emb_base", 10000)
    angles = torch.arange(ids.shape[1])[:, None] * theta ** (-torch.arange(half) / half)

    def linear(x, name):
        return functional.linear(x, weights[f"{name}.weight"], weights.get(f"{name}.bias"))

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * weights[f"{name}.weight"]

    def rotated(x):
        turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones(()), angles)
        return torch.cat([turned.real, turned.imag], -1)

    x = weights[f"{embedding}.weight"][ids]
    for at in (f"{blocks}.{n}." for n in range(LAYERS)):
        heads = linear(norm(x, at + ln1), at + qkv).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + linear(mixed.transpose(1, 2).flatten(2), at + out)
        inner = norm(x, at + ln2)
        x = x + linear(
            functional.silu(linear(inner, at + gate)) * linear(inner, at + up), at + down
        )
    head = weights["lm_head.weight"]
    head = head / head.norm(dim=1, keepdim=True) if kind == "baichuan" else head
    return norm(x, final) @ head.T


def save(kind, folder, scheme=None):
    """Returns the weights that the files stand for. With a scheme, as AutoGPTQ would store them."""
    folder.mkdir()
    weights = random_weights(kind)
    stored = dict(weights)
    config = (
        BASE | CONFIGS[kind] | {"model_type": kind, "auto_map": {"AutoConfig": "remote.Config"}}
    )
    for name in [n for n, t in weights.items() if scheme and t.ndim == 2 and n.count(".") > 3]:
        groups = stored.pop(name).float().unflatten(1, (-1, scheme.group_size))
        scales = (groups.abs().amax(-1) / 7).half().float()
        codes = ((groups / scales[..., None]).round() + 8).flatten(1).byte()
        packed = PackedWeight(codes, scales, torch.full_like(scales, 8).byte(), scheme)
        weights[name], module = packed.dequantize(), name.removesuffix(".weight")
        stored |= {f"{module}.{p}": t for p, t in WRITABLE["gptq"].pack(packed).items()}
        stored.setdefault(f"{module}.bias", torch.zeros(len(codes)).half())
        config["quantization_config"] = {"quant_method": "gptq", "bits": 4, "sym": True}
        config["quantization_config"] |= {"group_size": scheme.group_size, "desc_act": False}
    save_file({n: t.contiguous() for n, t in stored.items()}, folder / "model.safetensors")
    generation = save_sentencepiece(folder) if kind == "baichuan" else save_tiktoken(folder)
    remote = {"auto_map": {"AutoTokenizer": ["remote.Tokenizer", None]}, "add_bos_token": False}
    files = {"config": config, "generation_config": generation, "tokenizer_config": remote}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    (folder / "remote.py").write_text("raise SystemExit('remote code was run')")
    return weights


def save_sentencepiece(folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        user_defined_symbols=["<reserved_106>", "<reserved_107>"],
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return {"user_token_id": 3, "assistant_token_id": 4, "eos_token_id": 2}


def tiktoken_ranks():
    octets = {letter: octet for octet, letter in bytes_to_unicode().items()}
    vocabulary = models.make_tokenizer().get_vocab()
    tokens = sorted((t for t in vocabulary if not t.startswith("<|")), key=vocabulary.get)
    assert set(tokens) >= set(pre_tokenizers.ByteLevel.alphabet())
    return {bytes(map(octets.get, token)): rank for rank, token in enumerate(tokens)}


def save_tiktoken(folder):
    lines = [base64.b64encode(token) + b" %d\n" % rank for token, rank in tiktoken_ranks().items()]
    (folder / "qwen.tiktoken").write_bytes(b"".join(lines))
    return {"chat_format": "chatml"}
