"""Load a model's tokenizer, and find the special tokens that open and end a text."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.errors import refusal
from quantship.model.kinds import text_type
from quantship.system.files import read_json

Tokenizer = Any  # transformers' tokenizer classes share no useful type


def load_tokenizer(
    folder: Path, config: Mapping[str, Any], has_tower: bool, as_saved: bool = False
) -> Tokenizer:
    """Load it as vLLM does, or `as_saved` in tokenizer.json, whatever class its config names."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    # A remote tokenizer class adds only helpers to what tokenizer.json says.
    kind: Any = PreTrainedTokenizerFast if as_saved or text_type(config) else AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises nothing narrower
        reason = str(error).strip().partition("\n")[0]
        remedy = "Save it again with `save_pretrained`, so that it has a tokenizer.json."
        raise refusal(f"the tokenizer does not load: {reason}", folder, remedy) from error
    if (of_processor := folder / "chat_template.json").exists() and (
        has_tower or not tokenizer.chat_template
    ):
        tokenizer.chat_template = read_json(of_processor).get("chat_template")
    return tokenizer


def end_token_ids(folder: Path, config: Mapping[str, Any]) -> set[int]:
    """The tokens at which a model's configs say that it stops."""
    generation = folder / "generation_config.json"
    settings = (config, text_config(config), read_json(generation) if generation.exists() else {})
    named = (each.get("eos_token_id") for each in settings)
    ids = (i for each in named for i in (each if isinstance(each, list) else [each]))
    return {i for i in ids if isinstance(i, int)}


def added_around(tokenizer: Tokenizer) -> tuple[Sequence[int], Sequence[int]]:
    """The tokens that the tokenizer puts before a text, and those that it puts after."""
    probe = tokenizer("a", return_special_tokens_mask=True)
    ids, is_added = probe["input_ids"], [*probe["special_tokens_mask"], 0]
    start = is_added.index(0)
    return ids[:start], [
        id for id, added in zip(ids[start:], is_added[start:-1], strict=True) if added
    ]
