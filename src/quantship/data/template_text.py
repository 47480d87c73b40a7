"""A model's chat template as text, read without loading its tokenizer."""

from collections.abc import Mapping
from pathlib import Path

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import TEMPLATE_FOLDER
from quantship.system.files import read_bytes, read_json


def chat_template(model: ModelInfo) -> str:
    return template_in(model.side_files)


def template_in(files: Mapping[str, Path]) -> str:
    """Return the template, or all of them joined if it has several. It is empty if it has none."""
    if names := [n for n in files if n == "chat_template.jinja" or n.startswith(TEMPLATE_FOLDER)]:
        return "\n".join(read_bytes(files[name]).decode(errors="replace") for name in names)
    for name in ("chat_template.json", "tokenizer_config.json"):
        if name in files and (found := read_json(files[name]).get("chat_template")):
            return str(found)
    return ""
