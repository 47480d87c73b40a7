"""Baichuan's and Qwen's tokenizers, which need remote code, as standard tokenizer files."""

from __future__ import annotations

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantship.checkpoint.description import ModelInfo
from quantship.errors import refusal
from quantship.system.files import read_bytes, read_json, write_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_VOCABULARIES = {"baichuan": "tokenizer.model", "qwen": "qwen.tiktoken"}
_SETTINGS, _GENERATION = "tokenizer_config.json", "generation_config.json"
_QWEN_SPECIAL = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>"),
    *(f"<|extra_{number}|>" for number in range(205)),
)
_CHATML = (
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>{{ '\\n' }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
# Its own chat code puts no end token between turns. The last reply gets one, as in training.
_BAICHUAN_CHAT = (
    "{% for m in messages %}{% if m.role == 'user' %}USER{% elif m.role == 'assistant' %}ASSISTANT"
    "{% endif %}{{ m.content }}{% if loop.last and m.role == 'assistant' %}{{ eos_token }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}ASSISTANT{% endif %}"
)
_SAMPLES = (
    "Hello, world! It's 2024.",
    " two  spaces,\ta tab\nand a line\n\n",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002 \U0001f642 caf\u00e9 \uff21\u2460",
)


def planned_side_files(model: ModelInfo) -> dict[str, Path]:
    """List the side files without remote code. Those yet to be made name the old vocabulary."""
    name = _VOCABULARIES[model.config["model_type"]]
    files = {n: path for n, path in model.side_files.items() if not n.endswith(".py")}
    if name in files and "tokenizer.json" not in files:
        source = files.pop(name)
        files.pop("special_tokens_map.json", None)
        files["tokenizer.json"] = source
        if _is_chat_model(model) and not _read(model, _SETTINGS).get("chat_template"):
            files.setdefault("chat_template.jinja", source)
    return files


def write_side_files(model: ModelInfo, folder: Path) -> dict[str, Path]:
    """Write the new tokenizer files into `folder`, and return all the planned files."""
    files, model_type = planned_side_files(model), model.config["model_type"]
    if "tokenizer.json" not in files:
        return files
    settings, generation = _read(model, _SETTINGS), _read(model, _GENERATION)
    settings.pop("auto_map", None)
    settings |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
    }
    if "tokenizer.json" not in model.side_files:
        source, files["tokenizer.json"] = files["tokenizer.json"], folder / "tokenizer.json"
        convert = _from_tiktoken if model_type == "qwen" else _from_sentencepiece
        tokenizer, template = convert(source, settings, generation)
        tokenizer.save(str(files["tokenizer.json"]))
        if files.get("chat_template.jinja") == source:
            files["chat_template.jinja"] = folder / "chat_template.jinja"
            files["chat_template.jinja"].write_text(template, encoding="utf-8")
    for name, content in ((_SETTINGS, settings), (_GENERATION, generation)):
        if content:
            write_json(folder / name, content)
            files[name] = folder / name
    return files


def _read(model: ModelInfo, name: str) -> dict[str, Any]:
    return read_json(model.side_files[name]) if name in model.side_files else {}


def _is_chat_model(model: ModelInfo) -> bool:
    generation = _read(model, _GENERATION)
    return generation.get("chat_format") == "chatml" or "user_token_id" in generation


def _from_tiktoken(
    source: Path, settings: dict[str, Any], generation: dict[str, Any]
) -> tuple[Tokenizer, str]:
    from tokenizers import normalizers
    from transformers.convert_slow_tokenizer import TikTokenConverter
    from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

    try:
        lines = (line.split() for line in read_bytes(source).splitlines() if line)
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    except ValueError:
        raise refusal("this is not a tiktoken vocabulary", source, "Fetch it again.") from None

    class Converter(TikTokenConverter):
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            return ranks  # tiktoken's own loader caches by path, and would miss a changed file

    converter: Any = Converter
    tokenizer = converter(source, PRETOKENIZE_REGEX, False, _QWEN_SPECIAL).converted()
    tokenizer.normalizer = normalizers.NFC()
    end_of_text, end_of_turn = len(ranks), len(ranks) + 2
    is_chat = generation.pop("chat_format", None) == "chatml"
    generation |= {"eos_token_id": [end_of_turn, end_of_text] if is_chat else end_of_text}
    generation.pop("max_new_tokens", None)  # vLLM would take it as a cap on every request
    settings |= {"eos_token": _QWEN_SPECIAL[2 if is_chat else 0], "pad_token": _QWEN_SPECIAL[0]}
    return tokenizer, _CHATML


def _from_sentencepiece(
    source: Path, settings: dict[str, Any], generation: Mapping[str, Any]
) -> tuple[Tokenizer, str]:
    from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
    from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors
    from transformers.tokenization_utils_base import generate_merges

    try:
        original = SentencePieceProcessor(model_proto=read_bytes(source))
    except RuntimeError:
        raise refusal("this is not a SentencePiece model", source, "Fetch it again.") from None
    proto = vars(sentencepiece_model_pb2)["ModelProto"].FromString(read_bytes(source))
    pieces, space = [piece.piece for piece in proto.pieces], "\u2581"
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    merges = generate_merges(vocabulary, {piece.piece: piece.score for piece in proto.pieces})
    unknown, prefixed = pieces[original.unk_id()], proto.normalizer_spec.add_dummy_prefix
    tokenizer = Tokenizer(
        models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence(
        [*([normalizers.Prepend(space)] if prefixed else []), normalizers.Replace(" ", space)]
    )
    undo = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*undo, *([decoders.Strip(" ", 1)] if prefixed else [])])
    for piece in proto.pieces:
        if piece.type in (piece.UNKNOWN, piece.CONTROL):
            tokenizer.add_special_tokens([AddedToken(piece.piece, normalized=False)])
    whole = (piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED)
    tokenizer.add_tokens([AddedToken(piece, normalized=not prefixed) for piece in whole])
    for text in _SAMPLES:
        if tokenizer.encode(text).ids != original.encode(text):
            cause = f"converted, this tokenizer would split {text!r} differently"
            raise refusal(cause, source, "Put a tokenizer.json for this model beside it.")

    start, end = pieces[original.bos_id()], pieces[original.eos_id()]
    if settings.get("add_bos_token", True):
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{start} $A", special_tokens=[(start, original.bos_id())]
        )
    settings |= {"bos_token": start, "eos_token": end, "unk_token": unknown, "pad_token": unknown}
    user, assistant = (pieces[generation.get(f"{r}_token_id", 0)] for r in ("user", "assistant"))
    return tokenizer, _BAICHUAN_CHAT.replace("USER", user).replace("ASSISTANT", assistant)
