"""A 16-bit base as bitsandbytes rounded it for QLoRA, without bitsandbytes."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress

import torch

from quantship.checkpoint.conventions import (
    canonical_name,
    find_embedding_and_head,
    is_conv1d,
    leaf,
    tower,
)
from quantship.checkpoint.formats.bitsandbytes import in_blocks, scale_blocks
from quantship.checkpoint.reader import DenseModel
from quantship.lora.trainers.entry import QLoraConfig

BLOCK, NESTED_BLOCK = 64, 256
# fmt: off
LEVELS = {
    "nf4": (  # from the QLoRA paper (Dettmers et al., 2023), appendix E
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ),
    "fp4": tuple(sorted({s * n / 12 for n in (0, 0.0625, 2, 3, 4, 6, 8, 12) for s in (1, -1)})),
}
# fmt: on
_NOT_LINEAR = re.compile(r"embed(?!.*proj)|^wte$|^wpe$|^shared$|^score$|_bias$")


def as_trained(
    base: DenseModel, how: QLoraConfig, linears: Collection[str] | None = None
) -> DenseModel:
    """The base as bitsandbytes rounded it. Without a list of `linears`, names show which are."""
    tables = find_embedding_and_head(base.info.tensors) or ()

    def load(name: str) -> torch.Tensor:
        weight, module = base.load(name), name.removesuffix(".weight")
        is_linear = module != name and weight.ndim == 2 and not _NOT_LINEAR.search(leaf(module))
        is_linear &= linears is None or name in linears
        is_left = module in tables[:1] or (how.text_only and _is_left_by_swift(module))
        is_left |= module in tables if how.skipped is None else _is_listed(module, how.skipped)
        if not is_linear or is_left:
            return weight
        weight = weight.to(getattr(torch, how.dtype)) if how.dtype else weight
        if is_conv1d(base.info.config, module):
            return _rounded(weight.T.contiguous(), how).T.contiguous()
        return _rounded(weight, how)

    return DenseModel(base.info, load)


def _is_listed(module: str, skipped: Sequence[str]) -> bool:
    """Whether transformers would skip a module, which it may know with other wrappers."""
    name = f".{canonical_name(module)}."
    for key in skipped:
        with suppress(re.error):
            if module.endswith(key) or re.match(rf"(?:{key})(\.|$)", module):
                return True
        if f".{canonical_name(key)}." in name:
            return True
    return False


def _is_left_by_swift(module: str) -> bool:
    return tower(module) != "language" or leaf(module) in ("gate", "shared_expert_gate")


def _rounded(weight: torch.Tensor, how: QLoraConfig) -> torch.Tensor:
    if how.kind == "int8":
        weight = weight.half().float()  # its int8 layers take only float16
        absmax = weight.abs().amax(1, keepdim=True).clamp(min=1e-30)
        return weight.mul_(127 / absmax).round_().mul_(absmax / 127)
    values, absmax = _nearest(weight.float().flatten(), torch.tensor(LEVELS[how.kind]), BLOCK)
    if how.double:
        offset = absmax.mean()
        absmax = scale_blocks(
            *_nearest(absmax - offset, _dynamic_levels(), NESTED_BLOCK), NESTED_BLOCK
        )
        absmax += offset
    return scale_blocks(values, absmax, BLOCK).view(weight.shape)


def _nearest(
    values: torch.Tensor, levels: torch.Tensor, block: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each value's nearest level, in units of its block's largest magnitude; and those."""
    blocks = in_blocks(values, block)
    absmax = blocks.abs().amax(1)
    scaled = (blocks * absmax.clamp(min=1e-38).reciprocal()[:, None]).flatten()[: len(values)]
    index = torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True)
    return levels.index_select(0, index), absmax


def _dynamic_levels() -> torch.Tensor:
    """bitsandbytes' 8-bit levels: seven decades, each with twice the steps of the one below."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1) for decade in range(7)]
    sizes = torch.cat([10 ** (n - 6) * ((e[1:] + e[:-1]) / 2) for n, e in enumerate(edges)])
    return torch.cat([-sizes, sizes, torch.tensor([0.0, 1.0])]).sort().values
