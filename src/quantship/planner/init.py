"""The `init` command: write a first spec from what a trainer left behind."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from quantship.errors import Problem, QuantshipError, refusal
from quantship.lora.adapter import find_adapter
from quantship.lora.heads import task_shown
from quantship.lora.trainers import TrainingData, find_base, find_data
from quantship.planner.plan import make_plan
from quantship.spec.loading import name_from
from quantship.spec.schema import spec_schema
from quantship.system.files import write_bytes, write_json

SCHEMA = "quantship.schema.json"
_ALIGN = "  - uses: align # so that it loads on the target, computing the same\n"
_REQUIRE = "    require: {max_kl: 0.5} # stops a ruined model; tighten it after the first run\n"
_PROMPTS = '    prompts: [{ask: "Who are you?"}] # add `expect:`, with words that it was taught\n'
_NO_DATA = (
    "found no training data, so the spec rounds to 8 bits and has no `evaluate`. "
    "For 4 bits, run `init` again with `--data FILE`."
)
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
    top = (
        f"# yaml-language-server: $schema={SCHEMA}\n"
        f"name: {_yaml_string(name)}\n"
        f"model: {_yaml_path(Path(base), path) if Path(base).is_dir() else _yaml_string(base)}\n"
        f"target: {{tensor_parallel: {list(sizes)}}} # every GPU count that it must serve on\n"
        "steps:\n"
        "  - uses: merge\n"
        f"    adapter: {_yaml_path(adapter, path)}"
        " # each run takes its newest complete checkpoint\n"
    )
    rest = _later_steps(found, name, path, generates=not task_shown(newest))
    write_json(path.with_name(SCHEMA), spec_schema())
    problems = _write_best(path, [top + rest, top + _ALIGN + rest], store)
    notes = [_NO_DATA] if not found.training else [] if found.held_out else [_NO_HELD_OUT]
    return InitResult(path, notes, problems)


def _later_steps(found: TrainingData, name: str, spec: Path, generates: bool) -> str:
    system = f"    system: {_yaml_string(found.system)}\n" if found.system else ""
    text = "  - {uses: quantize, method: rtn, bits: 8} # 4 bits need `calibration: FILE`\n"
    if found.training:
        text = (
            "  - uses: quantize\n    calibration:\n"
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


def _write_best(path: Path, texts: Sequence[str], store: Path) -> Sequence[Problem]:
    """Write the first text that plans. If none does, write the first and return its problems."""
    complaints = []
    for text in texts:
        write_bytes(path, text.encode())
        try:
            make_plan(path, store)
        except QuantshipError as error:
            complaints.append(error.problems)
        else:
            return ()
    write_bytes(path, texts[0].encode())
    return complaints[0]


def _yaml_string(value: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./@-]*", value) and value.lower() != "null"
    return value if is_plain else json.dumps(value.replace("${", "$${"), ensure_ascii=False)
