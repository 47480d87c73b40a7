"""A verdict for each tensor-parallel size, with a remedy for every problem."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from quantship.errors import Problem
from quantship.serving.kernels import kernels_for
from quantship.serving.repaired import Repair
from quantship.serving.repairs import repairs
from quantship.serving.rules import ShardChecker
from quantship.serving.versions import OLD, REMOVED
from quantship.system.text import listed, size_text

_REQUANTIZE = "run `dequantize`, then `quantize`"
_REMEDIES = {
    "too-new": "Set `target.vllm` to a later release.",
    "tensors": "Use the config.json that was saved with the weights.",
    "head": "There is no exact repair: keep the base model's `tie_word_embeddings` in training.",
    "packed-experts": "There is no exact repair: quantize it with `skip: experts`.",
    "stacks": "`align` does not turn stacks. `quantize` does, unless it skips the experts.",
    "as-saved": "Run `dequantize`, which writes it as it is read.",
    "fused": f"There is no exact repair: {_REQUANTIZE}.",
    "kv-cache": "Keep the cache in 16 bits: leave `kv_cache` out, or take it out of the config.",
    "desc-act": f"There is no exact repair: {_REQUANTIZE}, or serve it on vLLM {OLD.release}.",
}
UNKNOWN = "unknown"
UNKNOWN_REMEDY = "Only serving it can tell: add a `smoke` step."
_ANY_SIZE = ("format", "config", "skip-list", "targets", "mixed")


@dataclass(frozen=True)
class Verdict:
    """Whether a model serves at one size. If that is unknown, its one problem says why."""

    problems: Sequence[Problem]
    repairs: Sequence[Repair]
    warnings: Sequence[str]
    flags: Sequence[str]
    weight_bytes: int  # 0 if unknown

    @property
    def status(self) -> Literal["serves", "fails", "unknown"]:
        if not self.problems:
            return "serves"
        return "unknown" if self.problems[0].code == UNKNOWN else "fails"

    def to_json(self) -> dict[str, object]:
        return {
            "ok": not self.problems,
            "verdict": self.status,
            "problems": [vars(problem) for problem in self.problems],
            "repairs": [
                {"changes": r.changes, "group_size": r.group_size, "added_bytes": r.added_bytes}
                for r in self.repairs
            ],
            "warnings": self.warnings,
            "flags": self.flags,
            "weight_bytes_per_gpu": self.weight_bytes,
        }


def unknown_verdict(reason: str) -> Verdict:
    return Verdict([Problem(reason, "", UNKNOWN_REMEDY, UNKNOWN)], [], [], [], 0)


def verdict(checker: ShardChecker, ranks: int) -> Verdict:
    if not (problems := checker.problems(ranks)):
        if checker.unknown:
            return unknown_verdict(checker.unknown)
        slow, flags = checker.slow_kernels(ranks), checker.flags(ranks)
        return Verdict([], [], slow, flags, checker.weight_bytes(ranks))
    ways = repairs(checker, [ranks])
    aligning = (
        f"Add an `align` step, to {'; or '.join(map(describe_with_cost, ways))}." if ways else ""
    )
    advised = [replace(p, remedy=aligning or _without_repair(checker, p, ranks)) for p in problems]
    return Verdict(advised, ways, [], [], checker.weight_bytes(ranks))


def problems_at(checker: ShardChecker, sizes: Sequence[int]) -> list[Problem]:
    """List the problems at all the sizes, with remedies. One that several share is listed once.

    That the rules do not cover a model is not among them.
    """
    sizes_of: dict[tuple[str, str], list[int]] = {}
    first: dict[tuple[str, str], Problem] = {}
    for ranks in (size for size in sizes if checker.problems(size)):
        for problem in verdict(checker, ranks).problems:
            sizes_of.setdefault((problem.message, problem.place), []).append(ranks)
            first.setdefault((problem.message, problem.place), problem)
    return [p.within(f"at tensor parallel {listed(sizes_of[k], 8)}") for k, p in first.items()]


def describe_with_cost(repair: Repair) -> str:
    """Describe a repair, with the bytes that it adds."""
    sign = "-" if repair.added_bytes < 0 else "+"
    return f"{repair} ({sign}{size_text(abs(repair.added_bytes))})"


def _without_repair(checker: ShardChecker, problem: Problem, ranks: int) -> str:
    """Return the remedy for a problem that `align` cannot repair."""
    if problem.code in _REMEDIES:
        return _REMEDIES[problem.code]
    if problem.code == "architecture":
        older = f"vLLM {REMOVED[checker.model_type]} was the last to serve it."
        if not checker.uncovered:
            return f"`align` can rewrite it, once the other problems are solved. {older}"
        why = f": {checker.not_rewritable}" if checker.not_rewritable else ""
        return f"There is no exact repair{why}. {older}"
    by_the_model = {other.code for other in checker.model_problems(ranks)}
    if problem.code in _ANY_SIZE and by_the_model and repairs(checker, [1]):
        return "`align` repairs this, at a size that the model allows."
    if problem.code in _ANY_SIZE:
        return f"There is no exact repair: {_REQUANTIZE}."
    ways = []
    working = [n for n in range(1, 17) if not checker.problems(n) or repairs(checker, [n])]
    if working:
        ways.append(f"choose tensor parallel {listed(working, 8)}")
        smaller = max(n for n in (1, *working) if ranks % n == 0)
        if smaller in working and smaller < ranks:
            stages = f"--pipeline-parallel-size {ranks // smaller}"
            ways.append(f"use {ranks} GPUs as tensor parallel {smaller} with `{stages}`")
    if problem.code == "mamba":
        ways.append("quantize it with `skip: in_proj`, or with FP8_DYNAMIC or W8A8 there")
    elif not by_the_model and checker.model.packed:
        ways.append(_requantizing(checker, problem))
    return f"There is no exact repair: {', or '.join(ways or ['choose another size'])}."


def _requantizing(checker: ShardChecker, problem: Problem) -> str:
    """Blocks and tiles that attention does not fill stay so, however the MLP is padded."""
    packing = checker.model.packed.get(problem.place)
    kinds = {layer.kind for layer in checker.layers if layer.module == problem.place}
    has_tiles = packing and kernels_for(packing.scheme) in ("FP8_BLOCK", "W4AFP8")
    if has_tiles and kinds.isdisjoint(checker.architecture.widths):
        return f"{_REQUANTIZE} with a scheme that has no blocks, such as FP8_DYNAMIC"
    return "run `dequantize`, `align`, then `quantize`"
