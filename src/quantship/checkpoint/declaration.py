"""What a checkpoint's config says of its quantization, for the whole and for each module."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from quantship.checkpoint.config_groups import group_finder, group_scheme
from quantship.checkpoint.conventions import canonical_name, method_of
from quantship.checkpoint.folder import MODELOPT_CONFIG, Folder
from quantship.checkpoint.schemes import EVERY_ROW, FP8_TENSOR, PER_CHANNEL, PRESETS, Scheme
from quantship.errors import refusal
from quantship.system.files import read_json

Settings = Mapping[str, Any]

QUANTIZATION_KEYS = ("quantization_config", "compression_config")
MLX_KEY = "quantization"
# The types whose tensors keep transformers' names and meaning when MLX-LM converts them.
_KEPT_BY_MLX = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi3 granite olmo2 smollm3
starcoder2""".split()
_MIXED = "MIXED_PRECISION"  # each layer then has a `quant_algo` of its own
_MODELOPT_SCHEMES = {
    "FP8": PRESETS["FP8"],
    "FP8_PER_CHANNEL_PER_TOKEN": PRESETS["FP8_DYNAMIC"],
    "FP8_PB_WO": PRESETS["FP8_BLOCK"],  # vLLM rounds its inputs, in spite of the name
    "FP8_BLOCK_SCALES": PRESETS["FP8_BLOCK"],
    "NVFP4": PRESETS["NVFP4"],
    "W4A16_NVFP4": PRESETS["NVFP4A16"],
}


@dataclass(frozen=True, eq=False)
class Declared:
    """What the config says of one module. Modules of which it says the same share one object."""

    settings: Settings  # the config, with any exceptions for this module applied
    scheme: Scheme | None = None  # if the method names number types; GPTQ and AWQ give `bits`

    def __post_init__(self) -> None:
        for each in filter(None, (self.scheme, self.scheme and self.scheme.inputs)):
            if each.bits < 1 or any(n < 1 and n != -1 for n in (each.rows, each.group_size)):
                raise ValueError(f"there is no {each.label}")


def read_declaration(folder: Folder, config: Settings) -> dict[str, Any]:
    """What the checkpoint says of its own quantization. Some tools use a file of their own."""
    declared: dict[str, Any] = {}
    for name in ("quant_config.json", "quantize_config.json"):
        if name in folder.names:
            declared |= read_json(folder.path / name)
    with _understood(folder.label):
        for key in QUANTIZATION_KEYS:
            declared |= config.get(key) or {}
        # Other tools carry ModelOpt's file along to checkpoints that it does not describe.
        if MODELOPT_CONFIG in folder.names and method_of(declared) in ("", "modelopt"):
            own = read_json(folder.path / MODELOPT_CONFIG)
            declared = {"quant_method": "modelopt", **own.get("quantization", own), **declared}
    if is_from_mlx(config):
        if (kind := config.get("model_type")) not in _KEPT_BY_MLX:
            cause = f"MLX may rename or rewrite the tensors of a {kind} model as it quantizes them"
            raise refusal(cause, folder.label, "Start from the model that MLX converted.")
        return {**config[MLX_KEY], "quant_method": "mlx"}
    return declared


def is_from_mlx(config: Settings) -> bool:
    own = config.get(MLX_KEY)
    is_shaped = isinstance(own, dict) and {"bits", "group_size"} <= own.keys()
    return is_shaped and config.get("quantization_config") in (None, own)


def declares_kv_cache(declared: Settings) -> bool:
    """Whether vLLM takes the config as a request for an FP8 cache."""
    scheme = declared.get("kv_cache_scheme") or declared.get("kv_cache_quant_algo")
    if isinstance(scheme, Mapping):
        return (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
    return str(scheme).upper() == "FP8"


def by_module(declared: Settings, place: str = "") -> Callable[[str], Declared]:
    """Build a search for what the config says of a module, supposing that it is quantized."""
    with _understood(place):
        method = method_of(declared)
        if method == "modelopt":
            return _modelopt(declared, place)
        if method == "mlx":  # a module with other bits has an entry of its own
            own = {k: Declared({**declared, **v}) for k, v in declared.items() if type(v) is dict}
            rest = Declared(declared)
            return lambda module: own.get(module, rest)
        if declared.get("config_groups"):
            return _config_groups(declared)
        if declared.get("dynamic"):
            return _gptq(declared)
        scheme = {"fbgemm_fp8": PRESETS["FP8_DYNAMIC"], "mxfp4": PRESETS["MXFP4A16"]}.get(method)
        everywhere = Declared(declared, _official_fp8(declared) if method == "fp8" else scheme)
        return lambda module: everywhere


@contextmanager
def _understood(place: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, TypeError, ValueError) as error:
        cause = f"its quantization config is malformed ({error})"
        raise refusal(cause, place, "Use the config that was saved with the weights.") from None


def _config_groups(declared: Settings) -> Callable[[str], Declared]:
    groups = [group for group in declared["config_groups"].values() if group.get("weights")]
    each = {
        index: Declared({**declared, **{k: v for k, v in group.items() if v}}, group_scheme(group))
        for index, group in enumerate(groups)
    }
    if len(each) == 1:
        return lambda module: each[0]
    find, unnamed = group_finder(groups), Declared(declared)
    return lambda module: unnamed if (index := find(module)) is None else each[index]


def _gptq(declared: Settings) -> Callable[[str], Declared]:
    """GPTQModel's `dynamic` maps patterns to other settings. The first that matches decides."""
    rules, rest = [], Declared(declared)
    for pattern, changes in declared["dynamic"].items():
        own = rest if pattern.startswith("-:") else Declared({**declared, **changes})
        with suppress(re.error):  # then no loader matches it either
            rules.append((re.compile(re.sub(r"^[+-]:", "", pattern)).match, own))
    while rules and rules[-1][1] is rest:
        rules.pop()
    return lambda module: next((own for matches, own in rules if matches(module)), rest)


def _modelopt(declared: Settings, place: str) -> Callable[[str], Declared]:
    def named(settings: Settings) -> Declared:
        algorithm = str(settings.get("quant_algo") or _MIXED).upper()
        if algorithm not in (*_MODELOPT_SCHEMES, _MIXED):  # its tensors may only look familiar
            remedy = f"Start from a 16-bit model, or from: {', '.join(_MODELOPT_SCHEMES)}."
            raise refusal(f"quantship cannot read ModelOpt's {algorithm}", place, remedy)
        return Declared(declared, _MODELOPT_SCHEMES.get(algorithm))

    layers = declared.get("quantized_layers") or {}
    kinds = {entry.get("quant_algo"): named(entry) for entry in layers.values()}
    own = {canonical_name(name): kinds[entry.get("quant_algo")] for name, entry in layers.items()}
    rest = named(declared)

    def find(module: str) -> Declared:
        name = canonical_name(module)
        return own.get(name) or own.get(re.sub(r"(?<=\.experts)\..*", "", name), rest)

    return find if own else lambda module: rest


def _official_fp8(declared: Settings) -> Scheme:
    rows, size = map(int, declared.get("weight_block_size") or (EVERY_ROW, PER_CHANNEL))
    inputs = replace(FP8_TENSOR, rows=1, group_size=size, dynamic=True)
    is_static = declared.get("activation_scheme") == "static"
    return Scheme(8, size, True, "float", rows, inputs=FP8_TENSOR if is_static else inputs)
