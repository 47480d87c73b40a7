"""Choose between the base's tokenizer and an adapter's, for the merged model.

Trainers save the tokenizer again whether or not it changed, in a form that an older transformers
may not read. So the base's files stay unless the adapter's mean something else.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quantship.checkpoint.folder import TEMPLATE_FOLDER, local_folder
from quantship.errors import refusal
from quantship.lora.folders import run_folders
from quantship.system.files import read_bytes, read_json

Files = Mapping[str, Path]

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "qwen.tiktoken")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_TEMPLATES = ("chat_template.jinja", "chat_template.json")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def _is_tokenizer_file(name: str) -> bool:
    return name in _VOCABULARIES + _SETTINGS + _TEMPLATES or name.startswith(f"{TEMPLATE_FOLDER}/")


def tokenizer_files(adapter: Path) -> Files:
    """Return the tokenizer files nearest to the adapter in its training run."""
    for folder in run_folders(adapter):
        if names := sorted(filter(_is_tokenizer_file, local_folder(folder).names)):
            return {name: folder / name for name in names}
    return {}


def check_vocabulary(files: Files, rows: int) -> None:
    if (last := max(_added_tokens(files), default=-1)) >= rows:
        raise refusal(
            f"its tokenizer has a token {last}, but the merged model would have only {rows} rows",
            next(iter(files.values())).parent,
            "Save the adapter again with `save_embedding_layers=True`.",
        )


def with_tokenizer(base: Files, adapter: Files) -> dict[str, Path]:
    """Return the base's side files, with the adapter's tokenizer in place of its own."""
    whole = not adapter.keys().isdisjoint(_VOCABULARIES)

    def is_replaced(name: str) -> bool:
        if name in _TEMPLATES or name.startswith(TEMPLATE_FOLDER):
            return _template(adapter) is not None  # a stale file would outrank the new template
        return whole and _is_tokenizer_file(name)

    return {name: path for name, path in base.items() if not is_replaced(name)} | dict(adapter)


def changed_tokenizer(base: Files, adapters: Sequence[Files]) -> tuple[Files, list[str]]:
    """Return the one tokenizer that differs from the base's and how, or nothing if none does."""
    changed = [(files, how) for files in adapters if files and (how := _differences(base, files))]
    for files, _ in changed[1:]:
        if how := _differences(changed[0][0], files):
            cause = f"the adapters' tokenizers differ in their {' and '.join(how)}"
            folder = next(iter(files.values())).parent
            raise refusal(cause, folder, "Merge only adapters that share a tokenizer.")
    return changed[0] if changed else ({}, [])


def _differences(base: Files, other: Files) -> list[str]:
    after = with_tokenizer(base, other)
    roles = [_roles(files) for files in (base, after)]
    differs = {
        "vocabulary": not _same_vocabulary(base, after),
        "added tokens": _new_tokens(base, after),
        "special tokens": any(
            roles[0].get(role, token) != token for role, token in roles[1].items()
        )
        or ("pad_token" in roles[1].keys() - roles[0].keys()),
        "chat template": _template(other) not in (None, _template(base)),
    }
    return [what for what, found in differs.items() if found]


def _json(files: Files, name: str) -> dict[str, Any]:
    return read_json(files[name]) if name in files else {}


def _same_vocabulary(one: Files, other: Files) -> bool:
    name = next((name for name in _VOCABULARIES if name in one and name in other), None)
    if name is None:
        return False
    if read_bytes(one[name]) == read_bytes(other[name]):
        return True
    if not name.endswith(".json"):
        return False
    first, second = (read_json(files[name]) for files in (one, other))
    if name == "tokenizer.json":
        first, second = (whole.get("model", {}).get("vocab") for whole in (first, second))
    return first == second


def _added_tokens(files: Files) -> dict[int, str]:
    listed = _json(files, "tokenizer_config.json").get("added_tokens_decoder", {})
    return {
        **{id: text for text, id in _json(files, "added_tokens.json").items()},
        **{int(id): token["content"] for id, token in listed.items()},
        **{t["id"]: t["content"] for t in _json(files, "tokenizer.json").get("added_tokens", ())},
    }


def _new_tokens(base: Files, other: Files) -> bool:
    return not _added_tokens(other).items() <= _added_tokens(base).items()


def _roles(files: Files) -> dict[str, str]:
    settings = _json(files, "special_tokens_map.json") | _json(files, "tokenizer_config.json")
    tokens = {role: settings[role] for role in _ROLES if settings.get(role)}
    return {role: t["content"] if isinstance(t, dict) else t for role, t in tokens.items()}


def pad_token_id(files: Files) -> int | None:
    pad = _roles(files).get("pad_token")
    return next((id for id, text in _added_tokens(files).items() if text == pad), None)


def _template(files: Files) -> object:
    if "chat_template.jinja" in files:
        return (
            read_bytes(files["chat_template.jinja"])
            .decode("utf-8-sig", "replace")
            .replace("\r\n", "\n")
        )
    settings = _json(files, "chat_template.json") | _json(files, "tokenizer_config.json")
    return settings.get("chat_template")


def template_to_restore(base: Files, merged: Files) -> str | None:
    """Return the base's chat template, if it was inside a tokenizer config that was replaced."""
    template = _template(base)
    return template if isinstance(template, str) and _template(merged) is None else None
