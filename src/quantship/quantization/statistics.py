"""All that a solver needs to know of a layer's calibration inputs."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from quantship.checkpoint.writer import is_finite
from quantship.quantization.hessian import add_gram, mirrored


@dataclass(frozen=True)
class Sample:
    """Some tokens' inputs to a layer: tokens x features."""

    inputs: torch.Tensor  # as the quantized model computes them
    exact: torch.Tensor | None = None  # as the original does
    drift: torch.Tensor | None = None  # the error in the residual stream that the output joins

    def weighted(self, weights: torch.Tensor) -> "Sample":
        parts = (self.exact, self.drift)
        return Sample(self.inputs * weights, *(None if p is None else p * weights for p in parts))


@dataclass(frozen=True)
class Statistics:
    hessian: torch.Tensor  # X'X
    pull: torch.Tensor | None  # X' miss, where miss is the error already in the output

    @property
    def finite(self) -> bool:
        return is_finite(self.hessian.diagonal()) and (self.pull is None or is_finite(self.pull))


def gather(samples: Iterable[Sample], weight: torch.Tensor) -> Statistics:
    outputs, inputs = weight.shape
    hessian, pull, weight_last = weight.new_zeros(inputs, inputs), None, False
    for sample in samples:
        add_gram(hessian, sample.inputs)
        if sample.exact is None:
            continue
        miss = sample.exact - sample.inputs
        # X' (D W') and (X' D) W' are equal, and the second is cheaper unless the layer narrows.
        weight_last = sample.drift is None and inputs <= 2 * outputs
        if not weight_last:
            miss = miss @ weight.T if sample.drift is None else sample.drift.addmm(miss, weight.T)
        pull = sample.inputs.T @ miss if pull is None else pull.addmm_(sample.inputs.T, miss)
    if pull is not None and weight_last:
        pull = pull @ weight.T
    return Statistics(mirrored(hessian), pull)
