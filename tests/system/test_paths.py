"""`..` after a link means what the system means by it, wherever a path is taken."""

import itertools
import os
import shutil
from pathlib import Path

import pytest

from quantship.errors import RefusedError
from quantship.planner.plan import make_plan
from quantship.spec.loading import load_spec
from quantship.system.files import absolute_path, relative_path
from quantship.system.machine import store_at

from support.project import MERGE, PUBLISH, Project


@pytest.fixture
def tree(tmp_path):
    (tmp_path / "a/b/a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    (tmp_path / "a/link").symlink_to("../link/a")
    (tmp_path / "a/b/link").symlink_to(tmp_path)
    paths = (tmp_path.joinpath(*p) for p in itertools.product(["a", "b", "link", ".."], repeat=4))
    return [path for path in paths if path.exists()]


def test_a_path_names_what_the_system_opens(tree):
    assert any(not Path(os.path.normpath(path)).exists() for path in tree)
    for path in tree:
        found = absolute_path(path)
        assert found.samefile(path)
        assert ".." not in found.parts
        assert found == path or ".." in path.parts
    for path, folder in itertools.product(tree[::3], tree[::2]):
        assert (folder / relative_path(path, folder)).samefile(path)


def test_a_link_stays_unless_it_is_stepped_out_of(tree, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    assert absolute_path("link/a/../new") == tmp_path / "link/new"
    assert absolute_path("link/../new") == store_at("link/../new") == tmp_path / "a/new"
    assert absolute_path("absent/../link") == absolute_path("loop/../link") == tmp_path / "link"
    assert relative_path("link/a", "a") == "../link/a"


@pytest.fixture
def linked(project, tmp_path):
    """The project's specs/ as a link elsewhere, beside which are decoys of the project's files."""
    (project.folder / "specs").mkdir()
    (decoys := tmp_path / "decoys").mkdir()
    (decoys / "specs").symlink_to(project.folder / "specs")
    for name in ("base", "adapter", "checks"):
        (decoys / name).mkdir()
    (project.folder / "checks").mkdir()
    for folder, status in ((decoys, 1), (project.folder, 0)):
        (folder / "checks/gate.sh").write_text(f"exit {status}")
    (decoys / "heldout.jsonl").write_text("not rows")
    return Project(decoys / "specs")


def test_a_spec_in_a_linked_folder(project, linked):
    linked.write(
        MERGE | {"adapter": "../adapter"},
        {"uses": "evaluate", "data": "../heldout.jsonl"},
        {"uses": "run", "id": "script", "command": "sh ../checks/gate.sh"},
        {"uses": "run", "command": "cd ../checks && sh gate.sh", "inputs": "../checks"},
        PUBLISH | {"to": "../exports"},
        model="../base",
    )
    plan = make_plan(linked.spec, linked.store)
    assert plan.spec.path == linked.spec
    for id in ("script", "run"):
        assert list(plan.steps[id].checked.inputs.values()) == [project.folder / "checks/gate.sh"]
    linked.run_here()
    assert (project.folder / "exports/latest").exists()


def test_the_specs_own_path_and_a_linked_spec(project, linked):
    project.write(MERGE)
    assert load_spec(linked.folder / "../spec.yaml").model == str(project.folder / "base")
    (link := linked.folder.parent / "spec.yaml").symlink_to(project.spec)
    assert load_spec(link).model == str(link.parent / "base")


def test_what_is_only_beside_the_link_is_refused(project, linked):
    shutil.rmtree(project.folder / "adapter")
    with pytest.raises(RefusedError, match="above the link's target"):
        load_spec(linked.write(MERGE | {"adapter": "../adapter"}, model="../base"))
