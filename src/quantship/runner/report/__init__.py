"""The record of a run: run.json for programs, and one self-contained page for people."""

from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from quantship.errors import redact
from quantship.planner.plan import Plan
from quantship.runner.report import figures
from quantship.runner.results import RunResult
from quantship.storage.history import FORMAT, RunFolder
from quantship.system.files import write_bytes, write_json
from quantship.system.machine import package_versions
from quantship.system.text import duration_text, size_text, value_text


@cache
def _page() -> Any:
    import jinja2  # not needed for `plan`

    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"duration": duration_text, "size": size_text, "value": value_text}
    environment.globals |= {"figures": figures, "versions": package_versions()}
    return environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))


def write_report(
    plan: Plan, result: RunResult, folder: RunFolder, started: float, is_over: bool
) -> None:
    record = {
        "format": FORMAT,
        **result.to_json(),
        "status": result.status if is_over else "running",
        "started": datetime.fromtimestamp(started, UTC).isoformat(timespec="milliseconds"),
        "seconds": round(result.seconds, 3),
        "spec": plan.spec.path,
        "model": plan.model.name,
        "git": plan.git and vars(plan.git),
    }
    write_json(folder.record, record)
    page = _page().render(plan=plan, result=result, record=record, started=started)
    write_bytes(folder.report, redact(page).encode(errors="backslashreplace"))
