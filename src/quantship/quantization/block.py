"""Quantizing one block: its sublayers in turn, each on the output of what is already solved."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from quantship.errors import FailedError, Problem
from quantship.model.batches import Batch
from quantship.model.families import Sublayer, head_counts, sublayers_of
from quantship.model.streamed import StreamedModel
from quantship.quantization.awq import fold_into_norm, fold_into_rows
from quantship.quantization.experts import routed_experts
from quantship.quantization.hessian import Sample, gather
from quantship.quantization.layer import Method, relative_error, solve_layer
from quantship.quantization.solved import SolvedBlock, require_finite
from quantship.quantization.stream import Stream


@dataclass(frozen=True)
class BlockSolver:
    model: StreamedModel
    index: int
    streams: Sequence[Stream]  # the quantized one and, for `best`, the exact one
    batches: Sequence[Batch]
    method: Method
    targets: Collection[str]  # the modules to quantize
    solved: SolvedBlock = field(default_factory=SolvedBlock)

    def solve(self) -> SolvedBlock:
        for sublayer in sublayers_of(self.model.weights.info, self.model.family, self.index):
            if sublayer.kind == "experts":
                self._solve_experts(sublayer)
            else:
                for paths in (sublayer.input_paths, (sublayer.output_path,)):
                    weights = {path: self.streams[0].module(path).weight for path in paths}
                    self._solve_stage(sublayer, weights, self._samples(sublayer, paths[0]))
            for stream in self.streams:
                stream.finish(sublayer)
        for stream in self.streams:
            stream.advance()
        return self.solved

    def _name(self, path: str) -> str:
        return f"{self.model.family.blocks}.{self.index}.{path}"

    def _samples(self, sublayer: Sublayer, path: str) -> Iterator[Sample]:
        joins_residual = sublayer.adds_to_residual and path == sublayer.output_path
        arrivals = [stream.arrivals(sublayer, path) for stream in self.streams]
        for batch, ours, *exact in zip(self.batches, *arrivals, strict=True):
            inputs = [batch.tokens(arrival.inputs) for arrival in (ours, *exact)]
            if exact and joins_residual:
                inputs.append(batch.tokens(exact[0].residual - ours.residual))
            yield Sample(*inputs)

    def _solve_experts(self, mixture: Sublayer) -> None:
        if self._name(mixture.expert(0).output_path) not in self.targets:
            return  # experts are skipped all together
        modules = [stream.module(mixture.module) for stream in self.streams]
        experts = routed_experts(
            modules, self._samples(mixture, mixture.module), self.model.workspace
        )
        for number, expert in enumerate(experts):
            unit = mixture.expert(number)
            inputs = dict(zip(unit.input_paths, expert.inputs, strict=True))
            self._solve_stage(unit, inputs, expert.entering(), mixture)
            self._solve_stage(unit, {unit.output_path: expert.output}, expert.leaving(), mixture)
            if not expert.tokens_routed:
                recovery = "the router never picked it, so it was calibrated on others' tokens"
                self.solved.recoveries[self._name(unit.module)] = recovery

    def _solve_stage(
        self,
        unit: Sublayer,
        weights: Mapping[str, torch.Tensor],
        samples: Iterable[Sample],
        mixture: Sublayer | None = None,
    ) -> None:
        """Linears that share an input. Overwrites `weights` with what they will compute."""
        first, solved = next(iter(weights)), self.solved
        if self._name(first) not in self.targets:
            return
        for path, weight in weights.items():
            require_finite(weight, self._name(path))
        joined = torch.cat(list(weights.values())) if len(weights) > 1 else weights[first]
        seen = gather(samples, joined)
        if not seen.finite:
            raise self._non_finite(first, mixture or unit, mixture.module if mixture else first)
        scaling = None
        if self.method.name == "awq" and first == unit.output_path:
            scaling = self._scale_from_linear(unit, joined, seen.hessian)
        elif self.method.name == "awq" and not mixture:  # a router reads that norm too
            scaling = self._scale_from_norm(unit, joined, seen.hessian)
        packed, recovery = solve_layer(joined, seen, scaling, self.method, self._name(first))

        start = 0
        for path, weight in weights.items():
            name, stop = self._name(path), start + len(weight)
            solved.packed[name], start = packed.rows(start, stop), stop
            quantized = solved.packed[name].dequantize()
            if scaling is not None:  # the block keeps its unscaled norms and activations
                quantized /= scaling
            solved.errors[name] = relative_error(weight, quantized, seen.hessian)
            if recovery:
                solved.recoveries[name] = recovery
            weight.copy_(quantized)

    def _scale_from_norm(
        self, unit: Sublayer, weight: torch.Tensor, hessian: torch.Tensor
    ) -> torch.Tensor:
        norm, offset = self.streams[0].module(unit.norm).weight, self.model.family.norm_offset
        scaling, norm = fold_into_norm(weight, hessian, self.method.grid, norm, offset)
        self.solved.rescaled[self._name(f"{unit.norm}.weight")] = norm
        return scaling

    def _scale_from_linear(
        self, unit: Sublayer, weight: torch.Tensor, hessian: torch.Tensor
    ) -> torch.Tensor | None:
        """That linear is already quantized, so its rows are divided by way of their scales."""
        source, info, grid = unit.input_paths[-1], self.model.weights.info, self.method.grid
        if not (packed := self.solved.packed.get(self._name(source))):
            return None
        heads = head_counts(info) if unit.kind == "attention" else (1, 1)
        scaling, divisor = fold_into_rows(weight, hessian, grid, len(packed.scales), heads)
        scales = grid.storable(packed.scales / divisor[:, None])
        self.solved.packed[self._name(source)] = replace(packed, scales=scales)
        if (bias := self._name(f"{source}.bias")) in info.tensors:
            self.solved.rescaled[bias] = self.streams[0].module(source).bias / divisor
        return scaling

    def _non_finite(self, layer: str, sublayer: Sublayer, path: str) -> FailedError:
        """Go over the batches again, to find the row with the largest input."""
        sizes = [
            (inputs[: len(row.ids)].abs().nan_to_num(torch.inf, torch.inf).max().item(), row.place)
            for stream in self.streams
            for batch, arrival in zip(self.batches, stream.arrivals(sublayer, path), strict=True)
            for row, inputs in zip(batch.rows, arrival.inputs, strict=True)
        ]
        _, place = max(sizes, key=lambda found: found[0])
        cause = f"its input overflows or is NaN on the calibration row at {place}"
        remedy = "More rows will not help. Check the weights before this layer, and the adapter."
        return FailedError(Problem(cause, self._name(layer), remedy))
