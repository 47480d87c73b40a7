"""Changes to the tokenizer that training recorded, but did not save as a whole tokenizer.

They are made in the base's own files, which so keep the form that the base's users can read.
"""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import CONFIG
from quantship.errors import refusal
from quantship.lora import tokenizer
from quantship.lora.settings.setting import Save, Setting
from quantship.lora.trainers.entry import TrainerRecord
from quantship.model.kinds import text_type
from quantship.system.files import read_json, write_json
from quantship.system.text import listed, shortened

ADDED, _RENAMED, _TEMPLATE = "added_tokens", "renamed_tokens", "chat_template"
_SAVE_IT = "Save the tokenizer that training used beside the adapter."
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")

# A model's added tokens by id, once these have joined them. Each is paired with being special.
Numbering = Callable[[ModelInfo, Sequence[tuple[str, bool]]], Mapping[int, Any]]


def token_settings(
    record: TrainerRecord, base: ModelInfo, own: tokenizer.Files
) -> Iterator[Setting]:
    """Yield what neither the base's tokenizer nor the adapter's `own` says already."""
    files = tokenizer.with_tokenizer(base.side_files, own)
    saved, roles = tokenizer.added_tokens(own), tokenizer.roles(files)
    if new := [t for t in record.added_tokens if t.content not in saved.values()]:
        pairs, names = [[t.content, t.special] for t in new], listed(t.content for t in new)
        yield Setting(ADDED, pairs, record.sources.get(ADDED), "tokenizer", remark=names)
    if saved and not tokenizer.is_whole(own):
        before = tokenizer.added_tokens(base.side_files)
        if renamed := [[id, text] for id, text in saved.items() if before.get(id, text) != text]:
            names = listed(text for _, text in renamed)
            yield Setting(_RENAMED, renamed, own.get(tokenizer.SETTINGS), "tokenizer", remark=names)
    for role, token in record.special_tokens.items():
        if role not in tokenizer.roles(own) and token != roles.get(role):
            yield Setting(role, token, record.sources.get("special_tokens"), "tokenizer")
    template = record.chat_template
    if template and not tokenizer.template(own) and template != tokenizer.template(files):
        file = record.sources.get(_TEMPLATE)
        yield Setting(_TEMPLATE, template, file, "tokenizer", remark="the trainer's")


def with_tokens(
    model: ModelInfo, changes: Mapping[str, Any], save: Save, numbering: Numbering
) -> ModelInfo:
    roles = {name: token for name, token in changes.items() if name.endswith("_token")}
    if renamed := dict(changes.get(_RENAMED, ())):
        model = _edited(model, save, tokenizer.FAST, lambda whole: _renamed(whole, renamed))
    if new := [*changes.get(ADDED, ()), *((token, True) for token in roles.values())]:
        model = _with_added(model, numbering(model, new), save)
    if roles:
        model = _edited(model, save, "special_tokens_map.json", lambda old: old | roles)
        file = model.side_files.get(tokenizer.SETTINGS)
        own = {
            tokenizer.SETTINGS: save(tokenizer.SETTINGS, (read_json(file) if file else {}) | roles)
        }
        model = replace(model, side_files={**model.side_files, **own})
    if _TEMPLATE in changes:
        own = {tokenizer.TEMPLATE: save(tokenizer.TEMPLATE, changes[_TEMPLATE])}
        model = replace(model, side_files=tokenizer.with_tokenizer(model.side_files, own))
    return model


def _edited(model: ModelInfo, save: Save, name: str, edit: Callable[[Any], Any]) -> ModelInfo:
    """Edit a file if the model has it. While planning, a hub model's may not be here yet."""
    if not (file := model.side_files.get(name)) or not file.exists():
        return model
    return replace(model, side_files={**model.side_files, name: save(name, edit(read_json(file)))})


def _renamed(whole: dict[str, Any], names: Mapping[int, str]) -> dict[str, Any]:
    added = [t | {"content": names.get(t["id"], t["content"])} for t in whole["added_tokens"]]
    vocabulary = whole["model"]["vocab"]
    if isinstance(vocabulary, dict):
        vocabulary = {names.get(id, text): id for text, id in vocabulary.items()}
    else:
        vocabulary = [(names.get(id, text), score) for id, (text, score) in enumerate(vocabulary)]
    return whole | {"added_tokens": added, "model": whole["model"] | {"vocab": vocabulary}}


def _with_added(model: ModelInfo, tokens: Mapping[int, Any], save: Save) -> ModelInfo:
    """List the added tokens in each of the files that list any."""
    entries = {
        id: {"content": token.content} | {flag: getattr(token, flag) for flag in _FLAGS}
        for id, token in sorted(tokens.items())
    }
    if not entries:
        return model
    in_order = [{"id": id, **entry} for id, entry in entries.items()]
    by_text = {entry["content"]: id for id, entry in entries.items()}
    model = _edited(model, save, tokenizer.FAST, lambda old: old | {ADDED: in_order})
    model = _edited(model, save, "added_tokens.json", lambda old: old | by_text)
    is_fast, key = tokenizer.FAST in model.side_files, "added_tokens_decoder"
    return _edited(
        model,
        save,
        tokenizer.SETTINGS,
        lambda old: old | {key: entries} if key in old or not is_fast else old,
    )


def numbered_quickly(model: ModelInfo, new: Sequence[tuple[str, bool]]) -> Mapping[int, Any]:
    """Number tokens for a plan, which loads no transformers. It needs a tokenizer.json."""
    from tokenizers import AddedToken, Tokenizer

    if not (file := model.side_files.get(tokenizer.FAST)) or not file.exists():
        return {}
    try:
        loaded = Tokenizer.from_file(str(file))
    except Exception as error:  # it raises nothing more specific
        raise refusal(f"the tokenizer does not load: {error}", file, "Fetch it again.") from None
    known = {token.content for token in loaded.get_added_tokens_decoder().values()}
    others = sorted(tokenizer.added_tokens(model.side_files).items())
    for text, special in [*((text, True) for _, text in others), *new]:
        if text not in known:
            loaded.add_tokens([AddedToken(text, special=special, normalized=not special)])
    return dict(loaded.get_added_tokens_decoder())


def numbered_as_trained(model: ModelInfo, new: Sequence[tuple[str, bool]]) -> Mapping[int, Any]:
    """Number tokens by transformers' class for the model, which may add some of its own first."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    kind: Any = PreTrainedTokenizerFast if text_type(model.config) else AutoTokenizer
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, CONFIG), model.config)
        for name, file in model.side_files.items():
            if "/" not in name:
                shutil.copyfile(file, Path(folder, name))
        try:
            loaded = kind.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError, TypeError, ImportError) as error:
            said = shortened(" ".join(str(error).split()), 200)
            cause = f"training added tokens, and the base's tokenizer does not load: {said}"
            raise refusal(cause, model.label, _SAVE_IT) from None
    known = set(loaded.added_tokens_encoder)
    for text, special in new:
        if text not in known:
            loaded.add_tokens(text, special_tokens=special)
    return dict(loaded.added_tokens_decoder)
