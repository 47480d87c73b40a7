"""Give the base the head that its adapters were trained with: a classifier's, or none at all."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantship.checkpoint.conventions import find_embedding_and_head, text_config
from quantship.checkpoint.description import ModelInfo, with_setting
from quantship.checkpoint.folder import CONFIG, local_folder, side_files
from quantship.checkpoint.headers import StoredTensor, TensorInfo
from quantship.errors import refusal
from quantship.evaluation.pooling import MODULES
from quantship.lora import tokenizer
from quantship.lora.adapter import adapter_tensors, read_record, read_settings
from quantship.lora.folders import run_folders
from quantship.model.catalog import remembered
from quantship.model.kinds import class_name, task_of
from quantship.model.structure import Task
from quantship.system.files import read_json

_SENTENCE_FILE = re.compile(
    r"\d+_\w+/.+|(modules|config_sentence_transformers|sentence_bert_config)\.json"
)
_CLASSIFIER = re.compile(r"(score|classifier)\.(\w+\.)?(weight|bias)")
_SAVED_AS = re.compile(r"^base_model\.model\.|(?<=\.)(modules_to_save(\.default)?|base_layer)\.")
_LABEL_SETTINGS = ("id2label", "label2id", "num_labels", "problem_type")
_AUTO_CLASSES = {"classify": "AutoModelForSequenceClassification", "embed": "AutoModel"}


@dataclass(frozen=True)
class Headed:
    """The base as training saw it."""

    model: ModelInfo
    renamed: Mapping[str, str] = field(default_factory=dict)  # each tensor's name in the files
    # A head that the base lacks starts out as the first adapter's.
    added: Mapping[str, tuple[Path, StoredTensor]] = field(default_factory=dict)


def with_head(
    base: ModelInfo, adapters: Sequence[Path], task: Task | None = None, labels: Sequence[str] = ()
) -> Headed:
    """The base for `task`, which by default is the one that the adapters show."""
    task = task or _trained_task(base, adapters)
    if labels and task != "classify":
        cause = "`labels` names a classifier's scores, and this is not a classifier"
        raise refusal(cause, adapters[0], "Leave the option out.")
    if task == "generate":
        if task_of(base) != task:
            cause = "`task: generate` needs a base with a language model's head"
            raise refusal(cause, base.label, "Leave the option out, or name another base.")
        return Headed(base)
    model = base if task == task_of(base) else _headless(base, task)
    if own := next(filter(None, map(sentence_files, adapters)), None):
        model = replace(model, side_files=_without_sentence_files(model) | own)
    return _classifier(model, adapters, labels) if task == "classify" else Headed(model)


def sentence_files(adapter: Path) -> dict[str, Path]:
    """What sentence-transformers saved beside an adapter: its pooling, and any layers after it."""
    names = side_files(local_folder(adapter)) if (adapter / MODULES).is_file() else ()
    return {name: adapter / name for name in names if _SENTENCE_FILE.fullmatch(name)}


def _without_sentence_files(model: ModelInfo) -> dict[str, Path]:
    return {n: path for n, path in model.side_files.items() if not _SENTENCE_FILE.fullmatch(n)}


def _trained_task(base: ModelInfo, adapters: Sequence[Path]) -> Task:
    shown = {
        task: folder for folder in adapters if (task := task_shown(folder, class_name(base.config)))
    }
    if len(shown) > 1:
        cause = f"{shown['classify']} is a classifier, and {shown['embed']} an embedding model"
        raise refusal(cause, remedy="Merge each in a step of its own.")
    return next(iter(shown), task_of(base))


def task_shown(adapter: Path, base_class: str = "") -> Task | None:
    """The task that an adapter was trained for, if it shows one other than to generate."""
    settings, names = read_settings(adapter), adapter_tensors(adapter)
    if settings.task_type == "SEQ_CLS" or "score.weight" in _saved_head(adapter):
        return "classify"
    trained_as = settings.model_class
    is_bare = trained_as != base_class and trained_as.endswith("Model")
    is_bare &= not re.search("For[A-Z]|LMHead|Chat", trained_as)
    embeds = is_bare or settings.task_type == "FEATURE_EXTRACTION" or (adapter / MODULES).is_file()
    has_head = _saved_head(adapter) or any("lm_head." in name for name in names)
    return "embed" if embeds and not has_head else None


def _saved_head(adapter: Path) -> dict[str, StoredTensor]:
    saved = {_SAVED_AS.sub("", key): tensor for key, tensor in adapter_tensors(adapter).items()}
    return {n: t for n, t in saved.items() if _CLASSIFIER.fullmatch(n) and ".lora_" not in n}


def _headless(base: ModelInfo, task: Task) -> ModelInfo:
    """The base without its own head, under the class for `task`."""
    tables = find_embedding_and_head(base.tensors)
    head = f"{tables[1]}." if tables else "lm_head."
    tensors = {
        name: tensor
        for name, tensor in base.tensors.items()
        if not name.startswith(head) and not _CLASSIFIER.fullmatch(name)
    }
    config = {key: value for key, value in base.config.items() if key not in _LABEL_SETTINGS}
    config["architectures"] = [_class_for(base, task)[0]]
    return replace(base, config=config, tensors=tensors, side_files=_without_sentence_files(base))


def _class_for(model: ModelInfo, task: Task) -> tuple[str, str]:
    """The name of the class for a task, and of the attribute that holds its body."""
    model_type = model.config.get("model_type")

    def find() -> list[str]:
        import transformers
        from transformers.models.auto import modeling_auto as auto

        names = auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        name = (names if task == "classify" else auto.MODEL_MAPPING_NAMES).get(str(model_type))
        kind = getattr(transformers, name, None) if isinstance(name, str) else None
        return [kind.__name__, kind.base_model_prefix] if kind else []

    if found := json.loads(remembered(model, f"class to {task}", find)):
        return found[0], found[1]
    if remote := (model.config.get("auto_map") or {}).get(_AUTO_CLASSES[task]):
        return remote.rpartition(".")[2], "model"
    cause = f"there is no {_AUTO_CLASSES[task]} for `{model_type}` models, to load the result with"
    raise refusal(cause, model.label, "Check that the adapter was trained on this base.")


def _classifier(model: ModelInfo, adapters: Sequence[Path], labels: Sequence[str]) -> Headed:
    trained = next((folder for folder in adapters if _saved_head(folder)), None)
    saved = _saved_head(trained) if trained else {}
    tables, head = find_embedding_and_head(model.tensors), {}
    for name, tensor in saved.items():
        shape = tensor.info.shape
        if name == "score.weight" and tables:  # so that one made for another base is refused
            shape = (*shape[:1], model.tensors[f"{tables[0]}.weight"].shape[1])
        head[name] = TensorInfo(model.dtype, shape)
    stored = {n: t for n, t in model.tensors.items() if _CLASSIFIER.fullmatch(n)}
    new = {n: t for n, t in head.items() if n not in stored or stored[n].shape != t.shape}
    if not (rows := [t.shape[0] for t in (stored | new).values() if len(t.shape) == 2]):
        cause = "a classifier needs a `score` head, and neither the adapter nor the base holds one"
        raise refusal(cause, adapters[0], "Train with `modules_to_save: [score]`, which saves it.")

    # A bare model's tensors lack the prefix that they have beside a head.
    prefix = f"{_class_for(model, 'classify')[1]}." if tables and "." not in tables[0] else ""
    renamed = {f"{prefix}{name}": name for name in model.tensors if name not in stored}
    tensors = {name: model.tensors[old] for name, old in renamed.items()} | stored | new
    config = _with_labels(model, trained or adapters[0], min(rows), labels)
    added = {name: (trained or adapters[0], saved[name]) for name in new}
    return Headed(replace(model, config=config, tensors=tensors), renamed, added)


def _with_labels(
    model: ModelInfo, adapter: Path, count: int, labels: Sequence[str]
) -> dict[str, Any]:
    """The config with the labels and the padding token, of which PEFT records neither."""
    if labels and len(labels) != count:
        cause = f"`labels` names {len(labels)}, and the head gives {count} scores"
        raise refusal(cause, adapter, "Give one name for each score, in their order.")
    files = (folder / CONFIG for folder in run_folders(adapter))
    beside = next((read_json(file) for file in files if file.is_file()), {})
    fitting = [c for c in (beside, model.config) if len(c.get("id2label") or ()) == count]
    known = fitting[0]["id2label"] if fitting else {}
    names = labels or [known.get(str(n), f"LABEL_{n}") for n in range(count)]
    config = {key: value for key, value in model.config.items() if key not in _LABEL_SETTINGS}
    config["id2label"] = {str(n): name for n, name in enumerate(names)}
    config["label2id"] = {name: n for n, name in enumerate(names)}
    kinds = [beside.get("problem_type"), read_record(adapter).problem_type]
    if kind := next(filter(None, [*kinds, *(c.get("problem_type") for c in fitting)]), None):
        config["problem_type"] = kind

    # transformers scores a row at its last token that is not padding.
    pads = (
        text_config(beside).get("pad_token_id"),
        tokenizer.pad_token_id(tokenizer.tokenizer_files(adapter)),
        text_config(config).get("pad_token_id"),
        tokenizer.pad_token_id(model.side_files),
    )
    pad = next((pad for pad in pads if pad is not None), None)
    return config if pad is None else stated(config, "pad_token_id", pad)


def stated(
    config: Mapping[str, Any], key: str, value: object, only: object = None
) -> dict[str, Any]:
    """Set a key in every copy of the config, and in the text config even if it was absent."""
    changed = with_setting(config, key, value, only)
    if nested := next((name for name in ("text_config", "llm_config") if changed.get(name)), None):
        return changed | {nested: changed[nested] | {key: value}}
    return changed | {key: value}
