"""A checkpoint on a GPU: how each of its schemes runs, and whether it fits at each size."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.packed import Packing
from quantship.checkpoint.schemes import Scheme
from quantship.errors import Problem, RefusedError
from quantship.serving.cache import PAGE, Cache, cache_of, is_latent
from quantship.serving.gpus import (
    AMPERE,
    BLACKWELL,
    WEIGHTS_ONLY,
    Gpu,
    Support,
    cache_support,
    needs_bfloat16,
    support,
)
from quantship.serving.options import longest_context
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import CURRENT, NO_FLOAT16
from quantship.system.text import listed, size_text

Serve = Mapping[str, Any]  # the options under `target.serve`

FP8_CACHE = "FP8 KV cache"
GPU_CODE = "gpu"
UTILIZATION = 0.92  # vLLM's share of a card, where it does not measure what is free
WORKING_BYTES = 2**30  # an allowance for activations and CUDA graphs
VERBS = {"native": "runs natively", "fallback": "runs by a slower fallback", "none": "cannot run"}


@dataclass(frozen=True)
class Fit:
    """What one GPU holds at one tensor-parallel size, in bytes. It is an estimate."""

    weight_bytes: int
    cache_bytes: int | None  # for one full context; None if unknown
    context: int  # in tokens
    room_bytes: int
    longest_context: int | None  # that fits, up to `context`

    @property
    def holds_weights(self) -> bool:
        return self.weight_bytes < self.room_bytes

    @property
    def fits(self) -> bool | None:
        if self.cache_bytes is None or not self.holds_weights:
            return None if self.holds_weights else False
        return self.longest_context == self.context

    def __str__(self) -> str:
        weights, room = f"{size_text(self.weight_bytes)} of weights", size_text(self.room_bytes)
        if not self.holds_weights:
            return f"{weights} do not fit in {room}"
        if self.cache_bytes is None:
            return f"{weights} fit in {room}, and what a context takes is unknown"
        both = f"{weights} and {size_text(self.cache_bytes)} for {self.context:,} tokens"
        if self.fits:
            return f"{both} fit in {room}"
        return f"{both} do not fit in {room}, but about {self.longest_context:,} tokens do"


@dataclass(frozen=True)
class GpuVerdict:
    """Whether a checkpoint runs on a GPU, and whether it fits."""

    gpu: Gpu
    schemes: Mapping[
        str, Support
    ]  # by name, with the cache's and the 16-bit type where they matter
    fits: Mapping[int, Fit]  # by tensor-parallel size

    @property
    def problems(self) -> list[Problem]:
        """List what cannot run. Each message starts with the name of the scheme."""
        return [
            Problem(self._sentence(name), remedy=_way_out(found), code=GPU_CODE)
            for name, found in self.schemes.items()
            if found.level == "none"
        ]

    @property
    def warnings(self) -> list[str]:
        """List the fallbacks, the caveats, and the sizes at which it does not fit."""
        slow = [name for name, found in self.schemes.items() if found.level == "fallback"]
        return [
            *map(self._sentence, slow),
            *(
                f"{n} on the {self.gpu.name}: {s.caveat}"
                for n, s in self.schemes.items()
                if s.caveat
            ),
            *(
                f"{self._at(ranks)}, {fit}. {_fit_remedy(fit)}"
                for ranks, fit in self.fits.items()
                if fit.fits is False
            ),
        ]

    @property
    def assurances(self) -> list[str]:
        """List what runs natively, and the sizes at which it fits."""
        native = [name for name, found in self.schemes.items() if found.level == "native"]
        verb = "run" if native[1:] else "runs"
        runs = [f"{listed(native, 12)} {verb} natively on the {self.gpu.name}"] if native else []
        held = (f"{self._at(n)}, {fit}" for n, fit in self.fits.items() if fit.fits is not False)
        return [*runs, *held]

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.gpu.name,
            "capability": "{}.{}".format(*self.gpu.capability),
            "memory_bytes": self.gpu.memory,
            "schemes": {
                name: {"support": found.level, "reason": found.reason, "caveat": found.caveat}
                for name, found in self.schemes.items()
            },
            "tensor_parallel": {
                str(ranks): {"fits": fit.fits, **asdict(fit)} for ranks, fit in self.fits.items()
            },
        }

    def _sentence(self, name: str) -> str:
        found = self.schemes[name]
        return f"{name} {VERBS[found.level]} on the {self.gpu.name}: {found.reason}"

    def _at(self, ranks: int) -> str:
        return f"on {'one' if ranks == 1 else f'each of {ranks}'} {self.gpu.name}"


def _way_out(found: Support) -> str:
    return f"Put `{found.way_out}` under `target.serve`." if found.way_out else "Use another GPU."


def _fit_remedy(fit: Fit) -> str:
    if fit.holds_weights and fit.longest_context:
        return f"Set `target.serve.max_model_len` to at most {fit.longest_context}."
    return "Use more GPUs, or a scheme of fewer bits."


def gpu_verdict(checker: ShardChecker, gpu: Gpu, sizes: Sequence[int], serve: Serve) -> GpuVerdict:
    """Judge a checkpoint on a GPU. A size at which it does not load has no fit."""
    schemes = dict(_supports(checker, gpu, serve))
    if any(found.level == "none" for found in schemes.values()) or not checker.model.tensors:
        return GpuVerdict(gpu, schemes, {})
    cache = None
    with suppress(RefusedError):  # transformers cannot build it
        cache = cache_of(checker.model)
    loading = (ranks for ranks in sizes if not checker.problems(ranks))
    return GpuVerdict(gpu, schemes, {n: _fit(checker, cache, gpu, n, serve) for n in loading})


def scheme_name(scheme: Scheme) -> str:
    """A preset's name, or one in its style for what another tool wrote."""
    weights = f"{'FP' if scheme.type == 'float' else 'W'}{scheme.bits}"
    if not (inputs := scheme.inputs):
        return scheme.preset or f"{weights}A16"
    return scheme.preset or f"{weights}A{'FP' * (inputs.type == 'float')}{inputs.bits}"


def _supports(checker: ShardChecker, gpu: Gpu, serve: Serve) -> Iterator[tuple[str, Support]]:
    model, rules = checker.model, checker.rules
    if rules.release != CURRENT.release and gpu.capability >= BLACKWELL:
        yield f"vLLM {rules.version}", Support("none", "it is older than Blackwell")
        return
    kinds = {(id(packing), ".experts" in name): packing for name, packing in model.packed.items()}
    found: dict[str, Support] = {}
    for (_, experts), packing in sorted(kinds.items(), key=lambda kind: kind[0][1]):
        name, own = scheme_name(packing.scheme), _packing_support(packing, experts, gpu, serve)
        found[name if found.get(name, own) == own else f"{name} in experts"] = own
    yield from found.items()
    if _cache_itemsize(model, serve) == 1:
        wider = f"kv_cache_dtype: {'float16' if gpu.capability < AMPERE else model.dtype}"
        yield FP8_CACHE, replace(cache_support(gpu, is_latent(model)), way_out=wider)
    if gpu.capability < AMPERE and (without := _without_bfloat16(model, serve)):
        yield "bfloat16", without
    elif not model.packed and model.tensors:
        yield model.dtype, Support("native", "no layer is quantized")


def _packing_support(packing: Packing, experts: bool, gpu: Gpu, serve: Serve) -> Support:
    found = support(packing.scheme, gpu, experts, serve.get("linear_backend", "auto"))
    if found.level == "none":
        return found
    is_gpt_oss = packing.format == "mxfp4"  # which has kernels of its own, all for bfloat16 inputs
    is_half = _asked_dtype(serve, "") == "float16"  # unless asked for, a flag puts it right
    if is_half and (is_gpt_oss or needs_bfloat16(packing.scheme, gpu)):
        return Support("none", "its kernel takes no float16", way_out="dtype: bfloat16")
    return WEIGHTS_ONLY if is_gpt_oss else found


def _asked_dtype(serve: Serve, default: str) -> str:
    asked = str(serve.get("dtype", "auto"))
    return {"auto": default, "half": "float16", "float": "float32"}.get(asked, asked)


def _without_bfloat16(model: ModelInfo, serve: Serve) -> Support | None:
    """Say what a GPU that lacks bfloat16 does with the model, unless that has no need of it."""
    types = {model.config.get("model_type"), text_config(model.config).get("model_type")}
    if _asked_dtype(serve, "") == "bfloat16":
        return Support("none", "it needs compute capability 8.0", way_out="dtype: auto")
    if not types.isdisjoint(NO_FLOAT16) and model.packed:
        cause = "this family overflows in float16, and quantized kernels take no float32"
        return Support("none", cause)
    if not types.isdisjoint(NO_FLOAT16):
        return Support("fallback", "this family overflows in float16, so vLLM runs it in float32")
    if _asked_dtype(serve, model.dtype) == "bfloat16":
        return Support("fallback", "vLLM casts it to float16, where large activations overflow")
    return None


def _cache_itemsize(model: ModelInfo, serve: Serve) -> int:
    """A flag overrules the checkpoint. Caches of fewer bits than FP8's are counted as that."""
    asked = str(serve.get("kv_cache_dtype", "auto"))
    return 2 if asked.endswith("float16") or (asked == "auto" and not model.kv_cache) else 1


def _fit(checker: ShardChecker, cache: Cache | None, gpu: Gpu, ranks: int, serve: Serve) -> Fit:
    model = checker.model
    widening = _widening(model, gpu, serve)
    weights = int(widening * (checker.weight_bytes(ranks) or model.size // ranks))
    weights = max(0, weights - int(serve.get("cpu_offload_gb", 0) * 2**30))
    room = max(
        0, int(gpu.memory * serve.get("gpu_memory_utilization", UTILIZATION)) - WORKING_BYTES
    )
    asked = serve.get("max_model_len")
    context = asked if isinstance(asked, int) and asked > 0 else longest_context(model.config) or 0
    if not cache or not context:
        return Fit(weights, None, context, room, None)
    # Two batches are in flight, and vLLM makes them larger on a large card.
    is_large = gpu.memory >= 70 * 2**30 and gpu.capability != AMPERE
    in_flight = 2 * serve.get("max_num_batched_tokens", 8192 if is_large else 2048)
    itemsize = _cache_itemsize(model, serve)
    itemsize = 4 if widening > 1 and itemsize == 2 else itemsize
    size = partial(cache.size, ranks=ranks, itemsize=itemsize, in_flight=in_flight)
    left = min(room - weights, serve.get("kv_cache_memory_bytes") or room)
    pages = bisect_right(range(PAGE, context + PAGE, PAGE), left, key=size)
    if asked is not None and asked != context and pages:  # `auto`: vLLM takes the longest that fits
        context = min(context, pages * PAGE)
    return Fit(weights, size(context), context, room, min(context, pages * PAGE))


def _widening(model: ModelInfo, gpu: Gpu, serve: Serve) -> float:
    """How much larger a dense model's weights are on the GPU than in its files."""
    if model.packed:
        return 1
    overflows = gpu.capability < AMPERE and model.config.get("model_type") in NO_FLOAT16
    is_wide = _asked_dtype(serve, "float32" if overflows else "") == "float32"
    return (4 if is_wide else 2) / (4 if model.dtype == "float32" else 2)
