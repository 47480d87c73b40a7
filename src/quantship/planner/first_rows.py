"""Find each step's first row as its model will see it, with the tokenizer that it will have."""

import pickle
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import CONFIG
from quantship.data.first_row import Answer, Reader, show_rows
from quantship.data.rows import VOCABULARIES
from quantship.data.shown import RowUse, ShownRow
from quantship.errors import Problem, refuse_any
from quantship.model.catalog import structure_of
from quantship.model.kinds import task_of
from quantship.planner.plan import Plan
from quantship.planner.ties import PlannedStep
from quantship.spec.graph import MODEL
from quantship.system.files import write_json

Files = Mapping[str, Path]


def first_rows(plan: Plan) -> dict[str, ShownRow]:
    """The first row of each step that reads a file. One that the model cannot take is refused."""
    uses = {
        step.id: use
        for step in plan.steps.values()
        if (find := step.spec.step.first_row)
        and (use := find(step.checked.options, _described(plan, step), plan.spec.target))
    }
    if not uses:
        return {}
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        groups = _by_tokenizer(plan, list(uses), scratch)
        readers = [_reader(model, [uses[id] for id in ids], scratch) for model, ids in groups]
        answered = zip(groups, _answers(readers, scratch), strict=True)
    answers = {id: a for (_, ids), own in answered for id, a in zip(ids, own, strict=True)}
    refuse_any(
        answer.within(f"{plan.steps[id].spec.place}: {id}")
        for id, answer in answers.items()
        if isinstance(answer, Problem)
    )
    return {id: answer for id, answer in answers.items() if isinstance(answer, ShownRow)}


def _described(plan: Plan, step: PlannedStep) -> ModelInfo:
    """The checkpoint that a step is given."""
    source = step.spec.node.source
    return plan.model.info if source == MODEL else plan.steps[source].checked.model


def _by_tokenizer(
    plan: Plan, ids: Sequence[str], scratch: Path
) -> list[tuple[ModelInfo, list[str]]]:
    """Group steps by the side files of the checkpoint that they are given."""
    models = {MODEL: plan.model.info}
    for step in plan.steps.values():
        files = _side_files(step, _described(plan, step), models[step.spec.node.source], scratch)
        models[step.id] = replace(step.checked.model, side_files=files)
    groups: dict[object, list[str]] = defaultdict(list)
    given = {id: models[plan.steps[id].spec.node.source] for id in ids}
    for id, model in given.items():
        groups[task_of(model), frozenset(model.side_files.items())].append(id)
    return [(given[own[0]], own) for own in groups.values()]


def _side_files(step: PlannedStep, described: ModelInfo, given: ModelInfo, scratch: Path) -> Files:
    """Those of the step's checkpoint. `given` is as `described`, with its own files written."""
    if (write := step.spec.step.side_files) and all(map(Path.exists, given.side_files.values())):
        return write(step.checked.options, given, Path(tempfile.mkdtemp(dir=scratch)))
    planned = step.checked.model.side_files
    return given.side_files if planned == described.side_files else planned


def _has_vocabulary(model: ModelInfo) -> bool:
    found = [model.side_files[name] for name in VOCABULARIES if name in model.side_files]
    return bool(found) and all(path.exists() for path in found)


def _reader(model: ModelInfo, uses: Sequence[RowUse], scratch: Path) -> Reader:
    """Lay out a checkpoint's side files as the step will find them."""
    folder, has_vocabulary = Path(tempfile.mkdtemp(dir=scratch)), _has_vocabulary(model)
    for name, path in model.side_files.items():
        if name != CONFIG and path.exists() and (has_vocabulary or name not in VOCABULARIES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(path.absolute())
    write_json(folder / CONFIG, model.config)
    traits = (bool(structure_of(model).towers), task_of(model) == "generate", has_vocabulary)
    return Reader(folder, model.config, *traits, uses)


def _answers(readers: Sequence[Reader], scratch: Path) -> list[list[Answer]]:
    """Tokenize in a process of its own, where transformers can be kept from importing torch."""
    if {"torch", "transformers"} <= sys.modules.keys():  # the caller has paid for them already
        return [show_rows(reader) for reader in readers]
    file = scratch / "answers"
    command = [sys.executable, "-P", "-m", "quantship.data.first_row", str(file)]
    done = subprocess.run(command, input=pickle.dumps(readers), capture_output=True, check=False)
    if done.returncode:
        note = f"not shown, since tokenizing it ended with status {done.returncode}"
        return [[ShownRow(use.row.place, note=note) for use in each.uses] for each in readers]
    answers: list[list[Answer]] = pickle.loads(file.read_bytes())
    return answers
