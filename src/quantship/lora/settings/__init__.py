"""What training changed besides the weights: the config, the tokenizer and the processor.

Each module finds the `Setting`s of one part that differ from the base's, and applies them.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.description import ModelInfo
from quantship.errors import Problem, RefusedError, refuse_any
from quantship.lora import tokenizer
from quantship.lora.adapter import read_record
from quantship.lora.settings.config import LENGTHS, config_settings, saved_config, with_config
from quantship.lora.settings.generation import STOPS, generation_settings, with_generation
from quantship.lora.settings.processor import processor_settings, with_processor
from quantship.lora.settings.setting import Part, Save, Setting
from quantship.lora.settings.tokens import ADDED, Numbering, token_settings, with_tokens
from quantship.model.kinds import task_of

TOKENIZER = "tokenizer"  # its name in `ignore`


@dataclass(frozen=True)
class Trained:
    """All that one adapter's folder says besides its weights."""

    folder: Path
    tokenizer: tokenizer.Files
    settings: Sequence[Setting]
    ignored: Sequence[Setting]


def read_trained(
    adapter: Path, saved: tokenizer.Files, base: ModelInfo, ignore: Collection[str]
) -> Trained:
    """Read an adapter's settings, and refuse those that cannot be applied and are not ignored.

    `saved` is the tokenizer that was saved with it.
    """
    record = read_record(adapter)
    own = {n: file for n, file in saved.items() if n not in ignore and TOKENIZER not in ignore}
    tokenizer.check_readable(own)
    found = [
        *(Setting(TOKENIZER, "", file) for name, file in saved.items() if name not in own),
        *(Setting(name, "", record.file, problem=p) for name, p in record.unrepeatable.items()),
        *config_settings(adapter, record, base, ignore),
        *token_settings(record, base, own),
        *(generation_settings(adapter, record, base, own) if task_of(base) == "generate" else ()),
        *processor_settings(adapter, record, base),
    ]
    ignored = [s for s in found if s.name in ignore or (s.file and s.file.name in ignore)]
    kept = [setting for setting in found if setting not in ignored]
    refuse_any(_with_way_out(s.problem, s.name) for s in kept if s.problem)
    return Trained(adapter, own, kept, ignored)


def _with_way_out(problem: Problem, name: str) -> Problem:
    way_out = f"To merge without it, add `ignore: [{name}]`."
    is_given = "`ignore" in problem.remedy
    return problem if is_given else replace(problem, remedy=f"{problem.remedy} {way_out}".strip())


def agreed(adapters: Sequence[Trained]) -> dict[Part, dict[str, Any]]:
    """Join the adapters' settings by part, or refuse those on which they disagree."""
    changes: dict[Part, dict[str, Any]] = {}
    first: dict[tuple[Part, str], Path] = {}
    problems = []
    for adapter, setting in ((a, s) for a in adapters for s in a.settings):
        if not (part := setting.part):
            continue
        name, value = setting.name, setting.value
        other = changes.setdefault(part, {}).setdefault(name, value)
        folder = first.setdefault((part, name), adapter.folder)
        if part == "generation" and name in STOPS:
            changes[part][name] = list(dict.fromkeys([*other, *value]))
        elif name in LENGTHS and isinstance(other, int) and isinstance(value, int):
            changes[part][name] = max(other, value)
        elif other != value:
            problems.append(_conflict(name, folder, adapter.folder))
    problems += [
        _conflict(name, first["config", name], folder)
        for name, folder in _not_shared(adapters)
        if saved_config(folder) or read_record(folder).bases  # which would have shown it
    ]
    refuse_any(problems)
    return changes


def _not_shared(adapters: Sequence[Trained]) -> Iterator[tuple[str, Path]]:
    """Yield each change to the arithmetic, with an adapter that does not record it."""
    own = {a.folder: {s.name for s in a.settings if s.part == "config"} for a in adapters}
    for name in sorted(set().union(*own.values()) - set(LENGTHS)):
        yield from ((name, folder) for folder, names in own.items() if name not in names)


def check_same_ids(adapters: Sequence[Trained], base: ModelInfo, taken: tokenizer.Files) -> None:
    """Refuse recorded tokens whose ids another adapter's tokenizer, the `taken` one, gave away."""
    old = set(tokenizer.added_tokens(base.side_files).values())
    saved = [text for _, text in sorted(tokenizer.added_tokens(taken).items()) if text not in old]
    for adapter, setting in (
        (a, s) for a in adapters if not a.tokenizer for s in a.settings if s.part
    ):
        recorded = [t for t, _ in setting.value if t not in old] if setting.name == ADDED else []
        if any(ours != theirs for ours, theirs in zip(recorded, saved, strict=False)):
            raise RefusedError(_conflict(ADDED, next(iter(taken.values())).parent, adapter.folder))


def _conflict(name: str, one: Path, other: Path) -> Problem:
    cause = f"it was trained with another `{name}` than {one}"
    return _with_way_out(Problem(cause, str(other), "Merge only adapters that agree."), name)


def setting_warnings(adapters: Sequence[Trained]) -> Iterator[str]:
    for name, folder in _not_shared(adapters):
        yield f"another adapter's `{name}` applies to {folder.name} too, which does not record it"
    for setting in (s for adapter in adapters for s in adapter.settings if s.is_doubtful):
        yield f"`{setting.name}` is not applied: {setting.remark}"


def with_settings(
    model: ModelInfo,
    own: tokenizer.Files,
    changes: Mapping[Part, Mapping[str, Any]],
    save: Save,
    numbering: Numbering,
) -> ModelInfo:
    """The model with its `own` tokenizer and these changes."""
    base, files = model.side_files, tokenizer.with_tokenizer(model.side_files, own)
    if own and (template := tokenizer.template_to_restore(base, files)):
        files[tokenizer.TEMPLATE] = save(tokenizer.TEMPLATE, template)
    config = with_config(model.config, changes.get("config", {}))
    model = replace(model, config=config, side_files=files)
    if "tokenizer" in changes:
        model = with_tokens(model, changes["tokenizer"], save, numbering)
    if own or "tokenizer" in changes:
        name = ADDED if ADDED in changes.get("tokenizer", ()) else TOKENIZER
        problems = tokenizer.tokens_without_rows(base, model)
        refuse_any(_with_way_out(problem, name) for problem in problems)
    if "generation" in changes:
        model = with_generation(model, changes["generation"], save)
    return with_processor(model, changes["processor"], save) if "processor" in changes else model
