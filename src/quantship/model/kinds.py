"""What a config and its side files say of the kind of model that they belong to."""

from quantship.checkpoint.conventions import Config
from quantship.checkpoint.description import ModelInfo
from quantship.model.structure import Task

# Models that exist only as remote code: where their language model is, and its transformers type.
REMOTE_CODE = {"minicpmv": ("llm.", "qwen2")}
# Types that vLLM dropped, and the type that rewrites.py turns each into.
REWRITABLE = {"baichuan": "llama", "qwen": "qwen2"}


def text_type(config: Config) -> str | None:
    """The transformers type of a remote-code model's language model."""
    if str(config.get("version", 2.6)) != "2.6":  # other MiniCPM-Vs hold other language models
        return None
    return REMOTE_CODE.get(str(config.get("model_type")), (None, None))[1]


def text_prefix(config: Config) -> str:
    """What a remote-code model puts before its language model's names. Others put nothing."""
    return REMOTE_CODE[config["model_type"]][0] if text_type(config) else ""


def class_name(config: Config) -> str:
    return str(next(iter(config.get("architectures") or ()), ""))


def task_of(model: ModelInfo) -> Task:
    name = class_name(model.config)
    if name.endswith("ForSequenceClassification"):
        return "classify"
    is_bare = name.endswith("Model") and not any(word in name for word in ("For", "LMHead", "Chat"))
    return "embed" if is_bare or "modules.json" in model.side_files else "generate"
