"""What a killed run needs to go on: the finished blocks, and the activations after one of them.

Blocks are small, and each is written in the background. Activations are large, so a snapshot of
them is taken only as often as the run can afford. They are stored row by row, so another device
or another number of workers can read them; or by batch, if blocks hand on more than hidden states.
docs/storage.md has the format.
"""

import hashlib
import io
import json
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map_only

from quantship.errors import RefusedError
from quantship.model.batches import Batch
from quantship.model.replay import State, loaded, stored
from quantship.model.streamed import StreamedModel
from quantship.quantization.export import PackedBlock
from quantship.quantization.overflow import Float16OverflowError
from quantship.quantization.workers import Team
from quantship.system.files import read_json, stamp, write_json

FORMAT = 2
RECORD = "journal.json"
TIME_SHARE = 0.04  # of the run, which leaves a margin under 5% for a slow write
SLOW_DISK = 200e6  # bytes a second, assumed until a snapshot has been timed


@dataclass(frozen=True)
class Record:
    """How far a run came. A file counts only once a record names it."""

    input: str  # a digest of the model, the rows and the options
    dtype: str  # the type that the scales were chosen for
    blocks: int = 0
    files: dict[str, str] = field(default_factory=dict)  # each one's SHA-256
    format: int = FORMAT


@dataclass(frozen=True)
class Journals:
    """What a step's journals have in common. There is one for each walk through the blocks."""

    folder: Path
    input: str
    dtype: str
    team: Team
    started: float  # when the run did, since the epoch
    read: Mapping[Path, object] = field(default_factory=dict)  # each file's stamp at the start
    batches: str = ""  # a digest of which rows are in which batch, if states are stored by batch


class Journal:
    """One walk's journal. `note` says why an earlier one was dropped, if one was."""

    def __init__(self, journals: Journals, walk: str) -> None:
        team = self._team = journals.team
        self._folder, self._started = journals.folder / walk, journals.started
        self._read = journals.read
        self._writer = ThreadPoolExecutor(1)
        self._pending: Future[dict[str, str]] | None = None
        self._spent, self._seconds_per_byte = 0.0, 1 / SLOW_DISK
        self._by_batch = bool(journals.batches)
        fresh = Record(journals.input + journals.batches, journals.dtype)
        self._record, self.note = team.exchange(self._open(fresh) if team.leads else (fresh, ""))[0]
        self.resumed = self._record.blocks
        self._block_files = {n: d for n, d in self._record.files.items() if n.startswith("block-")}

    def _open(self, fresh: Record) -> tuple[Record, str]:
        fields = _fields(self._folder / RECORD)
        checksum, fault = fields.pop("checksum", None), ""
        if checksum != _checksum(fields):
            fault = f"its {RECORD} is damaged" if (self._folder / RECORD).exists() else ""
        elif fields.get("format") != FORMAT:
            fault = "another release of quantship wrote it"
        elif (record := Record(**fields)).input != fresh.input:
            fault = "it is of another model, other rows or other options"
            fault += ", or in other batches" if self._by_batch else ""
        elif (record.dtype, fresh.dtype) == ("bfloat16", "float16"):
            raise Float16OverflowError  # an earlier attempt saw it
        elif record.dtype == fresh.dtype:  # otherwise float16 overflowed, which has its own note
            damaged = (n for n, digest in record.files.items() if self._digest(n) != digest)
            if not (name := next(damaged, None)):
                return record, ""
            fault = f"its {name} is damaged"
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        return fresh, fault and f"An earlier attempt's journal was dropped, because {fault}."

    def finished_blocks(self) -> Iterator[PackedBlock]:
        for index in range(self.resumed):
            with safetensors.safe_open(self._folder / f"block-{index}", "pt") as file:
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                yield PackedBlock(tensors, *json.loads(file.metadata()["findings"]))

    def states(self, stream: int, batches: Sequence[Batch], model: StreamedModel) -> list[State]:
        """What the last finished block left of one stream."""
        workspace, rest = model.workspace, (None,) * (model.structure.results - 1)
        if self._by_batch:
            return [self._read_state(stream, batch, model) for batch in batches]
        with ExitStack() as stack:
            rows: dict[str, Any] = {}
            for name in self._record.files:
                if name.startswith(f"after-{self.resumed}/{stream}-"):
                    file = stack.enter_context(safetensors.safe_open(self._folder / name, "pt"))
                    rows |= dict.fromkeys(file.keys(), file)
            stacks = (
                pad_sequence([rows[str(n)].get_tensor(str(n)) for n in batch.numbers], True)
                for batch in batches
            )
            hidden = (workspace.store(each.to(workspace.device, model.dtype)) for each in stacks)
            return [State(each, rest if model.structure.results else None) for each in hidden]

    def _read_state(self, stream: int, batch: Batch, model: StreamedModel) -> State:
        path, space = self._folder / _state_file(self.resumed, stream, batch), model.workspace
        dtype, tree = torch.load(path, space.device, weights_only=True)
        hidden, *others = tree_map_only(
            torch.Tensor, lambda t: t.to(model.dtype) if t.dtype == dtype else t, tree
        )
        return State(space.store(hidden), *stored(others, space))

    def add_block(self, index: int, block: PackedBlock) -> None:
        """Start to write a finished block."""
        began = time.monotonic()
        self.wait()
        if self._team.leads:
            self._pending = self._writer.submit(self._write_block, index, block)
        self._spent += time.monotonic() - began

    def snapshot_if_due(
        self,
        blocks: int,
        streams: Sequence[Sequence[State]],
        batches: Sequence[Batch],
        size: int,
    ) -> None:
        """Record the activations after so many `blocks`, of `size` bytes, if there is time to."""
        began = time.monotonic()
        allowed = TIME_SHARE * (time.time() - self._started) - self._spent
        if self._team.exchange(size * self._seconds_per_byte <= allowed)[0]:
            self.snapshot(blocks, streams, batches)
            self._spent += (seconds := time.monotonic() - began)
            self._seconds_per_byte = seconds / max(size, 1)

    def snapshot(
        self, blocks: int, streams: Sequence[Sequence[State]], batches: Sequence[Batch]
    ) -> None:
        """Make the first so many `blocks` safe. After the last one, no streams are needed."""
        files: dict[str, str] = {}
        for stream, states in enumerate(streams):
            for batch, state in zip(batches, states, strict=True):
                content = _whole(state) if self._by_batch else _by_row(state, batch)
                files |= self._write(_state_file(blocks, stream, batch), content)
        self.wait()
        files = {
            name: digest for theirs in self._team.exchange(files) for name, digest in theirs.items()
        }
        # Blocks that may have been solved from other weights must not outlive a kill.
        if self._team.leads and all(stamp(path) == was for path, was in self._read.items()):
            record = Record(
                self._record.input, self._record.dtype, blocks, self._block_files | files
            )
            fields = asdict(record)
            write_json(self._folder / RECORD, fields | {"checksum": _checksum(fields)})
            for older in self._folder.glob("after-*"):
                if int(older.name.removeprefix("after-")) < blocks:
                    shutil.rmtree(older)

    def wait(self) -> None:
        """Wait for the block that is being written."""
        pending, self._pending = self._pending, None
        if pending:
            self._block_files |= pending.result()

    def _write_block(self, index: int, block: PackedBlock) -> dict[str, str]:
        tensors = {
            n: t.clone(memory_format=torch.contiguous_format) for n, t in block.tensors.items()
        }
        findings = json.dumps([block.errors, block.recoveries])
        return self._write(
            f"block-{index}", safetensors.torch.save(tensors, {"findings": findings})
        )

    def _write(self, name: str, content: bytes) -> dict[str, str]:
        path = self._folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content)
        return {name: hashlib.sha256(content).hexdigest()}

    def _digest(self, name: str) -> str | None:
        try:
            with (self._folder / name).open("rb") as stream:
                return hashlib.file_digest(stream, "sha256").hexdigest()
        except FileNotFoundError:
            return None


def _state_file(blocks: int, stream: int, batch: Batch) -> str:
    return f"after-{blocks}/{stream}-{batch.numbers[0]}"


def _by_row(state: State, batch: Batch) -> bytes:
    rows = zip(batch.numbers, batch.rows, state.hidden().cpu(), strict=True)
    return safetensors.torch.save({str(n): values[: len(r.ids)].clone() for n, r, values in rows})


def _whole(state: State) -> bytes:
    tree = loaded([state.hidden, state.rest, dict(state.shared)])
    torch.save((tree[0].dtype, tree), content := io.BytesIO())
    return content.getvalue()


def _fields(record: Path) -> dict[str, Any]:
    try:
        return read_json(record)
    except RefusedError:
        return {}


def _checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()
