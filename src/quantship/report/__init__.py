"""The record of a run: run.json for programs, and one self-contained page for people."""

from pathlib import Path

from quantship.files import write_json
from quantship.planner.plan import Plan
from quantship.results import RunResult
from quantship.text import duration_text

FORMAT = 1
REPORT = "report.html"


def write_report(plan: Plan, result: RunResult) -> None:
    import jinja2  # not needed for `plan`

    record = {"spec": plan.spec.path, "model": plan.origin.name, "seconds": result.seconds}
    write_json(
        result.report.with_name("run.json"), {"format": FORMAT, **record, **result.to_json()}
    )
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["duration"] = duration_text
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    result.report.write_text(template.render(plan=plan, result=result), encoding="utf-8")
