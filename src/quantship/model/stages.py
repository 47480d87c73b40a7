"""A block's stages, read from a trace: which linears share an input, and what is around them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn
from transformers.pytorch_utils import Conv1D

from quantship.checkpoint.conventions import is_conv1d, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.model.skeleton import unsupported, within
from quantship.model.sources import Sources
from quantship.model.structure import Block, Mixture, Stage, Sublayer, block_name
from quantship.model.tracing import POSITIONS, ROWS, Call, Trace, Value, ancestors

_CHOICES = ("topk", "argmax", "sort", "argsort")


def matrices(model: ModelInfo, tensors: Iterable[str]) -> tuple[str, ...]:
    """The names of the modules whose weights are the matrices among these tensors."""
    names = (name for name in tensors if len(model.tensors[name].shape) == 2)
    return tuple(dict.fromkeys(name.removesuffix(".weight") for name in names))


@dataclass(frozen=True)
class BlockReader:
    """One block's part of a trace."""

    path: str
    calls: dict[str, Call]  # of the modules in it that ran exactly once, in order
    traced: Trace
    sources: Sources
    model: ModelInfo

    @classmethod
    def of(cls, block: Call, traced: Trace, sources: Sources, model: ModelInfo) -> "BlockReader":
        inside = (f"{block.path}.{name}" for name, _ in block.module.named_modules() if name)
        once = {path for path in inside if len(traced.calls.get(path, ())) == 1}
        calls = {path: made[0] for path, made in traced.calls.items() if path in once}
        return cls(block.path, calls, traced, sources, model)

    def block(self) -> Block:
        paths = [path for path in self.sources.parameters if within(path, self.path)]
        routing = self._routing(paths)
        groups: dict[object, list[Call]] = defaultdict(list)
        for path, call in self.calls.items():
            if path in self.sources.mixtures:
                groups[path].append(call)
            elif f"{path}.weight" not in routing and self._is_plain_linear(call):
                groups[call.inputs[0]].append(call)
        linears = [call for key, group in groups.items() for call in group if key != call.path]
        stages: list[Stage | Mixture] = []
        for first, *rest in groups.values():
            if mixture := self.sources.mixtures.get(first.path):
                stages.append(self._mixture(mixture, first))
            elif stage := self._stage([first, *rest], linears, stages):
                stages.append(stage)
        for path in self.sources.mixtures:
            if within(path, self.path) and path not in self.calls:
                raise unsupported(self.model, f"text does not pass once through {path}")
        routers = matrices(self.model, sorted(self._stored(routing)))
        taken = {name for stage in stages if isinstance(stage, Stage) for name in stage.linears}
        others = [
            n for n in matrices(self.model, self._stored(paths)) if n not in {*taken, *routers}
        ]
        names = map(
            block_name, self._stored(path for path in paths if path not in self.sources.tied)
        )
        return Block(tuple(dict.fromkeys(names)), self.path, tuple(stages), routers, tuple(others))

    def _stored(self, parameters: Iterable[str]) -> list[str]:
        return [name for path in parameters for name in self.sources.parameters[path].stored]

    def _inner(self, path: str) -> str:
        return path.removeprefix(f"{self.path}.")

    def _mixture(self, mixture: Mixture, call: Call) -> Mixture:
        broadcast = len(call.inputs) == 1
        if not broadcast and not hasattr(call.module, "is_transposed"):
            raise unsupported(self.model, f"{call.path} is not written as other experts are")
        picks = text_config(self.model.config).get("num_experts_per_tok") or 1
        picks = picks if broadcast else call.shapes[1][-1]
        return replace(mixture, path=self._inner(call.path), broadcast=broadcast, picks=picks)

    def _routing(self, parameters: Collection[str]) -> set[str]:
        """The matrices from which experts or tokens are chosen."""
        found: list[Value] = []
        for path, call in self.calls.items():
            if path in self.sources.mixtures:
                found += ancestors(call.inputs[1:], self.path, through_products=False)
            made = ancestors(call.outputs, path)
            if choices := [v for v in made if v.operation in _CHOICES and v.module == path]:
                found += ancestors(choices, path)
        return {value.parameter for value in found if value.parameter in parameters}

    def _is_plain_linear(self, call: Call) -> bool:
        """Whether it multiplies each token once by a stored matrix that nothing else reads."""
        weight, tied = f"{call.path}.weight", self.sources.tied
        if not isinstance(call.module, nn.Linear | Conv1D) or call.results:
            return False
        source, axis = self.sources.parameters[weight], 0 if isinstance(call.module, Conv1D) else 1
        tokens = [size for size in call.shape[:-1] if size > 1]

        def has_the_same_columns(name: str) -> bool:
            module, _, part = name.rpartition(".")
            fits = self.model.tensors[name].shape[axis:][:1] == call.shape[-1:]
            return fits and part == "weight" and is_conv1d(self.model.config, module) == (axis == 0)

        return (
            tokens in ([ROWS, POSITIONS], [ROWS * POSITIONS])
            and all(reader.module == call.path for reader in self.traced.parameters[weight].readers)
            and weight not in (*tied, *tied.values())
            and "Transpose" not in source.operations
            and all(map(has_the_same_columns, source.stored))
        )

    def _stage(
        self, group: Sequence[Call], linears: Sequence[Call], earlier: Sequence[Stage | Mixture]
    ) -> Stage | None:
        sources = {call: self.sources.parameters[f"{call.path}.weight"] for call in group}
        if any(source.converter for source in sources.values()):
            # A stored matrix may also make parameters that do not read this input.
            weights = {f"{call.path}.weight" for call in group}
            apart = [s for path, s in self.sources.parameters.items() if path not in weights]
            group = [call for call in group if all(sources[call] is not s for s in apart)]
        if not group:
            return None
        made = [sources[call] for call in group]
        names = (name.removesuffix(".weight") for source in made for name in source.stored)
        converted = any(source.converter for source in made)
        stage = Stage(
            tuple(dict.fromkeys(names)),
            tuple(self._inner(call.path) for call in group),
            converted,
            norm=self._norm(group[0]),
            feeders=self._feeders(group[0], linears),
        )
        if len(group) > 1 or converted:
            return stage
        (linear,) = group
        return replace(stage, ends=self._ended(linear), residual=self._residual(linear, earlier))

    def _named(self, call: Call) -> tuple[str, str] | None:
        """A module's name and path, if its weight and bias are stored just as they are held."""
        paths = (f"{call.path}.{name}" for name, _ in call.module.named_parameters())
        made = {path: self.sources.parameters[path] for path in paths}
        if not (weight := made.get(f"{call.path}.weight")):
            return None
        name = weight.stored[0].removesuffix(".weight")
        same = all(
            not source.converter and source.stored == (name + path.removeprefix(call.path),)
            for path, source in made.items()
        )
        is_tied = not made.keys().isdisjoint(self.sources.tied)
        return (name, self._inner(call.path)) if same and not is_tied else None

    def _makers(self, value: Value) -> Iterator[Call]:
        """The modules that return a value which they were not given, the outermost first."""
        return (
            c for c in self.calls.values() if c.outputs[:1] == [value] and value not in c.inputs
        )

    def _norm(self, linear: Call) -> tuple[str, str] | None:
        for call in self._makers(linear.inputs[0]):
            if getattr(getattr(call.module, "weight", None), "shape", ()) == linear.shape[-1:]:
                return self._named(call)
        return None

    def _feeders(self, linear: Call, linears: Sequence[Call]) -> tuple[tuple[str, str], ...]:
        """The nearest linears before this one in its own module, the last one first."""
        parent = linear.path.rpartition(".")[0]
        before = set(ancestors(linear.inputs[:1], parent, until=[c.outputs[0] for c in linears]))
        feeders = (self._named(call) for call in linears[::-1] if call.outputs[0] in before)
        return tuple(filter(None, feeders))

    def _ended(self, linear: Call) -> Sublayer | None:
        """The outermost module that needs no running once this linear's output is known."""
        for call in self._makers(linear.outputs[0]):
            if call is linear and "." in self._inner(call.path):
                return None
            readers = (reader for value in call.outputs[1:] for reader in value.readers)
            has_more = any(not within(reader.module, call.path) for reader in readers)
            if call.output_shape == linear.output_shape and not has_more:
                return Sublayer(self._inner(call.path), call.results, self._own_norm(call))
        return None

    def _own_norm(self, sublayer: Call) -> str:
        if all(within(reader.module, sublayer.path) for reader in sublayer.inputs[0].readers):
            for call in self._makers(sublayer.inputs[0]):
                is_norm = not any(call.module.children()) and call.shape == call.output_shape
                if is_norm and len(call.inputs) == 1 and not call.results:
                    return self._inner(call.path)
        return ""

    def _residual(self, linear: Call, earlier: Sequence[Stage | Mixture]) -> str:
        """The module that reads what the linear's output is added to, if it is only added."""
        output = linear.outputs[0]
        if [reader.operation for reader in output.readers] != ["add"]:
            return ""
        others = [value for value in output.readers[0].inputs if value is not output]
        ended = [s.ends.path for s in earlier if isinstance(s, Stage) and s.ends]
        for path, call in self.calls.items():
            if call is linear:
                break
            is_skipped = any(self._inner(path).startswith(f"{end}.") for end in ended)
            if call.inputs[:1] == others and call.shape == linear.output_shape and not is_skipped:
                return self._inner(path) if not any(call.module.children()) else ""
        return ""
