"""What each release of vLLM can load, as data. The facts are from its source."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from quantship.checkpoint.schemes import PER_CHANNEL

GROUP_SIZES = (128, 64, 32)
VOCABULARY_PADDING = 64

# Families of kernels, by vLLM's names. WNA16 is for integer weights with inputs in 16 bits.
Kernels = Literal["WNA16", "W4AFP8", "W8A8", "FP8", "FP8_BLOCK", "NVFP4", "MXFP4"]


@dataclass(frozen=True)
class FormatRules:
    bits: tuple[int, ...]
    groups: tuple[int, ...] | None = (*GROUP_SIZES, PER_CHANNEL)  # None for any
    asymmetric: tuple[int, ...] = (4,)  # the bit widths that may have zero points
    desc_act: bool = False
    can_skip: bool = True  # whether some layers may stay in 16 bits
    # What happens when the fast kernel cannot take a rank's share of an expert.
    experts: Literal["smaller groups", "refused"] = "refused"
    config_keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rules:
    release: str  # whose rules these are
    formats: Mapping[str, FormatRules]
    pads_tiles: bool  # whether Marlin pads a shard that does not fill its tiles
    reads_transformers_5: bool
    skips_by_tensors: bool  # with no skip list, whether it looks at what is packed
    copies_towers: bool = False  # whether it has --mm-encoder-tp-mode data
    parts_experts: bool = False  # whether it has --enable-expert-parallel
    pools: bool = False  # whether we know how it converts classifiers and embedding models
    scales_experts_by_row: bool = False  # whether it has W8A8 and FP8_DYNAMIC experts
    lacks: tuple[Kernels, ...] = ()  # as compressed-tensors
    only: tuple[str, ...] | None = None  # the model types that we know it for, if not all
    too_new: tuple[str, ...] = ()  # model types
    version: str = field(default="", compare=False)  # the one that was asked about

    @property
    def caveats(self) -> list[str]:
        if _numbers(self.version) == _numbers(self.release):
            return []
        return [f"vLLM {self.version} is judged by the rules of vLLM {self.release}"]

    @property
    def predates_current(self) -> bool:
        """Whether the version asked about is older than the one whose source the tests run."""
        return _numbers(self.version) < _numbers(CURRENT.release)

    def is_release(self, release: str) -> bool:
        """Whether `version` names this release, or the series that it belongs to."""
        return f"{release}.".startswith(f"{self.version}.") or self.version.startswith(
            f"{release}."
        )

    def is_after(self, version: str) -> bool:
        return _numbers(self.version) > _numbers(version)


_GPTQ_KEYS = ("bits", "group_size", "sym", "desc_act")
_AWQ_KEYS = ("bits", "group_size", "zero_point")
_ONE_BYTE = FormatRules((8,), groups=None, asymmetric=())
_HALF_BYTE = replace(_ONE_BYTE, bits=(4,))
_ANY_BITS = tuple(range(2, 9))

CURRENT = Rules(
    "0.35",
    {
        "gptq": FormatRules(
            (4, 8), asymmetric=(), experts="smaller groups", config_keys=_GPTQ_KEYS
        ),
        "awq": FormatRules((4,), experts="smaller groups", config_keys=_AWQ_KEYS),
        "compressed-tensors": FormatRules(_ANY_BITS, asymmetric=_ANY_BITS),
        "fp8": _ONE_BYTE,
        "int8": _ONE_BYTE,
        "fp4": _HALF_BYTE,
        "mxfp4": _HALF_BYTE,
    },
    pads_tiles=True,
    reads_transformers_5=True,
    skips_by_tensors=True,
    copies_towers=True,
    parts_experts=True,
    pools=True,
    scales_experts_by_row=True,
    version="0.35",
)
OLD = Rules(
    "0.6",
    {
        "gptq": FormatRules(
            (2, 3, 4, 8),
            groups=None,
            asymmetric=(2, 3, 4, 8),
            desc_act=True,
            can_skip=False,
            config_keys=("bits", "group_size", "desc_act"),
        ),
        "awq": FormatRules((4,), config_keys=_AWQ_KEYS),
        "compressed-tensors": FormatRules((4, 8), asymmetric=()),
        "fp8": replace(_ONE_BYTE, groups=(128, PER_CHANNEL)),
        "int8": _ONE_BYTE,
        "bitsandbytes": FormatRules((4, 8), groups=None),
    },
    pads_tiles=False,
    reads_transformers_5=False,
    skips_by_tensors=False,
    lacks=("W4AFP8", "FP8_BLOCK", "NVFP4", "MXFP4"),
    only=(
        *("llama", "mistral", "mixtral", "qwen2", "gemma", "gemma2", "phi3"),
        *("qwen2_vl", "idefics3", "minicpmv"),
    ),
    too_new=(
        *("qwen2_5_vl", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
        *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
        *("gemma3", "gemma3_text", "gemma4", "gemma4_text", "llama4", "llama4_text"),
        *("glm4_moe", "gpt_oss", "granitemoehybrid", "lfm2", "minimax_m2", "ministral3"),
        *("mistral3", "nemotron_h", "olmo3"),
    ),
)

# By the config's `model_type`: the last release that served it.
REMOVED = {
    "phi3small": "0.9",
    "mllama": "0.10",
    "phi4mm": "0.12",
    "jais": "0.22",
    "baichuan": "0.23",
    "qwen": "0.23",
    "bamba": "0.23",
    "dots1": "0.23",
    "internlm": "0.23",
    "xverse": "0.23",
    "aquila": "0.24",
    "aya_vision": "0.24",
    "fuyu": "0.25",
    "persimmon": "0.25",
    "arctic": "0.28",
    "chameleon": "0.28",
    "mpt": "0.28",
    "stablelm_epoch": "0.28",
    "dbrx": "0.34",
    "falcon_mamba": "0.34",
    "jamba": "0.34",
    "mamba": "0.34",
}
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4")  # model types


def rules_for(version: str) -> Rules:
    return replace(OLD if _numbers(version) <= _numbers("0.7") else CURRENT, version=version)


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))
