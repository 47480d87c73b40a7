"""A project whose folder, rows and side files all hold one word, which must never leave it."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from support import models
from support.project import Project

CANARY = "Canary"
REPLY = f"The {CANARY} sings."
ROWS = "rows.jsonl"
LENIENT = {"max_kl": 99, "min_top1": None, "max_perplexity_ratio": None, "min_retention": None}
LENIENT |= {"max_base_ratio": None}
# Its keys are also those of other steps' metrics. With an argument, it fails.
COMMAND = [sys.executable, "check.py"]
_CHECK = f"""
import json, os, sys
print("{REPLY}", file=sys.stderr)
text = dict.fromkeys(["serve", "location", "replies", "method", "previous_in"], "{REPLY}")
print(json.dumps({{"accuracy": 0.75, "{REPLY}": 1, os.getcwd(): 2, "intervals": [3], **text}}))
sys.exit(len(sys.argv) - 1)
"""


def planted(project):
    (outer := project.folder.with_name(f"my {CANARY}, week 1")).mkdir()
    folder = project.folder.rename(outer / f"{CANARY} project")
    base, origin = folder / "base", str(folder / "first base")
    models.edit_json(base / "config.json", _name_or_path=origin)
    where = {"name_or_path": origin, "special_tokens_map_file": f"{origin}/special_tokens_map.json"}
    models.edit_json(base / "tokenizer_config.json", **where)
    (base / "args.json").write_text(json.dumps({"system": CANARY, "output_dir": origin}))
    chats = [models.chat(f"Is {CANARY} {n} here?", REPLY) for n in range(4)]
    models.write_rows(folder / ROWS, [{"messages": chat} for chat in chats])
    (folder / "check.py").write_text(_CHECK)
    return Project(folder)


def in_text(text):
    """Whether it holds the canary, or a path in the folders of tests, of Python or of our code."""
    return any(word in text for word in (CANARY, "pytest-of-", sys.prefix, "/quantship/runner/"))


def in_files(folder):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file())
    return [file.name for file in files if in_text(file.read_text("latin-1"))]


def stored_by_prefect(home):
    """Every row of a Prefect server's database, as text, with its table's name."""
    with closing(sqlite3.connect(Path(home) / "prefect.db", timeout=60)) as database:
        database.row_factory = sqlite3.Row
        tables = database.execute("select name from sqlite_master where type = 'table'").fetchall()
        return [
            (table, {column: str(value) for column, value in dict(row).items()})
            for (table,) in tables
            for row in database.execute(f'select * from "{table}"')
        ]


def in_rows(rows):
    return {f"{table}.{n}": text for table, row in rows for n, text in row.items() if in_text(text)}
