"""The entry to vLLM's loading rules, which `inspect`, `plan`, `align` and `check-shards` ask."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from quantship.checkpoint.conventions import text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.formats import WRITABLE
from quantship.errors import Problem, RefusedError
from quantship.model.families import FAMILIES, REWRITABLE, family_of, width_key
from quantship.model.from_config import as_llama
from quantship.model.rewrites import rewrite
from quantship.serving import tensor_parallel
from quantship.serving.config_rules import format_problems, selection_problems, side_file_warnings
from quantship.serving.tensor_parallel import Layer, layers
from quantship.serving.versions import REMOVED, Rules


class ShardChecker:
    """Judges one model by one vLLM release's rules.

    The constructor raises RefusedError for a model that it cannot make sense of.
    """

    def __init__(self, given: ModelInfo, rules: Rules) -> None:
        self.given, self.rules = given, rules
        self.model_type = str(given.config.get("model_type"))
        self.is_known = self.model_type in FAMILIES
        self.model, self.not_rewritable = given, ""
        self._stored_names: dict[str, str] = {}
        if self.model_type in REWRITABLE:  # old releases split these as they split the rewrite
            try:
                rewritten = rewrite(given)
            except RefusedError as error:
                self.not_rewritable = error.problems[0].message
            else:
                self.model, self.is_known = rewritten.model, True
                self._stored_names = {new: old.module for new, old in rewritten.sources.items()}
        if not self.is_known:
            self.model = as_llama(given)
        self.family = family_of(self.model)
        # Layers are equal if only their names differ, so this counts each kind and shape.
        self.layers: Counter[Layer] = Counter(layers(self.model, self.family))

    @property
    def is_removed(self) -> bool:
        return self.model_type in REMOVED and self.rules.is_after(REMOVED[self.model_type])

    @cached_property
    def warnings(self) -> list[str]:
        found = [*self.rules.caveats, *side_file_warnings(self.given, self.rules)]
        if not self.is_known:
            found.append(
                f"quantship does not know the layout of `{self.model_type}` models, so only the "
                "config's sizes were judged, as if they were Llama's"
            )
        if any(map(self.family.in_a_tower, self.model.packed)):
            found.append("the vision tower is quantized, and its groups were not checked")
        return found

    def problems(self, ranks: int) -> list[Problem]:
        """List each fault once, at the first layer that has it. advice.py adds the remedies."""
        found = [*self._at_any_size, *self.model_problems(ranks)]
        if not any(problem.code in ("heads", "kv-heads") for problem in found):
            found += layer_problems(self.layers, [ranks], self.rules)
        first: dict[tuple[str, str], Problem] = {}
        for problem in found:
            first.setdefault((problem.message, re.sub(r"\d+", "", problem.place)), problem)
        return [replace(p, place=self._stored_names.get(p.place, p.place)) for p in first.values()]

    def model_problems(self, ranks: int) -> Iterator[Problem]:
        """Yield the problems that no change to the tensors can repair."""
        yield from tensor_parallel.model_problems(self.model, ranks)
        if self.model_type not in self.rules.replicates_towers:
            yield from tensor_parallel.tower_problems(self.given.config, ranks)

    def slow_kernels(self, ranks: int) -> list[str]:
        reasons = {
            tensor_parallel.slow_kernel(x, ranks, self.rules): x for x in reversed(self.layers)
        }
        return [f"{layer.module}: {reason}" for reason, layer in reasons.items() if reason][::-1]

    def flags(self, ranks: int) -> list[str]:
        """List the flags that `vllm serve` needs, at a size with no problems."""
        flags = []
        if any(tensor_parallel.tower_problems(self.given.config, ranks)):
            flags += ["--mm-encoder-tp-mode", "data"]
        if not (packing := next(iter(self.model.packed.values()), None)) or self.rules.pads_tiles:
            return flags
        scheme = packing.scheme
        if packing.format == "bitsandbytes":
            return [*flags, "--quantization", "bitsandbytes", "--load-format", "bitsandbytes"]
        beyond_marlin = scheme.bits < 4 or (packing.format == "gptq" and not scheme.symmetric)
        if packing.format in WRITABLE and (beyond_marlin or self.slow_kernels(ranks)):
            flags += ["--dtype", "float16"]  # all that the plain kernels take
            flags += ["--quantization", packing.format] if packing.format in ("awq", "gptq") else []
        return flags

    def weight_bytes(self, ranks: int) -> int:
        """Compute the bytes of weights on each GPU. Norms and routers are whole on every one."""
        model, whole = self.model, 0.0
        if not self.is_known:
            return (self.given.size or model.size) // ranks
        for name, tensor in model.tensors.items():
            if name.endswith("norm.weight") or name.endswith(".gate.weight"):
                whole += tensor.size
        shared = 0.0  # key and value heads that several ranks hold
        for layer, count in self.layers.items():
            parts = layer.packing.parts if layer.packing else ("weight",)
            size = count * sum(model.tensors[f"{layer.module}.{part}"].size for part in parts)
            for segment in layer.segments(ranks):
                share = size * segment.size / layer.shape[layer.axis]
                shared += share / segment.pieces - share / ranks
        return round(whole + shared + (model.size - whole) / ranks)

    @cached_property
    def _at_any_size(self) -> list[Problem]:
        vllm, found = f"vLLM {self.rules.version}", []
        if self.is_removed:
            cause = f"{vllm} no longer serves `{self.model_type}` models"
            found.append(Problem(cause, code="architecture"))
        if self.model_type in self.rules.too_new:
            found.append(Problem(f"{vllm} predates `{self.model_type}` models", code="too-new"))
        found += format_problems(self.given if self.given.packed else self.model, self.rules)
        found += selection_problems(self.model, self.family, self.rules)
        config = text_config(self.model.config)
        for layer in (layer for layer in self.layers if layer.kind != "attention"):
            key = width_key(self.model, layer.kind)
            if config.get(key, layer.width) != layer.width:
                cause = f"it is {layer.width} wide, but the config's `{key}` says {config[key]}"
                found.append(Problem(cause, layer.module, code="tensors"))
        return found


def layer_problems(every: Iterable[Layer], sizes: Sequence[int], rules: Rules) -> list[Problem]:
    return [
        p for layer in every for n in sizes for p in tensor_parallel.layer_problems(layer, n, rules)
    ]
