"""The results of steps and runs, and the events that a run reports on the way."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from quantship.errors import Problem
from quantship.planner.plan import Plan

Status = Literal["done", "cached", "failed", "skipped", "running"]


@dataclass(frozen=True)
class StepResult:
    status: Status
    summary: str = ""
    checkpoint: Path | None = None
    metrics: Mapping[str, Any] = field(default_factory=dict)
    notes: Sequence[str] = ()
    problems: Sequence[Problem] = ()
    refused: bool = False  # it failed on an input, not on a gate
    attempts: int = 0
    seconds: float = 0.0
    log: Path | None = None
    started: float | None = None  # in seconds since 1970
    key: str | None = None
    inputs: Mapping[str, str] = field(default_factory=dict)  # their SHA-256

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "StepResult":
        paths = {name: fields[name] and Path(fields[name]) for name in ("checkpoint", "log")}
        problems = [Problem(**problem) for problem in fields["problems"]]
        return cls(**{**fields, **paths, "problems": problems})

    def to_json(self) -> dict[str, Any]:
        paths = {"checkpoint": self.checkpoint, "log": self.log}
        return asdict(self) | {name: path and str(path) for name, path in paths.items()}


@dataclass(frozen=True)
class RunResult:
    """What `quantship.run` returns."""

    name: str
    report: Path
    steps: Mapping[str, StepResult]
    seconds: float
    problems: Sequence[Problem] = ()  # of the run itself, and of no step

    @property
    def status(self) -> Literal["passed", "failed"]:
        passed = all(step.status in ("done", "cached") for step in self.steps.values())
        return "passed" if passed else "failed"

    def to_json(self) -> dict[str, Any]:
        steps = {id: step.to_json() for id, step in self.steps.items()}
        return {
            "status": self.status,
            "name": self.name,
            "report": str(self.report),
            "steps": steps,
            "problems": [vars(problem) for problem in self.problems],
        }


def published(plan: Plan, result: RunResult) -> list[Mapping[str, Any]]:
    """List the metrics of each `publish` that passed."""
    steps = (
        result.steps[id] for id, step in plan.steps.items() if step.spec.step.kind == "publish"
    )
    return [step.metrics for step in steps if "serve" in step.metrics]


def held_back(plan: Plan, result: RunResult) -> bool:
    """Whether a `publish` left `latest` alone, because these weights had been rolled back."""
    return any(metrics.get("held_back_by") for metrics in published(plan, result))


@dataclass(frozen=True)
class Working:
    step: str
    activity: str
    done: int = 0
    total: int = 0


@dataclass(frozen=True)
class Started:
    step: str
    result: StepResult


@dataclass(frozen=True)
class Retrying:
    step: str
    result: StepResult
    pause: float


@dataclass(frozen=True)
class Finished:
    step: str
    result: StepResult


Event = Working | Started | Retrying | Finished
Listener = Callable[[Event], None]
