"""Which files of a model folder are its weights, and which travel beside them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, cast

from quantship.checkpoint.headers import StoredTensor, read_header
from quantship.checkpoint.pickled import read_pickled
from quantship.errors import Problem, refusal, refuse_any
from quantship.system.files import read_json
from quantship.system.text import listed

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
PICKLED_WEIGHTS = "pytorch_model.bin"
INDEX = "model.safetensors.index.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MANIFEST = "manifest.json"
REPORT = "report.html"  # a published version has both
TEMPLATE_FOLDER = "additional_chat_templates"

# sentence-transformers keeps each module after the model, such as 1_Pooling, in its own folder.
_IN_A_MODULE = re.compile(r"\d+_[A-Z]\w*/[^./][^/]*")
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf")
_OTHER_RUNTIMES = (".onnx", ".onnx_data", ".ot", ".tflite", ".index.json")
# These describe the input, and would mislead a loader if they were left beside the output.
_NOT_CARRIED = (
    CONFIG,
    MANIFEST,
    REPORT,
    "adapter_config.json",
    "quantize_config.json",
    "quant_config.json",
    MODELOPT_CONFIG,
)
# What trainers leave beside a full fine-tune. It holds local paths, and often the system prompt.
TRAINERS_OWN = (
    *("args.json", "sft_args.json", "training_args.yaml", "llamaboard_config.yaml"),
    *("trainer_state.json", "trainer_log.jsonl", "logging.jsonl", "running_log.txt"),
)


@dataclass(frozen=True)
class Folder:
    """A model's files. For a hub model, `path` holds only those fetched so far."""

    path: Path
    names: frozenset[str]
    open: Callable[[str], IO[bytes]]
    label: str

    def place(self, name: str) -> str:
        return f"{self.label}/{name}"


def local_folder(path: Path) -> Folder:
    def open_file(name: str) -> IO[bytes]:
        try:
            return (path / name).open("rb")
        except OSError as error:
            cause = f"cannot be read: {error.strerror}"
            raise refusal(cause, path / name, "Check the file and its permissions.") from None

    files = [*path.glob("*"), *path.glob(f"{TEMPLATE_FOLDER}/*"), *path.glob("[0-9]*_*/*")]
    names = frozenset(file.relative_to(path).as_posix() for file in files if not file.is_dir())
    return Folder(path, names, open_file, str(path))


def side_files(folder: Folder) -> list[str]:
    """List the files that are copied unchanged: tokenizer, template, remote code and the like."""
    return sorted(
        name
        for name in folder.names
        if _IN_A_MODULE.fullmatch(name)
        or (
            PurePosixPath(name).parent.name in ("", TEMPLATE_FOLDER)
            and not name.startswith(".")
            and not name.endswith(_WEIGHT_SUFFIXES + _OTHER_RUNTIMES)
            and name not in _NOT_CARRIED + TRAINERS_OWN
        )
    )


def weight_files(folder: Folder) -> tuple[list[str], str | None]:
    """Return the files that hold the weights, and their index if they have one."""
    for single in (WEIGHTS, PICKLED_WEIGHTS):  # in transformers' order of preference
        if single in folder.names:
            return [single], None
        if (index := f"{single}.index.json") in folder.names:
            shards = sorted(set(_weight_map(folder, index).values()))
            remedy = f"{index} lists it. Copy or download the model again."
            missing = [shard for shard in shards if shard not in folder.names]
            refuse_any(Problem("this shard is missing", folder.place(s), remedy) for s in missing)
            return shards, index
    # AutoGPTQ names its one file for the scheme, as in gptq_model-4bit-128g.safetensors.
    others = [
        name
        for name in folder.names
        if re.fullmatch(r"gptq_model-[^/]*\d+g?(bit)?\.(safetensors|bin)", name)
    ]
    if len(others) == 1:
        return others, None
    shards = sorted(name for name in folder.names if re.search(r"-\d+-of-\d+\.", name))
    raise refusal(
        f"{INDEX} is missing" if shards else f"there is no {WEIGHTS} or {PICKLED_WEIGHTS} here",
        folder.label,
        "Point `model` at a whole folder written by `save_pretrained`.",
    )


def has_weights(folder: Folder) -> bool:
    own = (name for name in folder.names if not _IN_A_MODULE.fullmatch(name))
    return any(name.endswith((".safetensors", ".bin")) for name in own)


def used_files(folder: Folder) -> list[str]:
    """List every file that a step may read."""
    files, index = weight_files(folder)
    settings = folder.names & {index, *_NOT_CARRIED, *TRAINERS_OWN}
    return sorted({*files, *side_files(folder), *settings} - {MANIFEST, REPORT})


def tensors_in(folder: Folder, file: str) -> dict[str, StoredTensor]:
    read = read_header if file.endswith(".safetensors") else read_pickled
    with folder.open(file) as stream:
        return read(stream, file, folder.place(file))


def locate_tensors(folder: Folder) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    files, index = weight_files(folder)
    remedy = "The folder mixes files from two saves. Copy or download the model again."
    for file in files:
        found = tensors_in(folder, file)
        if twice := sorted(found.keys() & tensors.keys()):
            cause = f"{listed(twice)} also stored in {tensors[twice[0]].file}"
            raise refusal(cause, folder.place(file), remedy)
        tensors |= found
    if index and (absent := _weight_map(folder, index).keys() - tensors.keys()):
        raise refusal(f"no shard holds {listed(sorted(absent))}", folder.place(index), remedy)
    if not tensors:
        raise refusal("it holds no tensors", folder.place(files[0]), "Save the model again.")
    return tensors


def _weight_map(folder: Folder, index: str) -> dict[str, str]:
    entries = read_json(folder.path / index).get("weight_map")
    shards = entries.values() if isinstance(entries, dict) else ()
    if not shards or not all(isinstance(shard, str) for shard in shards):
        raise refusal("it has no `weight_map`", folder.place(index), "Fetch the file again.")
    return cast(dict[str, str], entries)
