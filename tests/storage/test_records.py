"""Every field of every record, missing or of another type, gives a clear error or a repair."""

import json
from contextlib import suppress

import pytest

import quantship
from quantship.errors import RefusedError
from quantship.steps.publish import is_proved, serve_line
from quantship.storage import digests, releases
from quantship.storage.destinations import open_destination
from quantship.storage.store import Entry, Store

from support.project import MERGE, PUBLISH
from support.steps import run_step

ODD = (None, 3, "", "x\0", [None], {"../x": 1})
UNREADABLE = (b"", b"{", b"\xff\xfe\xfd", b"[]", b"[" * 10**5, b'{"format": 1}', b'{"format": "1"}')


def variants(value, depth):
    """Yield the value with one part of it missing or odd, down to a depth."""
    yield from (odd for odd in ODD if odd != value)
    for name in value if depth and isinstance(value, dict) else ():
        yield {other: inner for other, inner in value.items() if other != name}
        yield from (value | {name: inner} for inner in variants(value[name], depth - 1))


def damaged(file, depth=3):
    """Write each damaged form of a record in turn, and at last the sound one."""
    sound = file.read_bytes()
    forms = [json.dumps(variant).encode() for variant in variants(json.loads(sound), depth)]
    for form in (*UNREADABLE, *forms):
        file.write_bytes(form)
        yield form
    file.write_bytes(sound)


@pytest.fixture
def to(shop):
    """A destination whose second version was rolled back."""
    work, to = shop.folder, open_destination(shop.folder / "exports")
    merged = run_step("merge", work / "base", work, adapter=work / "adapter")
    for model in (merged, work / "base"):
        run_step("publish", model, work, to=to.root)
    releases.roll_back(to)
    return to


def test_a_versions_manifest_is_either_usable_or_found_damaged(to):
    usable = []
    for _ in damaged(to.root / "v0001" / "manifest.json"):
        with suppress(RefusedError):
            releases.withdrawn_as(to, "0" * 64, "0" * 64)
            usable.append(bool(manifest := releases.manifest_of(to, "v0001")))
            if manifest:
                assert "exports/latest" in serve_line(to, manifest)
                assert not is_proved(manifest)
                assert to.damage("v0001", manifest["files"], None) in (None, *manifest["files"])
    assert set(usable) == {True, False}


@pytest.mark.parametrize("name", ["../v0002/config.json", "/etc/hostname", "a//b", "x" * 300, "\0"])
def test_a_manifest_that_lists_a_file_outside_its_version_is_damaged(to, name):
    manifest = json.loads((file := to.root / "v0001" / "manifest.json").read_text())
    manifest["files"][name] = manifest["files"]["config.json"]
    file.write_text(json.dumps(manifest))
    with pytest.raises(RefusedError, match=r"manifest\.json is damaged"):
        releases.roll_back(to, "v0001")


def test_a_damaged_list_of_rollbacks_is_refused_or_still_holds(to):
    weights = digests.weights_digest(releases.manifest_of(to, "v0002")["files"])
    for form in damaged(to.root / "withdrawn.json"):
        try:
            held = releases.withdrawn_as(to, "0" * 64, weights)
        except RefusedError as error:
            assert "withdrawn.json" in str(error)
        else:
            assert held == "v0002" or json.loads(form)["versions"] == {}


def test_any_change_to_an_entrys_manifest_is_damage_and_its_history_is_passed_over(shop):
    shop.write(MERGE)
    key, store = shop.run_here()["merge"]["key"], Store(shop.store)
    file, sound = store.folder(key) / "manifest.json", store.find(key)
    assert {store.find(key) in ("manifest.json", sound) for _ in damaged(file)} == {True}

    released = json.loads(file.read_text())
    del released["checksum"]
    file.write_text(json.dumps(released))
    for _ in damaged(file, depth=2):
        if isinstance(found := store.find(key), Entry):
            assert found.files == sound.files
            assert isinstance(found.ingredients["inputs"], dict)

    shop.write(MERGE | {"dtype": "float32"}, PUBLISH)
    for _ in damaged(shop.store / "history" / "tiny" / "merge.json", depth=1):
        assert quantship.plan(shop.spec, store=shop.store).steps["merge"].reason


def test_a_damaged_memo_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "LARGE_BYTES", 1)
    (file := tmp_path / "weights").write_text("weights")
    memo = digests.Digests(tmp_path / "memo")
    sound = memo.of(file)
    assert {memo.of(file) for _ in damaged(next(memo.folder.iterdir()))} == {sound}
