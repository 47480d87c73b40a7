"""Hand a model to an engine, and take its result into our own writer, under our own checks."""

import json
import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.checkpoint.reader import Checkpoint, DenseModel
from quantship.checkpoint.writer import write_checkpoint
from quantship.errors import FailedError, Problem, TransientError, is_out_of_memory
from quantship.model.batches import TokenRow
from quantship.model.catalog import structure_of
from quantship.model.hardware import Cpu
from quantship.progress import Progress
from quantship.quantization.engines import Engine
from quantship.quantization.export import PackedBlock, SolvedBlock, packed_by_block


def run_engine(
    engine: Engine,
    source: DenseModel,
    rows: Sequence[TokenRow],
    planned: ModelInfo,
    device: str,
    scratch: Path,
    progress: Progress,
) -> Iterator[PackedBlock]:
    python = engine.environment.program("python", progress)
    request = write_request(source, rows, planned, scratch, progress)
    variables = os.environ | {"HF_HUB_OFFLINE": "1"} | _visible(device)
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        variables.pop(name, None)
    progress(f"running {engine.name}")
    command = [python, "-P", str(engine.script), str(request)]
    done = subprocess.run(
        command, env=variables, stderr=subprocess.PIPE, text=True, errors="replace"
    )
    print(done.stderr)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2][:300] or f"status {done.returncode}"
        problem = Problem(
            f"{engine.name} failed: {cause}", remedy="See the log, or leave `engine` out."
        )
        passing = done.returncode < 0 or is_out_of_memory(RuntimeError(cause))
        raise TransientError(problem) if passing else FailedError(problem)
    return read_result(Checkpoint(scratch / "result"), planned)


def write_request(
    source: DenseModel,
    rows: Sequence[TokenRow],
    planned: ModelInfo,
    scratch: Path,
    progress: Progress,
) -> Path:
    model = replace(source.info, config=for_transformers_4(source.info.config), side_files={})
    write_checkpoint(scratch / "dense", model, source.load, progress)
    scheme = next(iter(planned.packed.values())).scheme
    request = {
        "model": str(scratch / "dense"),
        "output": str(scratch / "result"),
        "rows": [row.ids for row in rows],
        "bits": scheme.bits,
        "group_size": scheme.group_size,
    }
    (scratch / "request.json").write_text(json.dumps(request))
    return scratch / "request.json"


def for_transformers_4(config: Mapping[str, Any]) -> dict[str, Any]:
    """It would ignore `rope_parameters`, and calibrate with the wrong positions."""
    old = {key: value for key, value in config.items() if key not in ("rope_parameters", "dtype")}
    rope = dict(config.get("rope_parameters") or {})
    if "rope_theta" in rope:
        old["rope_theta"] = rope.pop("rope_theta")
    if rope.get("rope_type", "default") != "default":
        old["rope_scaling"] = rope
    return old | {"torch_dtype": config.get("dtype") or config.get("torch_dtype")}


def _visible(device: str) -> dict[str, str]:
    """Both engines take the first GPU that they see."""
    chosen = torch.device(device)
    if chosen.type == "cpu":
        return {"CUDA_VISIBLE_DEVICES": ""}
    visible, index = os.environ.get("CUDA_VISIBLE_DEVICES"), chosen.index or 0
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[index] if visible else str(index)}


def read_result(result: Checkpoint, planned: ModelInfo) -> Iterator[PackedBlock]:
    structure = structure_of(planned)
    for index, modules in enumerate(packed_by_block(planned, planned)):
        solved = SolvedBlock()
        for module in modules:
            packing, wanted = result.info.packed.get(module), planned.packed[module]
            # An engine keeps its scales in the type that it ran the model in.
            scheme = packing and packing.scheme.with_scales_in(wanted.scheme.scale_dtype)
            if not packing or (packing.shape, scheme) != (wanted.shape, wanted.scheme):
                cause = f"the engine wrote {packing or 'no packed weight'}, not {wanted.scheme}"
                raise FailedError(Problem(cause, module, "Leave `engine` out."))
            weight = WRITABLE[packing.format].unpack(result.parts(module), packing, print)
            solved.packed[module,] = replace(weight, scheme=wanted.scheme).map(lambda t: t[None])
        for name in planned.tensors:  # norms and biases, which AWQ has rescaled
            if structure.block_of(name) == index and name.endswith((".weight", ".bias")):
                solved.rescaled[name] = result.read(name)
        yield solved.pack(planned, Cpu())
