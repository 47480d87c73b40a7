"""Whatever happens, `latest` is whole, and every gate of its spec passed on exactly its bytes.

Seeded sequences of runs, edits, damage, rollbacks and `gc` go through the real planner, runner,
store, steps and destinations. Any of them can also happen in the middle of a run. The judge is a
witness that hashes the files itself whenever a step runs, and believes no record of quantship's.

QUANTSHIP_SEQUENCES says how many are tried. Their seeds count up from QUANTSHIP_SEED, and a failure
names its seed and its events.
"""

import errno
import hashlib
import itertools
import json
import os
import random
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace

import fsspec
import yaml

from quantship import api
from quantship.errors import RefusedError
from quantship.runner import attempt
from quantship.storage import digests
from quantship.storage.destinations.bucket import Bucket
from quantship.storage.destinations.folder import LocalFolder
from quantship.storage.gc import collect
from quantship.storage.releases import roll_back
from quantship.storage.store import Store

from support.places import InAFolder, InFileSystem
from support.project import retrain
from support.rot import flip, rot
from support.steps import run_as_sent

SEQUENCES = int(os.environ.get("QUANTSHIP_SEQUENCES", "5"))
SEED = int(os.environ.get("QUANTSHIP_SEED", "9"))
EPISODES = 3  # in a sequence, after its first run

WEIGHTS = "model.safetensors"
ADAPTERS = ("half", "good", "most", "ruined")
LIMITS = {"sound": {"max_base_ratio": 2}, "no-worse": {"max_regression": 0.02}}
MOMENTS = ("before evaluate", "after evaluate", "before publish", "before point")
FAIL = ("fail",)
OURS = ("README.md", "report.html", "manifest.json", ".claim")
THEIRS = "v0001/manifest.json", b'{"format": 1, "version": "v0001"}'


@dataclass(frozen=True)
class Spec:
    name: str
    adapter: str | None  # `adapter` is the folder that retraining overwrites
    rounds: bool
    gates: tuple[str, ...]
    keep: int | None
    forced: bool
    store: str

    def steps(self, to):
        steps = [{"uses": "merge", "adapter": self.adapter}] if self.adapter else []
        steps += [{"uses": "quantize", "method": "rtn", "bits": 8, "group_size": 32}] * self.rounds
        gate = {"uses": "evaluate", "data": "heldout.jsonl", "samples": 2}
        steps += [gate | {"id": id, "require": LIMITS[id]} for id in self.gates]
        steps += [{"uses": "publish", "to": str(to), "keep": self.keep}]
        return [step | {"retries": 0} for step in steps]


CHOICES = {
    "name": ["shop", "store", "stall"],
    "adapter": ["adapter", "adapter", "good", "good", "most", "half", "ruined", None],
    "rounds": [False, False, False, True],
    "gates": [("no-worse",), ("no-worse",), ("sound",), ("sound",), ("sound", "no-worse"), ()],
    "keep": [None, None, 1, 2],
    "forced": [False] * 7 + [True],
    "store": ["store"] * 5 + ["elsewhere"],
}


def any_spec(draw):
    return Spec(**{name: draw.choice(values) for name, values in CHOICES.items()})


def edited(draw, spec):
    """The spec with the same checkpoint, and perhaps another name or other gates."""
    return replace(spec, **{name: draw.choice(CHOICES[name]) for name in ("name", "gates")})


def any_edit(draw):
    return draw.choice([("retrain", draw.choice(ADAPTERS)), ("edit_card",), ("edit_card",)])


def any_damage(draw):
    entry = ("damage_entry", draw.choice(["rot", "rot", "flip", "cut", "add", "record"]))
    base = ("damage_base", draw.choice(["rot", "flip"]))
    version = ("damage_old_version", draw.choice([WEIGHTS, WEIGHTS, "manifest.json"]))
    return (*draw.choice([entry, entry, entry, base, version]), draw.randrange(4))


def any_rollback(draw):
    return "roll_back", draw.choice([None, 0, draw.randrange(4)])


def any_gc(draw):
    return "gc", draw.randrange(2)


def sequence(draw):
    """Yield events. Most are followed by a run, which is where they would do harm."""
    yield "run_alone", (spec := any_spec(draw))
    for _ in range(EPISODES):
        match draw.choice(["edit", "damage", "damage", "rollback", "overlap", "interruption"]):
            case "edit":
                yield draw.choice([any_edit(draw), ("edit_rows",), any_gc(draw)])
            case "damage":
                yield any_damage(draw)
            case "rollback":
                yield "run_alone", (spec := replace(any_spec(draw), gates=()))
                yield from draw.choice([[], [any_damage(draw)]])
                yield any_rollback(draw)
                yield ("edit_card",)
            case "overlap":
                spec, other = replace(any_spec(draw), gates=("no-worse",)), any_spec(draw)
                moment = draw.choice(["before publish", "before point", "before evaluate"])
                yield "run_amid", spec, moment, ("overlap", draw.choice([other, other, spec]))
                continue
            case "interruption":
                event = draw.choice([any_damage, any_edit, any_rollback, any_gc, lambda _: FAIL])
                yield "run_amid", (spec := any_spec(draw)), draw.choice(MOMENTS), event(draw)
        yield "run_alone", (spec := edited(draw, spec))


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@dataclass
class Running:
    spec: Spec
    rows: str
    events: dict  # by the moment at which each is to happen


class World:
    """A user's folder and destination, what may happen to them, and the witness of it."""

    def __init__(self, folder, place, tally):
        self.folder, self.place, self.tally = folder, place, tally
        self.running, self.numbers = {}, itertools.count()
        self.pool, self.overlapping, self.may_go_on = ThreadPoolExecutor(1), [], threading.Event()
        self.passes = []  # a gate, its rows, the files that it passed, and those that were latest
        self.versions = {}  # the run that wrote each, and every file as it was then
        self.withdrawn = set()  # weights
        place.write(*THEIRS)

    # The witness

    def files_of(self, version):
        names = [name for name in self.place.names() if name.startswith(f"{version}/")]
        return {name.partition("/")[2]: sha256(self.place.read(name)) for name in names}

    def checkpoint_of(self, version):
        files = self.files_of(version).items()
        return {name.removeprefix("BASE_"): digest for name, digest in files if name not in OURS}

    def latest(self):
        with suppress(FileNotFoundError):
            if isinstance(self.place, InAFolder):
                return (self.place.to / "latest").readlink().name
            return self.place.read("latest").decode().strip()

    def supervise(self, uses, options, job, variables, log, timeout, progress):
        """Run a step in this process, and note what a gate passed."""
        run = self.running[threading.get_ident()]
        log.touch()
        self.happen(run, f"before {uses}")
        if uses != "evaluate":
            return run_as_sent(uses, options, job)
        files = {file.name: sha256(file.read_bytes()) for file in job.given.path.iterdir()}
        against = self.checkpoint_of(self.latest())
        outcome = run_as_sent(uses, options, job)
        gate = "sound" if options.require.max_regression is None else "no-worse"
        self.passes.append((gate, run.rows, files, against))
        self.happen(run, "after evaluate")
        return outcome

    def point(self, original, to, version, withdrawn):
        """Move `latest`, and judge a run's move against what it replaced."""
        if not (run := self.running.get(threading.get_ident())):
            return original(to, version, withdrawn)
        self.versions[version] = run, self.files_of(version)
        if isinstance(to, Bucket) or run.events.get("before point") == FAIL:
            self.happen(run, "before point")  # a folder is locked by now
        old, new = self.checkpoint_of(self.latest()), self.checkpoint_of(version)
        original(to, version, withdrawn)
        self.tally["versions"] += 1
        if "no-worse" in run.spec.gates and old and old != new:
            assert ("no-worse", run.rows, new, old) in self.passes, "not compared with the last"
        if not run.spec.forced and new[WEIGHTS] != old.get(WEIGHTS):
            assert new[WEIGHTS] not in self.withdrawn, "a rollback was undone"
        return None

    def judge(self):
        assert self.place.read(THEIRS[0]) == THEIRS[1]
        if not (version := self.latest()):
            return
        (run, written), files = self.versions[version], self.files_of(version)
        assert files == written, "latest has changed"
        listed = json.loads(self.place.read(f"{version}/manifest.json"))["files"]
        held = {name: files[name] for name in files.keys() - {"manifest.json", ".claim"}}
        assert {name: entry["sha256"] for name, entry in listed.items()} == held, "it is not whole"
        for gate in run.spec.gates:
            seen = [files for *which, files, _ in self.passes if which == [gate, run.rows]]
            assert self.checkpoint_of(version) in seen, f"{gate} did not pass these bytes"

    # What may happen

    def do(self, event):
        getattr(self, event[0])(*event[1:])

    def happen(self, run, moment):
        if event := run.events.pop(moment, None):
            self.tally["events within a run"] += 1
            ours = self.running.pop(threading.get_ident())
            try:
                self.do(event)
            finally:
                self.running[threading.get_ident()] = ours

    def run(self, spec, events=(), listener=lambda event: None):
        """Return the messages of its problems."""
        file = self.folder / f"spec-{next(self.numbers)}.yaml"
        file.write_text(
            yaml.safe_dump({"name": spec.name, "model": "base", "steps": spec.steps(self.place.to)})
        )
        rows = sha256((self.folder / "heldout.jsonl").read_bytes())
        self.running[threading.get_ident()] = Running(spec, rows, dict(events))
        try:
            forced = ["publish"] * spec.forced
            plan, _ = api.prepare(file, (), self.folder / spec.store, forced, True)
            result = api.execute(plan, True, listener)
        finally:
            del self.running[threading.get_ident()]
        self.tally[f"runs {result.status}"] += 1
        self.tally["runs held back"] += "held_back_by" in result.steps["publish"].metrics
        return [problem.message for step in result.steps.values() for problem in step.problems]

    def overlap(self, spec):
        """Run another spec to its end, or until it has to wait for the run that it interrupts."""
        paused = threading.Event()

        def listener(event):
            if getattr(event, "activity", "").startswith("waiting for another run"):
                paused.set()
                self.may_go_on.wait()

        self.tally["overlaps"] += 1
        self.may_go_on.clear()
        self.overlapping.append(other := self.pool.submit(self.run, spec, (), listener))
        other.add_done_callback(lambda _: paused.set())
        paused.wait()

    def run_alone(self, spec):
        """Left alone, a run fails only at a gate, or once on finding damage."""
        for _ in range(3):  # the base may have rotted as well as what was made from it
            problems = self.run(spec)
            if not any("changed" in problem or "damaged" in problem for problem in problems):
                break
            self.judge()
        assert all("`max_" in problem or "`min_" in problem for problem in problems), problems

    def run_amid(self, spec, moment, event):
        try:
            self.run(spec, {moment: event})
        finally:
            self.may_go_on.set()
            while self.overlapping:
                self.overlapping.pop().result()

    def close(self):
        self.pool.shutdown()
        shutil.rmtree(self.folder)
        if isinstance(self.place, InFileSystem):
            self.place.system.rm(self.place.to, recursive=True)

    def fail(self):
        raise OSError(errno.EIO, "the connection broke")

    def retrain(self, adapter):
        shutil.copytree(self.folder / adapter, self.folder / "adapter", dirs_exist_ok=True)

    def edit_card(self):
        (self.folder / "base" / "README.md").write_text(f"Edit {next(self.numbers)}.")

    def edit_rows(self):
        first, *rest = (rows := self.folder / "heldout.jsonl").read_text().splitlines(True)
        rows.write_text("".join([*rest, first]))

    def damage_entry(self, harm, position):
        found = self.folder.glob(f"store/entries/*/checkpoint/{WEIGHTS}")
        if stored := sorted(found, key=lambda file: -file.parent.stat().st_mtime_ns):
            self.harm(stored[position // 2 % len(stored)], harm)

    def damage_base(self, harm, _):
        self.harm(self.folder / "base" / WEIGHTS, harm)

    def harm(self, file, harm):
        self.tally["damage"] += 1
        match harm:
            case "rot":
                rot(self.folder / "store", file)
            case "flip":
                flip(file)
            case "cut":
                file.write_bytes(file.read_bytes()[:-8])
            case "add":
                file.with_name("notes.txt").write_text("Mine.")
            case "record":
                (file.parents[1] / "manifest.json").write_text('{"format": 1}')

    def damage_old_version(self, name, position):
        old = [v for v in self.place.versions() if v in self.versions and v < (self.latest() or "")]
        if old:
            self.tally["damage"] += 1
            file = f"{old[position % len(old)]}/{name}"
            self.place.write(file, self.place.read(file)[:-2] + b"??")

    def roll_back(self, position):
        versions = [version for version in self.place.versions() if version in self.versions]
        wanted = None if position is None or not versions else versions[position % len(versions)]
        with suppress(RefusedError):
            roll_back(self.place.open(), wanted)
            self.tally["rollbacks"] += 1
            for version in (version for version in versions if version > self.latest()):
                written = self.versions[version][1]
                if self.files_of(version)["manifest.json"] == written["manifest.json"]:
                    self.withdrawn.add(written[WEIGHTS])
            self.withdrawn.discard(self.files_of(self.latest())[WEIGHTS])

    def gc(self, keep):
        if (store := Store(self.folder / "store")).exists:
            self.tally["entries collected"] += collect(store, keep, dry_run=False).folders


def test_latest_is_whole_and_every_gate_passed_on_exactly_its_bytes(kites, tmp_path, monkeypatch):
    start, tally = shutil.copytree(kites, tmp_path / "start"), Counter()
    for name, share in (("adapter", 0.5), ("half", 0.5), ("most", 0.8)):
        retrain(shutil.copytree(start / "good", start / name), share)
    monkeypatch.setattr(digests, "LARGE_BYTES", 50_000)  # so that the weights' digests are kept
    monkeypatch.setattr(attempt, "thread_variables", lambda has_company: {})
    monkeypatch.setattr(attempt, "supervise", lambda *sent: world.supervise(*sent))
    for kind in (LocalFolder, Bucket):
        monkeypatch.setattr(
            kind, "point", lambda *given, ours=kind.point: world.point(ours, *given)
        )

    for seed in range(SEED, SEED + SEQUENCES):
        folder, events = shutil.copytree(start, tmp_path / str(seed)), []
        bucket = InFileSystem(f"memory://sequence-{seed}", fsspec.filesystem("memory"))
        with closing(
            World(folder, bucket if seed % 2 else InAFolder(folder / "to"), tally)
        ) as world:
            try:
                for event in sequence(random.Random(seed)):
                    events.append(event)
                    world.do(event)
                    world.judge()
            except Exception as error:
                error.add_note("\n".join(map(str, [f"QUANTSHIP_SEED={seed}", *events])))
                raise
    print(f"{SEQUENCES} sequences:", dict(sorted(tally.items())))
    assert tally["versions"], "nothing was published, so nothing was judged"
