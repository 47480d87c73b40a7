"""The `quantship` command."""

import json
import os
import shlex
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import typer

from quantship import api
from quantship.cli import terminal
from quantship.cli.live import live_progress
from quantship.errors import QuantshipError, RefusedError, expected
from quantship.planner import inspection
from quantship.serving.versions import CURRENT
from quantship.steps.publish import WITHHELD, is_proved, serve_line
from quantship.storage.destinations import open_destination
from quantship.storage.gc import collect
from quantship.storage.history import read_runs
from quantship.storage.releases import roll_back
from quantship.storage.remote import is_url
from quantship.storage.store import Store
from quantship.system.files import absolute_path, relative_path
from quantship.system.machine import store_at, turn_telemetry_off
from quantship.system.text import size_text

FAILED, REFUSED, INTERRUPTED = 1, 2, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Specs = Annotated[list[Path], typer.Argument(metavar="SPEC...", help="YAML files.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a value, as in quantize.bits=8."),
]
StoreFolder = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Where results are kept. Also set by QUANTSHIP_STORE."),
]
GpuName = Annotated[
    str | None, typer.Option("--gpu", metavar="NAME", help="The GPU that serves it, such as H100.")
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
    specs: Specs,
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
        planned, _ = api.prepare(spec, overrides or (), store, force or (), direct)
        terminal.say((planned.spec.name, "bold"), f" from {planned.model.name}")
        terminal.show_warnings(planned.warnings)
        with live_progress(list(planned.steps)) as listener:
            result = api.execute(planned, direct, listener)
    terminal.show_summary(result, planned)
    if as_json:
        print(json.dumps(result.to_json()))
    if result.status != "passed":
        raise typer.Exit(REFUSED if any(s.refused for s in result.steps.values()) else FAILED)


@app.command()
def inspect(
    model: Annotated[str, typer.Argument(help="A folder, a config.json, or a hub owner/name.")],
    tp: Annotated[str, typer.Option(metavar="SIZES", help="Tensor-parallel sizes.")] = "1,2,4,8",
    vllm: Annotated[str, typer.Option(metavar="VERSION", help="Whose rules apply.")] = "0.35",
    gpu: GpuName = None,
    max_model_len: Annotated[
        str | None,
        typer.Option(metavar="TOKENS", help="The context that must fit, if not the model's own."),
    ] = None,
    scheme: Annotated[
        str | None, typer.Option(metavar="NAME", help="What if it were quantized to this scheme?")
    ] = None,
    format: Annotated[
        Literal["gptq", "awq", "compressed-tensors"] | None,
        typer.Option(case_sensitive=False, help="Or to integers in this format?"),
    ] = None,
    bits: Annotated[int | None, typer.Option(help="With that: 4, the default, or 8.")] = None,
    group_size: Annotated[
        int | None, typer.Option(help="With that: 128, the default, 64, 32 or -1.")
    ] = None,
    kv_cache: Annotated[
        Literal["fp8"] | None,
        typer.Option(case_sensitive=False, help="With either: what if its cache were too?"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what a checkpoint is and whether it will serve, without reading its weights."""
    with _errors_shown(as_json):
        target = inspection.parse_target(vllm, tp, gpu, max_model_len)
        what_if = inspection.parse_what_if(format, bits, group_size, scheme, bool(kv_cache))
        found = inspection.inspect(model, target.tensor_parallel, target.rules, what_if, target)
    terminal.show_inspection(found)
    if as_json:
        print(json.dumps(found.to_json()))


@app.command()
def init(
    folder: Annotated[
        Path, typer.Argument(help="An adapter, a fine-tuned model, or a trainer's output folder.")
    ],
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="For the spec, its file and its destination."),
    ] = None,
    tp: Annotated[str, typer.Option(metavar="SIZES", help="Tensor-parallel sizes.")] = "1",
    gpu: GpuName = None,
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="Rows to calibrate on.")] = None,
    held_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Rows to evaluate on.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The base, if it is not found.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="The spec to write.")
    ] = None,
) -> None:
    """Write a spec from what a trainer left behind."""
    from quantship.planner.init import init_spec

    with _errors_shown():
        target = inspection.parse_target(CURRENT.release, tp, gpu)
        sizes, gpu = target.tensor_parallel, target.gpu
        written = init_spec(folder, sizes, output, model, data, store_at(), gpu, name, held_out)
    terminal.show_warnings(written.notes)
    terminal.show_problems(written.problems)
    then = "Once that is put right" if written.problems else "Next"
    path = shlex.quote(relative_path(written.path))
    terminal.say(f"Wrote {path}. {then}: ", (f"quantship run {path}", "bold"))
    if written.next_time:
        terminal.say(written.next_time)
    raise typer.Exit(REFUSED if written.problems else 0)


@app.command()
def schema() -> None:
    """Print the spec's JSON Schema, for editors."""
    from quantship.spec.schema import spec_schema

    print(json.dumps(spec_schema(), indent=2))


@app.command()
def deploy(
    specs: Specs,
    pool: Annotated[str, typer.Option("--pool", metavar="POOL", help="The Prefect work pool.")],
    git: Annotated[
        str | None, typer.Option(metavar="URL", help="Each run reads its spec from here.")
    ] = None,
    branch: Annotated[str, typer.Option(metavar="NAME", help="With --git.")] = "main",
    store: StoreFolder = None,
    prune: Annotated[
        bool, typer.Option("--prune", help="Remove deployments whose specs are not listed.")
    ] = False,
) -> None:
    """Register the Prefect deployment export/NAME for each spec."""
    from quantship.flows import deployments

    with _errors_shown():
        done = deployments.deploy(specs, pool, store, git, branch, prune)
    for name in done.pruned:
        terminal.say(f"Removed {name}")
    for name in done.names:
        terminal.say("Deployed. To run it: ", (f"prefect deployment run {name} --watch", "bold"))


@app.command()
def rollback(
    destination: Annotated[str, typer.Argument(help="A `publish` step's folder or URL.")],
    to: Annotated[
        str | None, typer.Option(metavar="VERSION", help="The default is the one before.")
    ] = None,
) -> None:
    """Point `latest` at an earlier version. Later runs will not publish the newer ones again."""
    with _errors_shown():
        place = open_destination(destination if is_url(destination) else absolute_path(destination))
        was, manifest = roll_back(place, to)
    terminal.say(f"latest is {manifest['version']}, and was {was}")
    terminal.show_serve_line(serve_line(place, manifest), is_proved(manifest))
    terminal.show_warnings([WITHHELD] if manifest.get("serve_withheld") else [])


@app.command()
def runs(
    name: Annotated[str | None, typer.Argument(help="Only those of the spec so named.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many of the newest.")] = 20,
    store: StoreFolder = None,
    as_json: AsJson = False,
) -> None:
    """List past runs, newest first."""
    with _errors_shown(as_json):
        (kept := Store(store_at(store))).check()
        found, damaged = read_runs(kept)
    records = [record for _, record in found if name in (None, record["name"])]
    terminal.show_runs(records[:limit], kept.root)
    terminal.show_problems(damaged)
    if as_json:
        print(json.dumps(records[:limit]))


@app.command()
def gc(
    keep: Annotated[
        int, typer.Option(min=0, metavar="RUNS", help="How many runs of each spec stay cached.")
    ] = 1,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say how much.")] = False,
    store: StoreFolder = None,
) -> None:
    """Free space in the store. What is published or in use is never touched."""
    with _errors_shown():
        freed = collect(kept := Store(store_at(store)), keep, dry_run)
        terminal.show_problems(read_runs(kept)[1])
    verb = "Would free" if dry_run else "Freed"
    terminal.say(f"{verb} {size_text(freed.bytes)}, in {freed.folders} folders.")


@contextmanager
def _errors_shown(as_json: bool = False) -> Iterator[None]:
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
