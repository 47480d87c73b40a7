"""A user's command before it runs: its arguments, what is wrong with it, and the files it names."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

from quantship.errors import Problem, refusal
from quantship.system.files import absolute_path

SHELL = "/bin/sh"
MAX_FILES = 10_000
Command = str | Sequence[str]  # a line for the shell, or a program and its arguments

_SCRIPTS = (".py", ".ipynb", ".sh", ".bash", ".js", ".mjs", ".ts", ".rb", ".pl", ".r", ".lua")
_INTERPRETER = re.compile(r"python[\d.]*|pytest|(ba|da|z)?sh|node|ruby|perl|Rscript|lua")
_ASSIGNMENT = re.compile(r"\w+=")
_EXPANDED = re.compile(r"[$`*?~\[{]")  # what only the shell can turn into a name
# What tools leave beside the files that they read.
_LEFT_BY_TOOLS = re.compile(r"__pycache__|\.git|\.\w+_cache|\.ipynb_checkpoints|\.DS_Store|.*\.pyc")


def search_path() -> str:
    """PATH, and last our own Python's folder, so that `python` works with no environment active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])


def arguments_of(command: Command, variables: Mapping[str, str]) -> list[str]:
    """Return what to execute. A list has no shell, so these variables are filled in here."""
    if isinstance(command, str):
        return [SHELL, "-c", command]

    def value(found: re.Match[str]) -> str:
        return variables.get(found[1] or found[2], found[0])

    return [re.sub(r"\$\{(\w+)\}|^\$(\w+)$", value, word) for word in command]


def command_problems(command: Command, folder: Path) -> Iterator[Problem]:
    """Yield what shows, without running it, that a command cannot start in this folder.

    Of a shell line, only the first program is judged. It may make or move to the later ones.
    """
    is_line = isinstance(command, str)
    if isinstance(command, str) and (parsed := _shell("-n", "-c", command)).returncode:
        remedy = f"It is read by {SHELL}. For bash, write [bash, -c, '...']."
        yield Problem("the command is not valid shell", remedy=remedy, quote=parsed.stderr.strip())
        return
    words = _words(command)
    program, *rest = (list(dropwhile(_ASSIGNMENT.match, words)) if is_line else words) or [":"]
    is_plain = re.fullmatch(r"[^()<>|&;]+", program) and rest[:1] not in (["("], ["()"])
    if is_line and (not is_plain or _EXPANDED.search(program) or "PATH=" in command):
        return
    if "/" in program:
        if not os.path.isfile(folder / program):  # noqa: PTH113 - never raises
            yield _missing("program", program)
        elif not os.access(folder / program, os.X_OK):
            remedy = "Run `chmod +x` on it, or put its interpreter before it."
            yield Problem(f"`{program[:200]}` is not executable", remedy=remedy)
    elif not shutil.which(program, path=search_path()) and not (is_line and _is_built_in(program)):
        remedy = "Install it, or give its path, as in ./check.sh."
        if " " in program:
            remedy = "In a list, give each word by itself. Or write the command as one line."
        yield Problem(f"there is no program `{program[:200]}`", remedy=remedy)
    script = rest[0] if rest and _INTERPRETER.fullmatch(Path(program).name) else ""
    is_named = script.lower().endswith(_SCRIPTS) and not _EXPANDED.search(script)
    if is_named and not script.startswith("-") and not os.path.exists(folder / script):  # noqa: PTH110
        yield _missing("script", script)


def _missing(kind: str, name: str) -> Problem:
    remedy = "The command runs in the spec's folder, so its paths start there."
    return Problem(f"there is no {kind} `{name[:200]}`", remedy=remedy)


def _shell(*arguments: str) -> subprocess.CompletedProcess[str]:
    quiet = subprocess.DEVNULL
    return subprocess.run(
        [SHELL, *arguments], stdin=quiet, capture_output=True, text=True, errors="replace"
    )


def _is_built_in(word: str) -> bool:
    return not _shell("-c", 'command -v -- "$1"', "sh", word).returncode


def _words(command: Command) -> list[str]:
    if not isinstance(command, str):
        return list(command)
    lexer, words = shlex.shlex(command, posix=True, punctuation_chars=True), []
    lexer.whitespace_split = True
    with suppress(ValueError):  # a here-document may hold a lone quote
        for word in lexer:
            words.append(word)
    return words


def named_scripts(command: Command, folder: Path) -> set[Path]:
    """Return the scripts that a command names: as files, as `-m` modules, or by their folder."""
    words = _words(command)
    if not isinstance(command, str) and "-c" in words[:-1]:
        words += _words(words[words.index("-c") + 1])
    found, own = set(), {folder, Path(os.path.realpath(folder))}
    for before, word in zip(["", *words], words, strict=False):
        if before.endswith(">"):
            continue
        names = [word.rpartition("=")[2].partition("::")[0]]  # as pytest names a test
        if before == "-m":
            names = [module := word.replace(".", "/"), f"{module}.py"]
        for path in (absolute_path(folder / name) for name in names if name):
            if os.path.isfile(path) and _is_script(path):  # noqa: PTH113 - never raises
                found.add(path)
            elif not own.isdisjoint(path.parents) and os.path.isdir(path):  # noqa: PTH112
                with suppress(OSError):  # it may as well be a folder of data
                    files = islice(_walk(path, set()), MAX_FILES)
                    found |= {file for file in files if file.suffix.lower() in _SCRIPTS}
    return found


def _is_script(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as stream:
        return file.suffix.lower() in _SCRIPTS or stream.read(2) == b"#!"
    return False


def files_in(path: Path) -> list[Path]:
    """List a file, or a folder's files without caches and virtual environments."""
    files = list(islice(_walk(path, set()), MAX_FILES + 1)) if path.is_dir() else [path]
    if len(files) > MAX_FILES:
        remedy = "Name only the files and folders that the command reads."
        raise refusal(f"this folder has over {MAX_FILES:,} files", path, remedy)
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield files in order. Links are followed, each folder once."""
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if _LEFT_BY_TOOLS.fullmatch(entry.name):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in seen and not _is_made_by_tools(entry):
            yield from _walk(entry, seen)


def _is_made_by_tools(folder: Path) -> bool:
    marks = (folder / name for name in ("CACHEDIR.TAG", "pyvenv.cfg"))
    return folder.name == "node_modules" or any(mark.exists() for mark in marks)
