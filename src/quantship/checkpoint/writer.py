"""Writing a checkpoint one tensor at a time.

safetensors' own writer needs a whole shard in memory. We know every shape beforehand, so the
header goes first and each tensor follows as soon as it is made.
"""

import hashlib
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import torch

from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.folder import CONFIG, INDEX, WEIGHTS
from quantship.checkpoint.headers import FLOATS, TensorInfo, encode_header
from quantship.errors import refusal
from quantship.progress import Progress, silent
from quantship.system.files import write_json
from quantship.system.machine import reuse_freed_memory
from quantship.system.text import natural_order

SHARD_BYTES = 5 * 10**9


def rewrite_checkpoint(
    folder: Path, model: ModelInfo, produce: Callable[[str], torch.Tensor], progress: Progress
) -> dict[str, str]:
    """For a step whose arithmetic is light, and which is bound by hashing and writing instead."""
    threads = torch.get_num_threads()
    reuse_freed_memory()
    torch.set_num_threads(max(1, threads - 2))
    try:
        return write_checkpoint(folder, model, produce, progress)
    finally:
        torch.set_num_threads(threads)


def write_checkpoint(
    folder: Path,
    model: ModelInfo,
    produce: Callable[[str], torch.Tensor],
    progress: Progress = silent,
    shard_bytes: int = SHARD_BYTES,
) -> dict[str, str]:
    """Write `model`, asking for its tensors in layer order. Returns each shard's SHA-256."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, source in model.side_files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source, folder / name)
    write_json(folder / CONFIG, model.config)

    written, total = 0, model.size

    def contents(tensors: Mapping[str, TensorInfo]) -> Iterator[memoryview]:
        nonlocal written
        yield memoryview(encode_header(dict(tensors)))
        for name, info in tensors.items():
            progress("writing tensors", written, total)
            tensor = _conform(name, produce(name), info)
            yield tensor.flatten().view(torch.uint8).numpy().data
            written += info.size

    shards = _shard(model.tensors, shard_bytes)
    digests = {file: _write(folder / file, contents(tensors)) for file, tensors in shards.items()}
    if len(shards) > 1:
        weight_map = {name: file for file, tensors in shards.items() for name in tensors}
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
    return digests


def _shard(tensors: Mapping[str, TensorInfo], limit: int) -> dict[str, dict[str, TensorInfo]]:
    shards: list[dict[str, TensorInfo]] = [{}]
    size = 0
    for name in sorted(tensors, key=natural_order):
        if size and size + tensors[name].size > limit:
            shards.append({})
            size = 0
        shards[-1][name] = tensors[name]
        size += tensors[name].size
    if len(shards) == 1:
        return {WEIGHTS: shards[0]}
    return {f"model-{i:05}-of-{len(shards):05}.safetensors": s for i, s in enumerate(shards, 1)}


def _conform(name: str, tensor: torch.Tensor, info: TensorInfo) -> torch.Tensor:
    """The tensor in its planned type. No step may write a value that is not finite."""
    dtype = getattr(torch, info.dtype)
    if tensor.shape != info.shape or (info.dtype not in FLOATS and tensor.dtype != dtype):
        raise AssertionError(f"{name} was planned as {info}, not {tensor.dtype} {tensor.shape}")
    stored = tensor.to("cpu", dtype).contiguous()
    if info.dtype in FLOATS and not is_finite(stored):
        if is_finite(tensor):
            cause = f"it holds {tensor.abs().max():.3g}, which is too large for {info.dtype}"
            raise refusal(cause, name, "Set `dtype: bfloat16`.")
        remedy = "The model or adapter is damaged, or its training diverged. Use an earlier one."
        raise refusal("it holds NaN or infinity", name, remedy)
    return stored


def is_finite(tensor: torch.Tensor) -> bool:
    """One pass and no temporary: NaN and infinity both show in the extremes."""
    return not tensor.numel() or all(map(torch.isfinite, torch.aminmax(tensor)))


def _write(path: Path, pieces: Iterator[memoryview]) -> str:
    """Hash and write each piece while the next one is being made."""
    digest = hashlib.sha256()
    pending: list[Future[object]] = []
    with path.open("wb") as stream, ThreadPoolExecutor(2) as pool:
        for piece in pieces:
            for job in pending:
                job.result()
            pending = [pool.submit(stream.write, piece), pool.submit(digest.update, piece)]
        for job in pending:
            job.result()
    return digest.hexdigest()
