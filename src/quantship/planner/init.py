"""The `init` command: write a first spec from what a trainer left behind."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.checkpoint.folder import local_folder, side_files
from quantship.data.rows import first_rows
from quantship.data.template_text import template_in
from quantship.errors import Problem, QuantshipError, refusal
from quantship.lora.adapter import find_adapter
from quantship.lora.bases import find_base
from quantship.lora.heads import task_shown
from quantship.lora.tokenizer import tokenizer_files
from quantship.lora.training_data import TrainingData, find_data
from quantship.planner.plan import Plan, make_plan
from quantship.serving.parsers import has_think_tags, reasoning_parser, tool_call_parser
from quantship.spec.loading import name_from
from quantship.spec.schema import spec_schema
from quantship.system.files import read_bytes, write_bytes, write_json

SCHEMA = "quantship.schema.json"
_ALIGN = "  - uses: align # so that it loads on the target, computing the same\n"
_REQUIRE = "    require: {max_kl: 0.5} # stops a ruined model; tighten it after the first run\n"
_PROMPTS = '    prompts: [{ask: "Who are you?"}] # add `expect:`, with words that it was taught\n'
_MAY_THINK = "  # If it thinks before it answers, give `serve` a `reasoning_parser: qwen3`.\n"
_TOKEN_LISTS = ("tokenizer.json", "tokenizer_config.json", "added_tokens.json")
_NO_DATA = (
    "found no training data, so the spec rounds to 8 bits and has no `evaluate`. "
    "For 4 bits, run `init` again with `--data FILE`."
)
_NO_DATA_FOR_A_GPU = (
    "found no training data, so the spec only rounds, and has no `evaluate`. "
    "To calibrate, run `init` again with `--data FILE`."
)
_AUTO = "    scheme: auto # the best for the GPU; `plan` says which, and why\n"
_NO_HELD_OUT = "found no held-out data, so `evaluate` reads the training file. Give it its own."


@dataclass(frozen=True)
class InitResult:
    path: Path
    notes: Sequence[str]
    problems: Sequence[Problem]  # what `plan` says of it


def init_spec(
    adapter: Path,
    sizes: Sequence[int],
    output: Path | None,
    model: str | None,
    data: Path | None,
    store: Path,
    gpu: str | None = None,
) -> InitResult:
    if not adapter.is_dir():
        raise refusal("there is no such folder", adapter, "Check the path.")
    if data and not data.is_file():
        raise refusal("there is no such file", data, "Check the path.")
    adapter = Path(os.path.abspath(adapter))  # noqa: PTH100 - a link stays a link
    name = name_from(output.stem if output else adapter.name)
    path = (output or Path(f"{name}.yaml")).absolute()
    if path.exists():
        raise refusal("this file exists", path, "Remove it, or choose another with `--output`.")
    newest = find_adapter(adapter).folder
    base, found = model or find_base(newest, path.parent), find_data(newest, Path.cwd())
    found = replace(found, training=data or found.training)
    generates = not task_shown(newest)
    gpu_line = f"  gpu: {gpu}\n" if gpu else ""
    top = (
        f"# yaml-language-server: $schema={SCHEMA}\n"
        f"name: {_yaml_string(name)}\n"
        f"model: {_yaml_path(Path(base), path) if Path(base).is_dir() else _yaml_string(base)}\n"
        "target:\n"
        f"{gpu_line}"
        f"  tensor_parallel: {list(sizes)} # every GPU count that it must serve on\n"
        f"{_serve_lines(newest, base, found.training) if generates else ''}"
        "steps:\n"
        "  - uses: merge\n"
        f"    adapter: {_yaml_path(adapter, path)}"
        " # each run takes its newest complete checkpoint\n"
    )
    rest = _later_steps(found, name, path, generates, has_gpu=bool(gpu))
    write_json(path.with_name(SCHEMA), spec_schema())
    plan, problems = _write_best(path, [top + rest, top + _ALIGN + rest], store)
    no_data = _NO_DATA_FOR_A_GPU if gpu else _NO_DATA
    notes = [no_data] if not found.training else [] if found.held_out else [_NO_HELD_OUT]
    if gpu and plan:  # what `auto` chose, and how that runs
        notes += plan.steps["quantize"].checked.warnings
        notes += [warning for verdict in plan.on_gpu.values() for warning in verdict.warnings]
    return InitResult(path, notes, problems)


def _serve_lines(adapter: Path, base: str, training: Path | None) -> str:
    """The parsers that the chat template calls for: the adapter's template, or else the base's."""
    try:
        own, bases = tokenizer_files(adapter), _side_files(base)
        template = template_in(own) or template_in(bases)
        lists = (file for name, file in {**bases, **own}.items() if name in _TOKEN_LISTS)
        has_tokens = any(b'"</think>"' in read_bytes(file) for file in lists)
    except QuantshipError:  # planning says what cannot be read
        return ""
    parsers = {
        "tool_call_parser": tool_call_parser(template),
        "reasoning_parser": reasoning_parser(template, _has_reasoning(training), has_tokens),
    }
    options = ", ".join(f"{option}: {parser}" for option, parser in parsers.items() if parser)
    text = f"  serve: {{{options}}} # as its chat template shows\n" if options else ""
    return text + (
        _MAY_THINK if has_think_tags(template) and not parsers["reasoning_parser"] else ""
    )


def _side_files(base: str) -> dict[str, Path]:
    """The base's side files that are at hand. Of a hub model, only the small ones are."""
    from quantship.checkpoint import hub

    with suppress(QuantshipError):
        is_local = Path(base).is_dir()
        folder = local_folder(Path(base)) if is_local else hub.remote_folder(hub.resolve(base))
        files = {name: folder.path / name for name in side_files(folder)}
        return {name: file for name, file in files.items() if file.exists()}
    return {}


def _has_reasoning(data: Path | None) -> bool:
    with suppress(QuantshipError, OSError):
        rows = first_rows(data) if data else []
        replies = (m for row in rows for m in row.messages if m["role"] == "assistant")
        return any(m.get("reasoning_content") or "</think>" in str(m["content"]) for m in replies)
    return False


def _later_steps(found: TrainingData, name: str, spec: Path, generates: bool, has_gpu: bool) -> str:
    system = f"    system: {_yaml_string(found.system)}\n" if found.system else ""
    text = "  - {uses: quantize, method: rtn, bits: 8} # 4 bits need `calibration: FILE`\n"
    if has_gpu or found.training:
        text = f"  - uses: quantize\n{_AUTO if has_gpu else ''}"
    if found.training:
        text += (
            "    calibration:\n"
            f"      data: {_yaml_path(found.training, spec)} # best of the fine-tune's own rows\n"
            f"{system and f'  {system}'}"
        )
    text += "  - uses: check-shards\n"
    if held_out := found.held_out or found.training:
        text += f"  - uses: evaluate\n    data: {_yaml_path(held_out, spec)}\n{system}"
        text += _REQUIRE if generates else ""
    text += f"  - uses: smoke\n{system}{_PROMPTS}" if generates else "  - uses: smoke\n"
    return text + f"  - uses: publish\n    to: {_yaml_string(f'exports/{name}')}\n"


def _yaml_path(file: Path, spec: Path) -> str:
    relative = os.path.relpath(file, spec.parent)
    return _yaml_string(str(file.absolute()) if relative.startswith("../../") else relative)


def _write_best(
    path: Path, texts: Sequence[str], store: Path
) -> tuple[Plan | None, Sequence[Problem]]:
    """Write the first text that plans. If none does, write the first and return its problems."""
    complaints = []
    for text in texts:
        write_bytes(path, text.encode())
        try:
            return make_plan(path, store), ()
        except QuantshipError as error:
            complaints.append(error.problems)
    write_bytes(path, texts[0].encode())
    return None, complaints[0]


def _yaml_string(value: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./@-]*", value) and value.lower() != "null"
    return value if is_plain else json.dumps(value.replace("${", "$${"), ensure_ascii=False)
