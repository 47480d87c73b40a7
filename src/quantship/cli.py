"""The `quantship` command."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from quantship import api, terminal
from quantship.errors import QuantshipError, RefusedError, expected

FAILED, REFUSED, INTERRUPTED = 1, 2, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a value, as in quantize.bits=8."),
]
StoreFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where results are kept. Also set by QUANTSHIP_STORE."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result on standard output.")]


def _print_version(asked: bool) -> None:
    if asked:
        print("quantship", metadata.version("quantship"))
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Turn a LoRA fine-tune into a quantized checkpoint that is proven to serve."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")


@app.command()
def plan(
    specs: Annotated[list[Path], typer.Argument(metavar="SPEC...", help="YAML files.")],
    overrides: Overrides = None,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """Check specs without reading a weight, and show what a run would do."""
    worst = 0
    for spec in specs:
        try:
            with _errors_shown(as_json):
                preview = api.plan(spec, overrides=overrides or (), store=store)
        except typer.Exit as stop:
            if stop.exit_code == INTERRUPTED:
                raise
            worst = max(worst, stop.exit_code)
            continue
        terminal.show_preview(preview)
        if as_json:
            print(json.dumps({"status": "passed", **preview.to_json()}))
    raise typer.Exit(worst)


@app.command()
def run(
    spec: Annotated[Path, typer.Argument(metavar="SPEC", help="A YAML file.")],
    overrides: Overrides = None,
    store: StoreFolder = None,
    force: Annotated[
        list[str] | None, typer.Option(metavar="STEP", help="Run this step even if it is cached.")
    ] = None,
    as_json: AsJson = False,
    direct: Annotated[
        bool, typer.Option("--direct", help="Run the steps in order, without Prefect.")
    ] = False,
) -> None:
    """Run a spec as a Prefect flow, on an embedded server if none is configured."""
    for ending in (signal.SIGINT, signal.SIGTERM):  # a background job starts with SIGINT ignored
        signal.signal(ending, signal.default_int_handler)
    with _errors_shown(as_json):
        planned = api.prepare(spec, overrides or (), store, force or ())
        terminal.say((planned.spec.name, "bold"), f" from {planned.origin.name}")
        terminal.show_warnings(planned.warnings)
        with terminal.live_progress(list(planned.steps)) as listener:
            result = api.carry_out(planned, direct, listener)
    terminal.show_summary(result)
    if as_json:
        print(json.dumps(result.to_json()))
    if result.status != "passed":
        raise typer.Exit(REFUSED if any(s.refused for s in result.steps.values()) else FAILED)


@contextmanager
def _errors_shown(as_json: bool) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        terminal.say("Interrupted. Finished steps are kept, and the next run goes on from them.")
        raise typer.Exit(INTERRUPTED) from None
    except (QuantshipError, OSError) as raised:
        if not (error := expected(raised)):
            raise
        terminal.show_problems(error.problems)
        if as_json:
            problems = [vars(problem) for problem in error.problems]
            print(
                json.dumps({"status": "failed", "report": None, "steps": {}, "problems": problems})
            )
        raise typer.Exit(REFUSED if isinstance(error, RefusedError) else FAILED) from None
