"""`gc` is linear in the store's size, and safe beside runs that start or end meanwhile."""

from contextlib import ExitStack
from functools import partial

import pytest

from quantship.storage import gc
from quantship.storage.history import new_run
from quantship.storage.store import Store
from quantship.system.files import write_json

from support.counting import operations


def key(number):
    return f"{number:064x}"


def filled(root, runs):
    """A store whose runs have an entry each. Every third was killed before its first record."""
    (store := Store(root)).prepare()
    for number in range(runs):
        store.folder(key(number)).mkdir()
        (run := new_run(store, "weekly")).hold(store.folder(key(number)))
        record = {"name": "weekly", "started": f"{number:06}", "seconds": 1, "report": ""}
        if number % 3:
            status = "passed" if number % 3 == 1 else "running"
            write_json(run.record, record | {"status": status, "steps": {}})
    return store


def entries(store):
    return {int(folder.name, 16) for folder in store.root.glob("entries/*")}


def test_four_times_the_store_is_four_times_the_work(tmp_path):
    counts = []
    for runs in (30, 120):
        store = filled(tmp_path / str(runs), runs)
        (going := new_run(store, "other")).hold(store.folder(key(0)))
        with going.active():
            counts.append(operations(partial(gc.collect, store, 1, dry_run=False)))
        assert entries(store) == {0, runs - 2, runs - 1}
    assert counts[1] < 4.6 * counts[0]


@pytest.mark.parametrize("has_folder", [False, True], ids=["new", "about to begin"])
@pytest.mark.parametrize("ends", [False, True], ids=["goes on", "ends"])
def test_a_run_that_starts_meanwhile_keeps_its_entry(tmp_path, monkeypatch, has_folder, ends):
    store, discard = filled(tmp_path, 6), Store.discard
    early = new_run(store, "late") if has_folder else None

    def start_a_run(self, discarded, folder):
        if discarded == key(1):
            active.enter_context((run := early or new_run(store, "late")).active())
            run.hold(store.folder(key(2)))
            if ends:
                active.close()
        discard(self, discarded, folder)

    monkeypatch.setattr(Store, "discard", start_a_run)
    with ExitStack() as active:
        assert gc.collect(store, 0, dry_run=False).folders == 5
    assert entries(store) == {2}


def test_a_store_that_has_had_no_run(tmp_path):
    store = filled(tmp_path, 0)
    store.folder(key(1)).mkdir()
    assert gc.collect(store, 1, dry_run=False).folders == 1
