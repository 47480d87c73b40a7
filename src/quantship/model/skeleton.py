"""transformers' own model for a config, without weights."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto as auto

from quantship.checkpoint.description import ModelInfo, without_quantization
from quantship.errors import Problem, QuantshipError, RefusedError, is_out_of_memory
from quantship.model.kinds import class_name, task_of, text_type

Skeleton = Any  # transformers' model classes share no useful type

_CLASSES = {
    "generate": (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, auto.MODEL_FOR_CAUSAL_LM_MAPPING),
    "classify": (auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,),
    "embed": (auto.MODEL_MAPPING,),
}
_STILL_WORKS = "`merge`, `dequantize` and `publish` work on any model."


def within(path: str, outer: str) -> bool:
    return not outer or path == outer or path.startswith(f"{outer}.")


def unsupported(model: ModelInfo, cause: str, remedy: str = _STILL_WORKS) -> RefusedError:
    """The refusal of a model that cannot be run a block at a time."""
    message = f"this step cannot run `{model.config.get('model_type')}` models: {cause}"
    return RefusedError(Problem(message, model.label, remedy, "structure"))


@contextmanager
def explained(
    model: ModelInfo, activity: str, remedy: str = f"Check config.json. {_STILL_WORKS}"
) -> Iterator[None]:
    """Turn whatever transformers' code raises into a refusal that quotes it."""
    try:
        yield
    except Exception as error:
        if isinstance(error, QuantshipError) or is_out_of_memory(error):
            raise
        said = " ".join(str(error).split())[:300]
        cause = f"transformers fails {activity} ({type(error).__name__}: {said})"
        raise unsupported(model, cause, remedy) from error


@contextmanager
def weightless() -> Iterator[None]:
    """Parameters go to the meta device. Buffers, such as rotary frequencies, stay real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return nn.Parameter(parameter.to("meta"), requires_grad=False)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def build_skeleton(model: ModelInfo, device: torch.device, dtype: torch.dtype) -> Skeleton:
    """The model with its parameters on the meta device, and its buffers on `device`."""
    with explained(model, "to build it"):
        config = _config(model)
        kind = _model_class(model, config)
        # Fused attention leaves Gemma 2's soft cap out.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        attention = {"attn_implementation": "eager"} if is_capped else {}
        with device if device.type == "meta" else weightless():
            skeleton = kind._from_config(config, dtype=dtype, **attention)
    for module in skeleton.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    if task_of(model) == "classify":  # vLLM scores a row's last token, even if it is the pad token
        skeleton.config.get_text_config().pad_token_id = -1
    return skeleton.eval()


def _config(model: ModelInfo) -> Any:
    settings = copy.deepcopy(without_quantization(model.config))
    settings.pop("auto_map", None)
    model_type = text_type(settings) or settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise unsupported(model, f"transformers {transformers.__version__} does not have them")
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind.from_dict(kind._decode_special_floats(settings) | {"model_type": model_type})
    if config.is_encoder_decoder:
        raise unsupported(model, "they have an encoder and a decoder")
    return config


def _model_class(model: ModelInfo, config: Any) -> Any:
    """The class that the config names, if it is one for this config and task, or the usual one."""
    task = task_of(model)
    usual: list[Any] = [each[type(config)] for each in _CLASSES[task] if type(config) in each]
    usual = [kind[0] if isinstance(kind, tuple) else kind for kind in usual]
    named: Any = getattr(transformers, class_name(model.config), None)
    fits = getattr(named, "config_class", None) is type(config)
    if fits and (named in usual or (named.can_generate() == (task == "generate") and not usual)):
        return named
    if not usual:
        raise unsupported(model, f"transformers has no class with which to {task}")
    return usual[0]
