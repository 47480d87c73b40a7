"""`run`, the user's own check. tests/serving/test_thinking.py runs one against vLLM."""

import json
import os
import signal
import sys

import psutil
import pytest

from quantship.errors import FailedError, RefusedError, TransientError
from quantship.planner.plan import make_plan
from quantship.spec.loading import load_spec
from quantship.steps.common.reported import reported_metrics
from quantship.system import capture, commands

from support.project import PUBLISH, statuses, survivors, wait_for
from support.steps import run_step

SECRET = "correct-horse-battery"


@pytest.fixture
def run(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which stands for the spec's folder
    return lambda command, **more: run_step(
        "run", inputs / "base", tmp_path, command=command, **more
    )


def write(file, text="", mode=0o644):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    file.chmod(mode)


def processes(file):
    """The processes whose ids a command wrote down, and that are still there."""
    return survivors(
        psutil.Process(p) for p in map(int, file.read_text().split()) if psutil.pid_exists(p)
    )


def test_the_status_is_the_gate_and_the_files_that_it_reads_are_the_key(project):
    script, cases = project.folder / "check.sh", project.folder / "cases"
    write(script, 'test -f "$1/config.json" && echo \'{"score": 0.5}\' && exit $(cat cases/a)')
    write(cases / "a", "0")
    check = {"uses": "run", "command": 'sh check.sh "${QUANTSHIP_CHECKPOINT}"', "inputs": "cases"}
    project.write(check)

    def status():
        return project.run_here()["run"]["status"]

    assert project.run_here()["run"]["metrics"] == {"score": 0.5, "exit_status": 0}
    write(cases / "__pycache__" / "a.pyc")
    write(cases / ".pytest_cache" / "lastfailed")
    assert status() == "cached"
    write(cases / "b")
    assert status() == "done"
    (cases / "b").rename(cases / "c")
    assert status() == "done"
    write(script, f"echo reason >&2; {script.read_text()}")
    assert status() == "done"

    write(cases / "a", "3")
    project.write(check, PUBLISH)
    steps = project.run_here("failed")
    assert statuses(steps) == {"run": "failed", "publish": "skipped"}
    assert steps["run"]["metrics"] == {"score": 0.5, "exit_status": 3}
    (problem,) = steps["run"]["problems"]
    assert problem["message"] == "the command exited with status 3"
    assert "reason" in problem["quote"]


def test_no_name_among_its_metrics_misleads_the_report_or_publish(project):
    names = "serve serve_flags location previous_checkpoint previous_in replies graded_rows task"
    names += " worst_rows layer_errors tensor_parallel intervals version kl score items exit_status"
    write(project.folder / "metrics.json", json.dumps(dict.fromkeys(names.split(), 7)))
    project.write({"uses": "run", "command": ["cat", "metrics.json"]}, PUBLISH)
    steps = project.run_here()
    metrics = steps["run"]["metrics"]
    assert (metrics["own_serve"], metrics["kl"], metrics["exit_status"]) == (7, 7, 0)
    assert not steps["publish"]["metrics"]["serve_proved"]


@pytest.mark.parametrize(
    ("line", "metrics", "note"),
    [
        ("3 passed", {}, ""),
        ("[1]", {}, ""),
        (' {"a": {"b": [1, "x"]}} ', {"a": {"b": [1, "x"]}}, ""),
        (
            '{"a": NaN, "b": [1e999], "c": 1%s}' % ("0" * 400),
            {"a": None, "b": [None], "c": None},
            "null",
        ),
        ('{"a": "\\ud800"}', {"a": "?"}, ""),
        ('{"serve": 1, "own_serve": 2}', {"own_own_serve": 1, "own_serve": 2}, "prefix"),
        ("{'a': 1}", {}, "not valid JSON"),
        ("}", {}, "several lines"),
        ('{"a":' * 20 + "1" + "}" * 20, {}, "nests"),
        ('{"a":' * 9999, {}, "nests"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_the_last_line_becomes_metrics_or_a_note(line, metrics, note):
    found, notes = reported_metrics(line)
    assert (found, bool(notes)) == (metrics, bool(note))
    assert note in "".join(notes)


@pytest.mark.parametrize(
    "command",
    [
        r"""printf '\377\376\n{"a": 1}\r\n\n'; echo later >&2""",
        r"""printf '\357\273\277{"a": 1}'""",
        r"""printf '10%%\r90%%\r{"a": 1}\n'; cat""",
        """head -c 3000000 /dev/zero | tr '\\0' x; echo; yes | head -n 99999; echo '{"a": 1}'""",
        ["printf", '{"a": %s}', "1"],
    ],
)
def test_metrics_are_found_in_untidy_output(run, command, monkeypatch, capsys):
    monkeypatch.setattr(capture, "MAX_PRINTED_CHARACTERS", 1000)
    assert run(command).metrics == {"a": 1, "exit_status": 0}
    printed = capsys.readouterr().out
    assert '{"a": 1}' in printed
    assert len(printed) < 100_000


def test_a_list_has_no_shell_but_gets_the_checkpoint(run, inputs):
    words = [
        "printf",
        '{"a": "%s %s %s"}',
        "$QUANTSHIP_CHECKPOINT",
        "x=${QUANTSHIP_CHECKPOINT}",
        "$HOME;",
    ]
    assert run(words).metrics["a"] == f"{inputs / 'base'} x={inputs / 'base'} $HOME;"


def test_its_variables_are_not_read_from_the_specs_environment(project, monkeypatch):
    monkeypatch.setenv("OPENAI_MODEL", "production")
    line = "echo ${OPENAI_MODEL} ${OPENAI_API_KEY} ${QUANTSHIP_CHECKPOINT}"
    spec = project.write({"uses": "run", "command": f"{line} ${{UNSET:-x}}"})
    assert load_spec(spec).steps[0].options.command == f"{line} x"
    assert load_spec(spec, [f"run.command={line}"]).steps[0].options.command == line


def test_secrets_reach_neither_the_metrics_nor_the_quote(run, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    with pytest.raises(FailedError) as raised:
        run("""printf '%290s%s\\n{"a": "%s"}' x "$MY_TOKEN" "$MY_TOKEN"; false""")
    assert raised.value.metrics["a"] == "***"
    assert SECRET[:7] not in raised.value.problems[0].quote


@pytest.mark.parametrize(
    ("command", "kind", "said"),
    [
        ("kill -KILL $$", TransientError, "ended by SIGKILL"),
        ("exit 75", TransientError, "another attempt"),
        ("kill -USR1 $$", FailedError, "ended by a signal"),
        ("true && no-such-program", FailedError, "could not find"),
    ],
)
def test_only_what_may_pass_next_time_is_retried(run, command, kind, said):
    with pytest.raises(kind, match=said):
        run(command)


def test_what_it_leaves_running_is_ended(run, tmp_path):
    leaves_the_group = "setsid sh -c 'echo $$ >> pids; exec sleep 600' &"
    waits = "until [ $(wc -l < pids) = 2 ]; do sleep 0.01; done"
    assert (
        run(f"sleep 600 & echo $! > pids; {leaves_the_group} {waits}").metrics["exit_status"] == 0
    )
    assert not processes(tmp_path / "pids")


@pytest.mark.slow
def test_it_is_supervised_like_any_step(project):
    """The first attempt's step is killed, and the second runs out of time."""
    command, pids = "sleep 600 & echo $$ $! >> pids; echo $MY_TOKEN; wait", project.folder / "pids"
    project.write({"uses": "run", "command": command, "retries": 1, "timeout": 8}, PUBLISH)
    with project.started("--direct", env=os.environ | {"MY_TOKEN": SECRET}) as started:
        shell = wait_for(lambda: (pids.exists() and processes(pids)) or started.poll() is not None)
        if shell is not True:
            shell[0].parent().send_signal(signal.SIGKILL)
        output, errors = started.communicate()
    step = json.loads(output)["steps"]["run"]
    assert (started.returncode, step["attempts"]) == (1, 2)
    assert "timed out" in errors
    wait_for(lambda: not processes(pids))
    logs = "".join(log.read_text() for log in project.store.rglob("*.log"))
    assert SECRET not in logs


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"command": "A=1 no-such-program x"}, "no program `no-such-program`"),
        ({"command": ["python check.py"]}, "each word by itself"),
        ({"command": "./chek.py"}, "no program `./chek.py`"),
        ({"command": "./check.py"}, "chmod"),
        ({"command": "python chek.py"}, "no script `chek.py`"),
        ({"command": "echo 'a"}, "not valid shell"),
        ({"command": " "}, "is empty"),
        ({"command": {"echo a": "b"}}, "Put quotes around"),
        ({"command": "x" * 100_001}, "over 100 kB"),
        ({"command": "true", "inputs": ["check.p"]}, "Did you mean `check.py`"),
        ({"command": "true", "inputs": "base"}, "over 3 files"),
        ({"command": "true", "serve": "maybe"}, "true or false"),
        ({"command": "true", "gpus": 999}, "more than the"),
    ],
)
def test_plan_refuses_what_cannot_run(project, options, said, monkeypatch):
    monkeypatch.setattr(commands, "MAX_FILES", 3)
    write(project.folder / "check.py")
    with pytest.raises(RefusedError, match=said):
        make_plan(project.write({"uses": "run", **options}), project.store)


@pytest.mark.parametrize(
    "line",
    [
        "cd checks && ./a.py",
        "set -e\nfor x in 1; do true; done",
        "(true)",
        "f() { true; }; f",
        "# a comment\ntrue",
        "PATH=elsewhere:$PATH mine",
        "$HOME/mine",
        "cat <<END\nit's\nEND",
        "python -c pass",
    ],
)
def test_plan_takes_any_line_that_the_shell_may_run(tmp_path, line):
    assert not list(commands.command_problems(line, tmp_path))


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python checks/a.py > out.py", ["checks/a.py"]),
        ("python -m checks.a", ["checks/a.py"]),
        ("pytest checks/a.py::test_b -q", ["checks/a.py"]),
        ("cd checks; python a.py", ["checks/a.py"]),
        ("./plain checks/rows.txt", ["plain"]),
        (["bash", "-c", f"{sys.executable} checks/a.py|cat"], ["checks/a.py"]),
        ("ls . / ..", []),
    ],
)
def test_the_scripts_that_a_command_names_are_found(tmp_path, command, named):
    for name in ("checks/a.py", "checks/rows.txt", "out.py"):
        write(tmp_path / name)
    write(tmp_path / "plain", "#!/bin/sh\n", 0o755)
    (tmp_path / "checks" / "again").symlink_to(tmp_path / "checks")
    assert commands.named_scripts(command, tmp_path) == {tmp_path / name for name in named}
