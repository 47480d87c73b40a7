"""Plan a whole merge from headers: each adapter's edits, and the checkpoint that they lead to."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import UnionType

from quantship.checkpoint.conventions import find_embedding_and_head, text_config
from quantship.checkpoint.description import ModelInfo
from quantship.checkpoint.headers import StoredTensor
from quantship.errors import refusal
from quantship.lora.edits import Edit, NewRows, Replacement
from quantship.lora.heads import Headed, stated
from quantship.lora.matching import MatchedAdapter, match_adapter
from quantship.model.kinds import task_of

_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class Recipe:
    model: ModelInfo
    adapters: Sequence[tuple[MatchedAdapter, float]]
    sources: Mapping[str, str]  # where names differ: a tied head starts out as the embedding
    twins: tuple[str, str] | None = None  # tables that stay tied, so must come out equal
    added: Mapping[str, tuple[Path, StoredTensor]] = field(default_factory=dict)  # a new head

    @property
    def changed(self) -> set[str]:
        return {
            n for adapter, _ in self.adapters for n in adapter.edits
        } & self.model.tensors.keys()


def make_recipe(
    headed: Headed, adapters: Sequence[tuple[Path, float]], ignore: Collection[str] = ()
) -> Recipe:
    """Plan the merge onto a base that is dense, and already in the type to be written."""
    base = headed.model
    modules = find_embedding_and_head(base.tensors)
    may_be_tied = task_of(base) == "generate" and text_config(base.config).get(_TIED, True)
    if modules and (may_be_tied or f"{modules[1]}.weight" in base.tensors):
        return replace(_with_both_tables(base, modules, adapters, ignore), added=headed.added)
    tables = [f"{modules[0]}.weight"] if modules else []
    matched = [(match_adapter(path, base, tables, ignore), weight) for path, weight in adapters]
    model = _resized(base, [adapter for adapter, _ in matched], tables) if tables else base
    return Recipe(model, matched, headed.renamed, added=headed.added)


def _with_both_tables(
    base: ModelInfo,
    modules: tuple[str, str],
    adapters: Sequence[tuple[Path, float]],
    ignore: Collection[str],
) -> Recipe:
    """The recipe for a model with an embedding and a head, which training may have untied."""
    embedding, head = (f"{module}.weight" for module in modules)
    tables = (embedding, head, f"{modules[1]}.bias")
    tied = head not in base.tensors or bool(text_config(base.config).get(_TIED))
    whole = replace(base, tensors={**base.tensors, head: base.tensors[embedding]}) if tied else base
    matched = [match_adapter(folder, whole, tables, ignore) for folder, _ in adapters]
    if tied:
        matched = [_shared(adapter, embedding, head) for adapter in matched]
    model, twins = _resized(whole, matched, tables), None

    edited = any(name in adapter.edits for adapter in matched for name in (embedding, head))
    if edited and not (tied and all(_keeps_tied(adapter, embedding, head) for adapter in matched)):
        untied = {**model.config, _TIED: False}
        model = replace(model, config=stated(untied, _TIED, False))
    else:
        twins = (embedding, head) if edited else None
        model = replace(model, tensors={name: model.tensors[name] for name in base.tensors})
    weights = [weight for _, weight in adapters]
    return Recipe(
        model,
        list(zip(matched, weights, strict=True)),
        {} if head in base.tensors else {head: embedding},
        twins,
    )


def _shared(adapter: MatchedAdapter, embedding: str, head: str) -> MatchedAdapter:
    """Copy to both tied tables the edits that training saw in both, but PEFT saved for one."""
    edits = {name: list(adapter.edits.get(name, ())) for name in (embedding, head)}
    for one, other in ((embedding, head), (head, embedding)):
        if not _of_kind(edits[other], Replacement):
            edits[other][:0] = [e for e in edits[one] if isinstance(e, Replacement) and e.frozen]
    if not _of_kind(_trained(edits[head]), NewRows | Replacement):
        position = len(_of_kind(edits[head], Replacement))
        edits[head][position:position] = _of_kind(edits[embedding], NewRows)
    return replace(adapter, edits={**adapter.edits, **{n: e for n, e in edits.items() if e}})


def _of_kind(edits: Sequence[Edit], kind: type | UnionType) -> list[Edit]:
    return [edit for edit in edits if isinstance(edit, kind)]


def _keeps_tied(adapter: MatchedAdapter, embedding: str, head: str) -> bool:
    ours, theirs = (adapter.edits.get(name, ()) for name in (embedding, head))
    if adapter.settings.keeps_tying and _of_kind(ours, NewRows) == _of_kind(theirs, NewRows):
        return list(map(type, ours)) == list(map(type, theirs))
    return _trained(ours) == _trained(theirs)


def _trained(edits: Sequence[Edit]) -> list[Edit]:
    return [edit for edit in edits if not (isinstance(edit, Replacement) and edit.frozen)]


def _resized(
    base: ModelInfo, adapters: Sequence[MatchedAdapter], tables: Sequence[str]
) -> ModelInfo:
    present, before = (
        [name for name in tables if name in base.tensors],
        base.tensors[tables[0]].shape[0],
    )
    lengths: dict[int, str] = {}
    for adapter in adapters:
        for name in present:
            new = [e.value.info for e in adapter.edits.get(name, ()) if isinstance(e, Replacement)]
            lengths.setdefault(
                (new or [base.tensors[name]])[0].shape[0], f"{name} of {adapter.folder}"
            )
    if lengths.keys() == {base.tensors[name].shape[0] for name in present}:
        return base
    if len(lengths) > 1:
        found = ", and ".join(f"{length} rows in {where}" for length, where in lengths.items())
        remedy = "Save each adapter with `save_embedding_layers=True`, on the same vocabulary."
        raise refusal(f"the vocabulary would have two sizes: {found}", remedy=remedy)
    (rows,) = lengths
    resized = {
        n: replace(base.tensors[n], shape=(rows, *base.tensors[n].shape[1:])) for n in present
    }
    config = stated(base.config, "vocab_size", rows, only=before)
    return replace(base, config=config, tensors={**base.tensors, **resized})
