"""Run lm-evaluation-harness against a server, from a pinned environment of its own."""

import json
import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from quantship.errors import FailedError, Problem, QuantshipError, TransientError, refusal
from quantship.grading import HARNESS
from quantship.grading.marking import CUT_OFF_THINKING, Mark
from quantship.grading.task_files import TaskFile
from quantship.progress import Progress
from quantship.serving.chat import REASONING_MARKERS
from quantship.serving.server import REQUEST_SECONDS, Server
from quantship.storage.digests import digest_of
from quantship.system.files import read_json
from quantship.system.machine import LOOPBACK, NO_TELEMETRY
from quantship.system.text import listed, suggestion

_SCRIPT = Path(__file__).with_name("run_harness.py")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_EVALUATE_OFFLINE": "1"}
_ERROR = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception|Timeout))\b:?(.*)", re.MULTILINE)
_PASSING = re.compile("Connect|Timeout|Disconnected|MemoryError")


@dataclass(frozen=True)
class Tasks:
    """What to run: the harness's own tasks by name, and local ones by their files."""

    names: Sequence[str]
    files: Sequence[TaskFile]
    metric: str | None
    samples: int  # of each task
    concurrency: int
    max_tokens: int | None  # in place of each task's own limit
    system: str | None
    chat: bool
    template_kwargs: Mapping[str, Any]


def run_tasks(
    tasks: Tasks, server: Server, tokenizer: Any, scratch: Path, progress: Progress
) -> tuple[list[Mark], dict[str, Any]]:
    """Return every row's mark, and metrics: each task's score, and a digest of all their rows."""
    work = Path(mkdtemp(prefix="harness", dir=scratch))
    tokenizer.save_pretrained(work / "tokenizer")  # in a form that needs none of the model's code
    request = {
        "names": list(tasks.names),
        "files": {str(file.path): str(file.folder) for file in tasks.files},
        "metric": tasks.metric,
        "samples": tasks.samples,
        "system": tasks.system,
        "chat": tasks.chat,
        "template_kwargs": dict(tasks.template_kwargs),
        "reasoning_markers": {start: end.pattern for start, end in REASONING_MARKERS.items()},
        "generation": {"max_gen_toks": tasks.max_tokens} if tasks.max_tokens else None,
        "client": {
            "model": server.model,
            "base_url": f"{server.base_url}/completions",
            "tokenizer_backend": "huggingface",
            "tokenizer": str(work / "tokenizer"),
            "max_length": server.max_length,
            "num_concurrent": tasks.concurrency,
            "timeout": REQUEST_SECONDS,
        },
        "result": str(work / "result.json"),
    }
    (work / "request.json").write_text(json.dumps(request))
    is_offline = not tasks.names and all(file.is_offline for file in tasks.files)
    command = [HARNESS.program("python", progress), "-P", str(_SCRIPT), "request.json"]
    progress("running lm-evaluation-harness")
    done = subprocess.run(
        command,
        cwd=work,
        env=_variables(work, is_offline),
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    print(done.stderr)
    if done.returncode:
        raise _failure(done.returncode, done.stderr)
    return _read_result(read_json(work / "result.json"), tasks.metric)


def _variables(work: Path, is_offline: bool) -> dict[str, str]:
    variables = os.environ | NO_TELEMETRY
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "OPENAI_API_KEY"):
        variables.pop(name, None)
    unproxied = variables.get("no_proxy") or variables.get("NO_PROXY")
    variables["no_proxy"] = f"{unproxied},{LOOPBACK}" if unproxied else LOOPBACK
    # `datasets` knows a local file in its cache by its time of change, which may mislead.
    own_cache = {"HF_DATASETS_CACHE": str(work / "datasets")}
    return variables | _OFFLINE | own_cache if is_offline else variables


def _failure(status: int, output: str) -> QuantshipError:
    """The exception's own words may hold a row, so they are only quoted."""
    kind, words = (_ERROR.findall(output) or [(f"status {status}", "")])[-1]
    remedy = "Check the task. The harness's whole output is in the step's log."
    if kind == "ModuleNotFoundError":
        remedy = "Run a task that needs more packages with your own `lm_eval`, in a `run` step."
    problem = Problem(f"lm-evaluation-harness failed with {kind}", "", remedy, quote=words.strip())
    return TransientError(problem) if status < 0 or _PASSING.search(kind) else FailedError(problem)


def _read_result(
    result: Mapping[str, Any], metric: str | None
) -> tuple[list[Mark], dict[str, Any]]:
    match result:
        case {"unknown_task": name, "choices": choices}:
            remedy = f"{suggestion(name, choices)} A task file's name ends in .yaml."
            raise refusal(f"lm-evaluation-harness has no task `{name}`", "tasks", remedy)
        case {"repeated_task": name}:
            raise refusal(f"two tasks are named `{name}`", "tasks", "Rename or remove one.")
        case {"unscored_task": name, "choices": []}:
            remedy = "Use a task with one such as `acc` or `exact_match`, or a `run` step."
            raise refusal("it has no metric that scores each row from 0 to 1", name, remedy)
        case {"unscored_task": name, "choices": choices}:
            remedy = f"Choose from: {listed(choices, most=12)}."
            raise refusal(f"it has no metric `{metric}` that scores rows from 0 to 1", name, remedy)
    marks, scores, digests = [], {}, []
    for name, task in sorted(result["tasks"].items()):
        own = [_mark(name, task["metric"], row) for row in task["rows"]]
        score = sum(mark.score for mark in own) / len(own)
        scores[name] = {"score": score, "metric": task["metric"], "rows": len(own)}
        marks += own
        digests += [row["digest"] for row in task["rows"]]
    return marks, {"tasks": scores, "task_rows": digest_of(digests)}


def _mark(task: str, metric: str, row: Mapping[str, Any]) -> Mark:
    why = CUT_OFF_THINKING if row["still_thinking"] else f"its {metric} is {row['score']:.3g}"
    return Mark(
        f"{task}: row {row['id'] + 1}",
        row["ask"],
        row["expected"],
        row["reply"],
        row["score"],
        why="" if row["score"] == 1 else why,
        cut_off="thinking" if row["still_thinking"] else "",
    )
