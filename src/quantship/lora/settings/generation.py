"""The tokens at which the fine-tune stops, and its trainer's own generation_config.json."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import Config, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.lora import tokenizer
from quantship.lora.folders import run_folders
from quantship.lora.settings.config import saved_config, with_config
from quantship.lora.settings.setting import Save, Setting
from quantship.lora.trainers.entry import TrainerRecord
from quantship.system.files import read_json
from quantship.system.text import listed

FILE = "generation_config.json"
END_TOKEN, END_IDS, REPLY_ENDS = "eos_token", "eos_token_id", "end_tokens"
STOPS = (END_TOKEN, REPLY_ENDS, END_IDS)  # lists, to which each adapter may add
_HARMLESS = ("transformers_version", "use_cache", "output_attentions", "output_hidden_states")
_CAPS = ("max_length", "max_new_tokens")  # of the trainer's own evaluations


def generation_settings(
    adapter: Path, record: TrainerRecord, base: ModelInfo, own: tokenizer.Files
) -> Iterator[Setting]:
    """Yield what the base's generation config lacks. `own` is the adapter's tokenizer."""
    file = next((f / FILE for f in run_folders(adapter) if (f / FILE).is_file()), None)
    if not (file or own or saved_config(adapter) or record.special_tokens or record.end_tokens):
        return
    before = _generation(base)
    stops = _ids(before)
    if file:
        saved = read_json(file)
        for name, value in saved.items():
            if value in (None, before.get(name)) or name in (*_HARMLESS, *STOPS) or name[:1] == "_":
                continue
            if name in _CAPS:
                yield Setting(name, value, file, remark="vLLM would cap every request at that")
            else:
                yield Setting(name, value, file, "generation")
        if new := [id for id in _ids(saved) if id not in stops]:
            yield Setting(END_IDS, new, file, "generation")
    if file := saved_config(adapter):
        known = [*stops, *_ids(base.config), *_ids(text_config(base.config))]
        saved = read_json(file)
        text = saved["text_config"] if isinstance(saved.get("text_config"), dict) else {}
        if new := [id for id in _ids(saved) or _ids(text) if id not in known]:
            yield Setting(END_IDS, new, file, "generation")
    yield from _end_tokens(record, base, own, stops)


def _end_tokens(
    record: TrainerRecord, base: ModelInfo, own: tokenizer.Files, stops: list[int]
) -> Iterator[Setting]:
    """Yield the tokenizer's end token, and those that closed training's replies, if new."""
    files = tokenizer.with_tokenizer(base.side_files, own)
    saved = tokenizer.roles(own).get(END_TOKEN)
    if token := saved or record.special_tokens.get(END_TOKEN):
        id = tokenizer.token_id(files, token)
        is_the_bases = token == tokenizer.roles(base.side_files).get(END_TOKEN)
        if id not in stops and not (id is None and is_the_bases):
            file = own.get(tokenizer.SETTINGS) if saved else record.sources.get("special_tokens")
            yield Setting(END_TOKEN, [token], file, "generation", remark=f"it stops at {token}")
    known = {text for id, text in tokenizer.added_tokens(files).items() if id not in stops}
    known |= {token.content for token in record.added_tokens}
    if new := [token for token in record.end_tokens if token in known]:
        file = record.sources.get(REPLY_ENDS)
        yield Setting(REPLY_ENDS, new, file, "generation", remark=f"it stops at {listed(new)}")


def _generation(model: ModelInfo) -> dict[str, Any]:
    """The generation config. Without the file, transformers makes one from config.json."""
    if FILE in model.side_files:
        return read_json(model.side_files[FILE])
    names = ("bos_token_id", END_IDS, "pad_token_id")
    configs = (text_config(model.config), model.config)
    return {name: c[name] for c in configs for name in names if c.get(name) is not None}


def _ids(settings: Config) -> list[int]:
    stated = settings.get(END_IDS)
    return [id for id in (stated if isinstance(stated, list) else [stated]) if type(id) is int]


def with_generation(model: ModelInfo, changes: Mapping[str, Any], save: Save) -> ModelInfo:
    """Put the fine-tune's stop tokens before the base's, and take its other settings."""
    before, config = _generation(model), model.config
    after = before | {name: value for name, value in changes.items() if name not in STOPS}
    after.pop("_from_model_config", None)  # or transformers may make it from config.json again
    tokens = [*changes.get(END_TOKEN, ()), *changes.get(REPLY_ENDS, ())]
    ends = [tokenizer.token_id(model.side_files, token) for token in tokens]
    if new := [id for id in (*ends, *_ids(changes)) if id is not None]:
        after[END_IDS] = list(dict.fromkeys([*new, *_ids(before)]))
        stated = text_config(config).get(END_IDS)
        ids = list(dict.fromkeys([*new, *stated])) if isinstance(stated, list) else new[0]
        config = with_config(config, {END_IDS: ids})
    return replace(model, config=config, side_files={**model.side_files, FILE: save(FILE, after)})
