"""The parsers that a fine-tune's chat template calls for, as lines of a spec."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from quantship.checkpoint.folder import local_folder, side_files
from quantship.data.rows import Row
from quantship.data.template_text import template_in
from quantship.errors import QuantshipError
from quantship.lora.tokenizer import tokenizer_files
from quantship.planner.init.fine_tune import FineTune
from quantship.serving.parsers import has_think_tags, reasoning_parser, tool_call_parser
from quantship.system.files import read_bytes

_MAY_THINK = "  # If it thinks before it answers, give `serve` a `reasoning_parser: qwen3`.\n"
_TOKEN_LISTS = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")


def serve_lines(found: FineTune, rows: Sequence[Row]) -> str:
    """The template is the fine-tune's own, or else its base's."""
    try:
        own, bases = tokenizer_files(found.save), _side_files(found.base or str(found.save))
        template = found.record.chat_template or template_in(own) or template_in(bases)
        lists = (file for name, file in {**bases, **own}.items() if name in _TOKEN_LISTS)
        has_tokens = any(b'"</think>"' in read_bytes(file) for file in lists)
    except QuantshipError:  # planning says what cannot be read
        return ""
    parsers = {
        "tool_call_parser": tool_call_parser(template),
        "reasoning_parser": reasoning_parser(template, _has_reasoning(rows), has_tokens),
    }
    options = ", ".join(f"{option}: {parser}" for option, parser in parsers.items() if parser)
    text = f"  serve: {{{options}}} # as its chat template shows\n" if options else ""
    may_think = has_think_tags(template) and not parsers["reasoning_parser"]
    return text + (_MAY_THINK if may_think else "")


def _side_files(model: str) -> dict[str, Path]:
    """The side files that are at hand. Of a hub model, only the small ones are."""
    from quantship.checkpoint import hub

    with suppress(QuantshipError):
        is_local = Path(model).is_dir()
        folder = local_folder(Path(model)) if is_local else hub.remote_folder(hub.resolve(model))
        files = {name: folder.path / name for name in side_files(folder)}
        return {name: file for name, file in files.items() if file.exists()}
    return {}


def _has_reasoning(rows: Sequence[Row]) -> bool:
    replies = (m for row in rows for m in row.messages if m["role"] == "assistant")
    return any(m.get("reasoning_content") or "</think>" in str(m["content"]) for m in replies)
