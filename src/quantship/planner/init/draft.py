"""The text of a first spec, with a comment on each line that its owner may want to change."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantship.evaluation.kinds import Output
from quantship.lora.training_data import DataFile, TrainingData
from quantship.planner.init.fine_tune import FineTune
from quantship.system.files import relative_path

SCHEMA = "quantship.schema.json"
_NEWEST = "# each run takes its newest complete checkpoint"

_CLASSES = (
    "max_kl: 0.3 # how far its class probabilities are from the fine-tune's",
    "min_top1: 0.8 # the share of its decisions that are the fine-tune's",
    "max_score_error: 0.5 # in its scores, over their spread from row to row",
)
_GATES: Mapping[Output, Sequence[str]] = {
    "tokens": (
        "max_kl: 0.3 # how far rounding took it from the fine-tune",
        "max_regression: 0.1 # perplexity at most 10% over the published version's",
    ),
    "class": _CLASSES,
    "labels": _CLASSES,
    "scores": (
        "max_score_error: 0.5 # in its scores, over their spread from row to row",
        "min_rank_correlation: 0.8 # it ranks rows as the fine-tune does",
    ),
    "embedding": (
        "min_cosine: 0.9 # between each row's embedding and the fine-tune's",
        "min_rank_correlation: 0.8 # it finds the same rows alike as the fine-tune does",
    ),
}
# Other kinds have `min_retention` by default, and written out it would refuse a head trained alone.
_ADAPTERS_GATES = (
    "min_retention: 0.5 # the share of the adapter's effect that survived rounding",
    "max_base_ratio: 2 # perplexity over the base's, which stops a run that diverged",
)


@dataclass(frozen=True)
class Draft:
    """All that decides a spec's text."""

    path: Path
    name: str
    fine_tune: FineTune
    data: TrainingData
    sizes: Sequence[int]
    gpu: str | None
    output: Output = "tokens"
    serve: str = ""  # lines under `target`
    aligns: bool = False
    grades: bool = False

    @property
    def text(self) -> str:
        return _joined([*self._top(), *self._merge(), *self._quantize(), *self._checks()])

    @property
    def merge_only(self) -> str:
        """A spec that ends at the merge, whose plan shows what kind of model that gives."""
        return _joined([self._model(), "steps:", *self._merge()])

    def _top(self) -> Iterator[str]:
        yield f"# yaml-language-server: $schema={SCHEMA}"
        yield f"name: {_string(self.name)}"
        yield self._model()
        yield "target:"
        if self.gpu:
            yield f"  gpu: {self.gpu}"
        yield f"  tensor_parallel: {list(self.sizes)} # every GPU count that it must serve on"
        yield from self.serve.splitlines()
        yield "steps:"

    def _model(self) -> str:
        if not (base := self.fine_tune.base):
            return f"model: {self._path(self.fine_tune.given)} {_NEWEST}"
        return f"model: {self._path(Path(base)) if Path(base).is_dir() else _string(base)}"

    def _merge(self) -> Iterator[str]:
        if self.fine_tune.base:
            yield "  - uses: merge"
            yield f"    adapter: {self._path(self.fine_tune.given)} {_NEWEST}"
        if self.aligns:
            yield "  - uses: align # so that it loads on the target, computing the same"

    def _quantize(self) -> Iterator[str]:
        if self.fine_tune.whole and self.fine_tune.whole.packed:
            return
        if not self.gpu and not self.data.training:
            yield "  - {uses: quantize, method: rtn, bits: 8} # 4 bits need `calibration: FILE`"
            return
        yield "  - uses: quantize"
        if self.gpu:
            yield "    scheme: auto # the best for the GPU; `plan` says which, and why"
        if self.data.training:
            yield "    calibration: # best of the fine-tune's own rows"
            yield from (f"  {line}" for line in self._rows(self.data.training))

    def _checks(self) -> Iterator[str]:
        rows = self.data.held_out or self.data.training
        yield "  - uses: check-shards"
        yield from _if_there_are(rows, self._evaluate(rows))
        yield "  - uses: smoke # vLLM loads it, and computes as we do"
        if self.output == "tokens":
            yield from self._system()
            yield '    prompts: [{ask: "Who are you?"}] # add `expect:`, with words it was taught'
            marked = rows if self.grades else None
            yield from _if_there_are(marked, self._grade(marked))
        yield "  - uses: publish"
        yield f"    to: {_string(f'exports/{self.name}')}"
        yield "    keep: 8 # versions to roll back to; older ones are deleted"

    def _evaluate(self, rows: DataFile | None) -> Iterator[str]:
        yield "  - uses: evaluate"
        yield from self._rows(rows)
        yield "    require: # these stop a ruined model; tighten them once you know your figures"
        yield from (f"      {gate}" for gate in _GATES[self.output])
        if self.output == "tokens" and self.fine_tune.base:
            yield from (f"      {gate}" for gate in _ADAPTERS_GATES)

    def _grade(self, rows: DataFile | None) -> Iterator[str]:
        yield "  - uses: grade # for rows that have one right answer"
        yield from self._rows(rows)
        yield "    require: {max_drop: 0.05} # at most 5 rows in 100 under the published version"

    def _rows(self, rows: DataFile | None) -> Iterator[str]:
        yield f"    data: {self._path(rows.path) if rows else 'FILE'}"
        if rows and rows.columns:
            yield f"    columns: {_quoted(dict(rows.columns))} # as the trainer read them"
        yield from self._system()

    def _system(self) -> Iterator[str]:
        if self.data.system:
            yield f"    system: {_string(self.data.system)}"

    def _path(self, file: Path) -> str:
        return _string(path_in_spec(file, self.path))


def path_in_spec(file: Path, spec: Path) -> str:
    relative = relative_path(file, spec.parent)
    return str(file.absolute()) if relative.startswith("../../") else relative


def _if_there_are(rows: DataFile | None, step: Iterator[str]) -> Iterator[str]:
    """A step that lacks its rows is written as a comment."""
    return step if rows else (f"  # {line[2:]}" for line in step)


def _joined(lines: Sequence[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _string(value: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./@-]*", value) and value.lower() != "null"
    return value if is_plain else _quoted(value)


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("${", "$${")
