"""What a run's own report, and the terminal's summary, show of each kind of result."""

from dataclasses import replace
from pathlib import Path

from quantship import api
from quantship.cli import terminal
from quantship.errors import FailedError, Problem
from quantship.grading.marking import Mark
from quantship.grading.scores import Grades, figures
from quantship.planner.plan import make_plan
from quantship.runner.attempt import failure
from quantship.runner.results import Finished
from quantship.runner.run import Run
from quantship.storage.destinations import open_destination
from quantship.storage.releases import roll_back

from support import canaries, pages
from support.pages import HOSTILE, SHOWN
from support.project import MERGE, PUBLISH, retrain

SERVED = {"command": "false"}


def report_of(project, step, metrics, problem=None):
    """The report of a run whose one step failed with these metrics."""
    run = Run(make_plan(project.write(step), project.store), lambda event: None)
    result = failure(FailedError(problem or Problem("it failed"), metrics=metrics))
    ended = Finished(step["uses"], replace(result, attempts=1))
    return pages.report(run.execute(lambda run: run.on_event(ended)).report)


def graded(*replies):
    marks = [
        Mark(f"/rows.jsonl:{n}", f"ask {n}", "yes", reply, score=float(reply == "yes"))
        for n, reply in enumerate(replies, 1)
    ]
    return Grades(marks, {})


def test_failed_rows_stand_beside_the_published_versions_replies(project):
    step = {"uses": "grade", "data": "heldout.jsonl", "require": {"min_score": 0.9}, **SERVED}
    metrics = figures(graded("yes", "no", "never"), graded("yes", "maybe", "yes"))
    text = report_of(project, step, metrics | {"previous": "v0007"}).text
    low, high = metrics["intervals"]["score"]
    assert f"min_score 0.9 0.3333 failed {low:.4g} to {high:.4g}" in text
    assert (
        "Failed rows grade Row Prompt Expected Reply Reply of v0007 "
        "rows.jsonl:3 ask 3 yes never failed yes passed "
        "rows.jsonl:2 ask 2 yes no failed maybe failed Rows that passed"
    ) in text
    alone = report_of(project, step, figures(graded("no"), None)).text
    assert "Expected Reply rows.jsonl:1 ask 1 yes no failed Lineage" in alone


def test_reasoning_and_tool_calls_are_shown_as_text(project):
    def page(said):
        reply = dict.fromkeys(("ask", "expect", "reply", "reasoning"), said)
        reply |= {"probe": "prompt 1", "tool_calls": [said], "stopped": False, "cut_off": True}
        step = {"uses": "smoke", "prompts": "Hi", **SERVED}
        return report_of(project, step, {"replies": [reply]}, Problem("wrong", quote=said))

    hostile = page(HOSTILE)
    assert hostile.tags == page("plain").tags
    assert hostile.text.count(SHOWN.replace("\\n", " ")) == 6
    assert "while still thinking" in hostile.text


def test_a_commands_metrics_are_shown_whatever_their_names(project):
    names = ("serve", "replies", "layer_errors", "intervals", "graded_rows", "<b>")
    metrics = dict.fromkeys(names, "odd") | {"tensor_parallel": {"a": 1}}
    page = report_of(project, {"uses": "run", "command": "true"}, metrics)
    assert " ".join(f"{name} odd" for name in names) + " tensor_parallel a: 1" in page.text
    assert not {"pre", "b"} & set(page.tags)


def test_evaluates_intervals_and_worst_rows_are_shown(project):
    project.write(MERGE, {"uses": "evaluate", "data": "heldout.jsonl", "require": canaries.LENIENT})
    metrics = project.run_here()["evaluate"]["metrics"]
    text = pages.report(next(project.store.glob("runs/*/report.html"))).text
    low, high = metrics["intervals"]["perplexity"]
    assert f"perplexity {metrics['perplexity']:.4g} {low:.4g} to {high:.4g}" in text
    for row in metrics["worst_rows"]:
        assert " ".join(row["reply"].split()) in text.partition("Worst rows")[2]


def test_a_run_that_a_rollback_holds_back_says_so(project, capsys):
    def last_words():
        plan, _ = api.prepare(project.spec, (), project.store)
        terminal.show_summary(result := api.execute(plan, True, lambda event: None), plan)
        return capsys.readouterr().err, pages.report(result.report).text

    project.write(MERGE, PUBLISH)
    project.run_here()
    retrain(project.folder / "adapter", 0.9)
    project.run_here()
    assert not any("held back" in said for said in last_words())
    roll_back(open_destination(project.folder / "exports"))
    assert all(", but was held back by a rollback" in said for said in last_words())


def test_overrides_and_the_reason_for_a_scheme_are_shown(project):
    overrides = [{"match": "layers.1.mlp.down_proj", "scheme": "W8A16"}]
    step = {"uses": "quantize", "scheme": "auto", "overrides": overrides}
    project.write(step, PUBLISH, target={"gpu": "h100"})
    steps = project.run_here()
    version, metrics = Path(steps["publish"]["checkpoint"]), steps["quantize"]["metrics"]
    for file in (*project.store.glob("runs/*/report.html"), version / "report.html"):
        text = pages.report(file).text
        assert f"Choice of scheme quantize {metrics['scheme_reason']} Mixed precision" in text
        assert "FP8_DYNAMIC 8.12 7 88.9% 260 KiB ■ W8A16 8.12 1 11.1%" in text
        assert "1 mlp.down_proj W8A16" in text
        assert "Estimated" not in text
