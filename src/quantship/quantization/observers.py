"""Static scales for rounded inputs and for the KV cache, from the ranges that calibration shows."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from quantship.checkpoint.numbers import FP8, MINIFLOATS
from quantship.checkpoint.schemes import Scheme
from quantship.errors import FailedError, Problem
from quantship.model.batches import Batch
from quantship.model.rounding import Pair, round_cache, round_inputs
from quantship.quantization.grid import power_of_two_above
from quantship.quantization.workers import Team

# The least room above the calibration rows' peak. Other kinds of text reach about 1.3 times as far.
# Room costs a float nothing until small values fall below its range.
HEADROOM = 1.5
CANDIDATES = 16  # input scales to try, over one doubling, after which FP8's levels repeat
SCALE_RANGE = 2.0**-24, 2.0**15  # the powers of two that float16 holds, and so bfloat16 too


def peak_of(batches: Iterable[torch.Tensor], device: torch.device, team: Team) -> torch.Tensor:
    """The size of the largest value that any worker has, on the host. NaN counts as infinity."""
    ends = [torch.zeros((), device=device)]
    ends += [end.float() for values in batches for end in torch.aminmax(values)]
    peak = torch.stack(ends).abs().nan_to_num(torch.inf, torch.inf).amax().cpu()
    return torch.tensor(max(team.exchange(float(peak))))


def cache_scale(peak: torch.Tensor) -> torch.Tensor:
    return power_of_two_above(_spanning(peak, FP8.largest))


def input_scale(peak: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The stored scale of inputs in this scheme. NVFP4's is an inverse, and scales the scales."""
    largest = MINIFLOATS[scheme.bits].largest
    if scheme.has_global_scale:
        return 1 / power_of_two_above(_spanning(peak, largest * FP8.largest))
    return _spanning(peak, largest).bfloat16().half().float()  # which either type holds


def search_input_scale(
    peak: torch.Tensor, samples: Sequence[torch.Tensor], scheme: Scheme, team: Team
) -> torch.Tensor:
    """The FP8 scale that rounds `samples` of tokens best. Each sample counts alike.

    A few channels are large and nearly constant, so it matters where they fall between two levels.
    Beside an attention sink, other tokens are at the bottom of FP8's range, and the least wins.
    """
    costs = samples[0].new_zeros(CANDIDATES)
    steps = torch.arange(CANDIDATES, device=costs.device) / CANDIDATES
    scales = input_scale(float(peak) * 2**steps, scheme)
    each = scales.view(-1, 1, 1, 1)
    for tokens in samples:
        errors = round_inputs(tokens.expand(CANDIDATES, -1, -1), scheme, each).sub_(tokens)
        energy = tokens.square().sum(1).clamp(min=1e-30)
        costs += (errors.square_().sum(2) / energy).sum(1) / max(1, len(tokens))
    team.sum(costs)
    return scales.index_select(0, costs.argmin()[None])[0]


def _spanning(peak: torch.Tensor, largest: float) -> torch.Tensor:
    return (peak.float() * (HEADROOM / largest)).clamp(*SCALE_RANGE)


@dataclass
class CacheObserver:
    """Finds the range of one attention module's keys and values, and rounds them as it goes.

    A float that is scaled by a power of two rounds to the same number under any other, until it is
    too small to matter. So each batch is rounded under its own scale, and attention runs only once.
    """

    name: str
    batch: Callable[[], Batch]  # the one under way
    peaks: list[torch.Tensor] = field(default_factory=list)  # by channel: the keys', the values'
    divisors: torch.Tensor | None = None  # of the values' channels, by a fold into their linear

    def __call__(self, keys: torch.Tensor, values: torch.Tensor) -> Pair:
        tokens = (self.batch().tokens(each.transpose(1, 2).flatten(2)) for each in (keys, values))
        found = [each.abs().amax(0).float() for each in tokens]
        self.peaks = list(map(torch.maximum, self.peaks or found, found))
        return round_cache(keys, values, (cache_scale(found[0].max()), cache_scale(found[1].max())))

    def scales(self, config: Mapping[str, Any], team: Team) -> dict[str, torch.Tensor]:
        """The tensors to store, given the language model's config."""
        if not (seen := [peaks for peaks in team.exchange(self._peaks()) if peaks]):
            raise self._failure("it cached nothing while calibrating")
        peaks = torch.tensor(seen).amax(0)
        if not math.isfinite(peak := float(peaks.max())):
            raise self._failure("its keys or values overflow or are NaN on the calibration rows")
        scales = cache_scale(peaks)
        if config.get("kv_lora_rank"):  # vLLM caches both parts of a latent under the keys' scale
            scales = scales.max().expand(2)
        if config.get("num_kv_shared_layers"):  # the layers that share a cache read it at scale 1
            if peak > FP8.largest:
                raise self._failure(f"its cache is shared, so it cannot hold values of {peak:.3g}")
            scales = torch.ones(2)
        return {f"{self.name}.k_scale": scales[:1], f"{self.name}.v_scale": scales[1:]}

    def _peaks(self) -> list[float]:
        if not self.peaks:
            return []
        keys, values = self.peaks
        if (divisors := self.divisors) is not None:
            values = values / (divisors if divisors.shape == values.shape else divisors.min())
        both = torch.stack([keys.max(), values.max()])
        return list(both.nan_to_num(torch.inf, torch.inf).cpu().tolist())

    def _failure(self, cause: str) -> FailedError:
        return FailedError(Problem(cause, self.name, "Leave `kv_cache` out."))
