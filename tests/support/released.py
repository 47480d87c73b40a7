"""What the released quantship wrote. fixtures/released/make.py says how it was made."""

import json
import tarfile
from pathlib import Path

from support.project import Project

FOLDER = Path(__file__).parents[1] / "fixtures" / "released"


def released_project(folder):
    """Unpack its inputs, spec, store and destination into `folder`."""
    with tarfile.open(FOLDER / "example.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return Project(folder / "example")


def released_deployment(project):
    """The deployment as the Prefect server held it, with its paths moved to the project."""
    text = (FOLDER / "deployment.json").read_text()
    return json.loads(text.replace("/srv/example", str(project.folder)))
