"""The `quantship` command."""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import typer

from quantship import api, terminal
from quantship.errors import QuantshipError, RefusedError, expected
from quantship.machine import turn_telemetry_off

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
    turn_telemetry_off()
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


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(help="A folder, a config.json, or a hub owner/name.")],
    tp: Annotated[str, typer.Option(metavar="SIZES", help="Tensor-parallel sizes.")] = "1,2,4,8",
    vllm: Annotated[str, typer.Option(metavar="VERSION", help="Whose rules apply.")] = "0.35",
    format: Annotated[
        Literal["gptq", "awq", "compressed-tensors"] | None,
        typer.Option(case_sensitive=False, help="What if it were quantized to this format?"),
    ] = None,
    bits: Annotated[int | None, typer.Option(help="With that: 4, the default, or 8.")] = None,
    group_size: Annotated[
        int | None, typer.Option(help="With that: 128, the default, 64, 32 or -1.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a checkpoint is and whether it will serve, without reading its weights."""
    from quantship.planner import inspection

    with _errors_shown(as_json):
        target = inspection.parse_target(vllm, tp)
        what_if = None
        if format or bits or group_size:
            what_if = inspection.WhatIf(format or "gptq", bits or 4, group_size or 128)
        found = inspection.inspect(model, target.tensor_parallel, target.rules, what_if)
    terminal.show_inspection(found)
    if as_json:
        print(json.dumps(found.to_json()))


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
