"""Common GPUs, and how vLLM runs each scheme on them. The facts are from vLLM 0.35's source."""

import re
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Literal

from quantship.checkpoint.schemes import E8M0, PER_CHANNEL, PRESETS, Scheme
from quantship.errors import refusal
from quantship.system.text import listed

Capability = tuple[int, int]
TURING, AMPERE, ADA, HOPPER, BLACKWELL = (7, 5), (8, 0), (8, 9), (9, 0), (10, 0)
_MIB = 2**20


@dataclass(frozen=True)
class Gpu:
    """A kind of card."""

    name: str
    capability: Capability
    memory: int  # in bytes, as nvidia-smi reports it


# A name, the gigabytes that it is sold with, its compute capability, and nvidia-smi's MiB.
_CARDS = (
    ("T4", 16, TURING, 15360),
    ("A10", 24, (8, 6), 22731),
    ("A10G", 24, (8, 6), 23028),
    ("RTX 3090", 24, (8, 6), 24576),
    ("A40", 48, (8, 6), 46068),
    ("A100-40GB", 40, AMPERE, 40960),
    ("A100-80GB", 80, AMPERE, 81920),
    ("L4", 24, ADA, 23034),
    ("RTX 4090", 24, ADA, 24564),
    ("L40S", 48, ADA, 46068),
    ("H100", 80, HOPPER, 81559),
    ("H200", 141, HOPPER, 143771),
    ("B200", 180, BLACKWELL, 183359),
    ("B300", 288, (10, 3), 275040),
    ("RTX 5090", 32, (12, 0), 32607),
    ("RTX PRO 6000", 96, (12, 0), 97887),
)
GPUS = {name: Gpu(name, capability, mib * _MIB) for name, _, capability, mib in _CARDS}
_ANY_OTHER = 'For any other, give its compute capability and memory, like "sm86 48GB".'
# Words of a product's name that change neither its kernels nor its memory.
_INCIDENTAL = re.compile(
    r"NVIDIA|TESLA|GEFORCE|RTX|SXM\d?|PCIE|HBM\dE?|AC|BLACKWELL|SERVER|WORKSTATION|EDITION|MAX|Q"
)
_GIGABYTES = re.compile(r"(?<![A-Z\d.])(\d{1,4}) ?G(?:I?B)?(?![A-Z\d])")
_BY_CAPABILITY = re.compile(r"SM([1-9]\d?)(\d)")


def find_gpu(name: str) -> Gpu:
    """Find a GPU by its name as people and nvidia-smi write it. A bare A100 is the smaller one."""
    model, gigabytes = _parsed(name)
    if gigabytes and (found := _BY_CAPABILITY.fullmatch(model)):
        return gpu_by_capability((int(found[1]), int(found[2])), gigabytes * 10**9)
    for known, sold_with, _, _ in _CARDS:
        own = _parsed(known)[0]
        if (model == own and gigabytes in (None, sold_with)) or model == f"{own}{sold_with}":
            return GPUS[known]
    by_model = {_parsed(known)[0]: known for known in reversed(GPUS)}
    close = get_close_matches(model, by_model, n=1, cutoff=0.7)
    hint = f"Did you mean `{by_model[close[0]]}`? " if close else ""
    remedy = f"{hint}Choose from: {listed(GPUS, len(GPUS))}. {_ANY_OTHER}"
    raise refusal(f"quantship does not know the GPU `{name}`", remedy=remedy)


def _parsed(name: str) -> tuple[str, int | None]:
    """Split a name into its model, with no spaces, and the gigabytes that it states."""
    stated = _GIGABYTES.search(name := name.upper())
    words = re.split(r"[\s_,-]+", _GIGABYTES.sub(" ", name, count=1))
    model = "".join(word for word in words if not _INCIDENTAL.fullmatch(word))
    return model.removeprefix("RTX"), int(stated[1]) if stated else None


def gpu_by_capability(capability: Capability, memory: int = 0) -> Gpu:
    """Describe a card that the table need not have, such as this machine's. Memory is in bytes."""
    name = "sm{}{}".format(*capability) + (f" {round(memory / 10**9)}GB" if memory else "")
    return Gpu(name, capability, memory)


@dataclass(frozen=True)
class Support:
    """How a GPU runs a scheme: as it is declared, by a slower fallback, or not at all."""

    level: Literal["native", "fallback", "none"]
    reason: str
    caveat: str = ""  # where it computes with other numbers than the checkpoint declares
    way_out: str = ""  # an option of `target.serve` with which it would run


WEIGHTS_ONLY = Support("native", "its kernels unpack the weights, and compute in 16 bits")
_DEEP_GEMM = (
    "where nvcc is installed, DeepGEMM rounds its weights again, to scales that are powers of two. "
    "Serve with VLLM_USE_DEEP_GEMM_E8M0=0 to keep the weights that were measured"
)
_ROUNDS_ANYWAY = (
    "vLLM rounds its activations to 4 bits all the same, as for MXFP4. NVFP4A16 keeps them in 16"
)
_BACKENDS_WITH_INT8 = ("triton", "humming")  # values of `linear_backend`


def support(scheme: Scheme, gpu: Gpu, experts: bool = False, backend: str = "auto") -> Support:
    """Say how a GPU runs linears, or `experts`, of a scheme. `backend` is `linear_backend`."""
    capability, inputs = gpu.capability, scheme.inputs
    if capability < (least := AMPERE if _is_mxfp4(scheme) else TURING):
        return Support("none", _needs("its kernels need", least, gpu))
    if not inputs:
        is_rounded = _is_mxfp4(scheme) and capability >= BLACKWELL
        return (
            Support("native", "it computes in FP4", _ROUNDS_ANYWAY) if is_rounded else WEIGHTS_ONLY
        )
    if inputs.type == "int":
        return _int8_support(gpu, has_cutlass=not experts and scheme.bits == 8, backend=backend)
    if scheme.type == "int":
        if capability != HOPPER:
            return Support("none", "its only kernel is for Hopper, such as the H100 and H200")
        return Support("native", "it computes in FP8")
    is_in_blocks = scheme.bits == 8 and scheme.group_size != PER_CHANNEL
    least = BLACKWELL if scheme.bits == 4 else HOPPER if is_in_blocks and not experts else ADA
    if capability < least:
        kind = f"FP{scheme.bits}{' in blocks' if is_in_blocks else ''}"
        needs = _needs(f"computing in {kind} needs", least, gpu)
        return Support("fallback", f"{needs}, so it saves memory but computes in 16 bits")
    caveat = _DEEP_GEMM if is_in_blocks and capability >= HOPPER else ""
    return Support("native", f"it computes in FP{scheme.bits}", caveat)


def _int8_support(gpu: Gpu, has_cutlass: bool, backend: str) -> Support:
    if gpu.capability < BLACKWELL or not has_cutlass:
        return Support("native", "it computes in 8-bit integers")
    if backend in _BACKENDS_WITH_INT8:
        return Support("fallback", f"Blackwell has no CUTLASS kernel for it, so {backend} runs it")
    reason = "vLLM loads it, and then fails for want of an int8 kernel for Blackwell"
    return Support("none", reason, way_out="linear_backend: triton")


def cache_support(gpu: Gpu, is_latent: bool = False) -> Support:
    """Say how a GPU runs an FP8 cache. `is_latent` is for DeepSeek's kind of attention, MLA."""
    if gpu.capability < (least := ADA if is_latent else AMPERE):
        kind = "latent attention" if is_latent else "attention"
        return Support("none", _needs(f"{kind} with it needs", least, gpu))
    if gpu.capability < ADA:
        return Support("fallback", "only FlashInfer reads it there, and widens it to 16 bits")
    return Support("native", "attention reads it as it is")


def served_inputs(scheme: Scheme, gpu: Gpu | None, experts: bool = False) -> Scheme | None:
    """The scheme that vLLM really rounds a module's inputs to. With no GPU, it is as declared."""
    if not gpu:
        return scheme.inputs
    if _is_mxfp4(scheme):  # whatever the config says of its inputs
        return replace(PRESETS["MXFP4A16"], dynamic=True) if gpu.capability >= BLACKWELL else None
    is_widened = scheme.type == "float" and support(scheme, gpu, experts).level == "fallback"
    return None if is_widened else scheme.inputs


def needs_bfloat16(scheme: Scheme, gpu: Gpu) -> bool:
    """Whether its kernel takes no float16: W4AFP8's anywhere, and Marlin's for MXFP4."""
    return scheme.preset == "W4AFP8" or (_is_mxfp4(scheme) and gpu.capability < BLACKWELL)


def _is_mxfp4(scheme: Scheme) -> bool:
    return scheme.bits == 4 and scheme.scale_dtype == E8M0


def _needs(what: str, least: Capability, gpu: Gpu) -> str:
    return "{} compute capability {}.{}, not {}.{}".format(what, *least, *gpu.capability)
