"""The ingredients of a step's cache key, and the explanation of a cache miss."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from quantship.steps.common.contract import CheckResult, Step

Ingredients = Mapping[str, Any]
# Among a step's inputs: the checkpoint that it compares with, and our copy of a hub model.
COMPARED, HUB_FILES = "compared checkpoint", "downloaded model"


def key_ingredients(
    step: Step[Any],
    checked: CheckResult,
    checkpoint: str,
    inputs: Mapping[str, str | None],
    ancestors: Sequence[str],
) -> Ingredients:
    """Collect what a step's key is a hash of: contents, never paths or ids.

    Options at their defaults are left out, so that a new option invalidates no key.
    """
    options = checked.options
    chosen = options.model_dump(exclude=set(options.unkeyed), exclude_defaults=True)
    return {
        "code": f"{step.name} {step.version}",
        "options": _without_paths(chosen),
        "facts": dict(checked.facts),
        "inputs": dict(inputs),
        "checkpoint": checkpoint,
        "ancestors": sorted(ancestors),
    }


def changes(before: Ingredients, now: Ingredients) -> Iterator[str]:
    """Yield a phrase for each way in which two keys' ingredients differ."""
    if before.get("code") != now["code"]:
        yield "the step's code changed"
    for name, old, new in _differences(before.get("options", {}), now["options"]):
        short = len(f"{old}{new}") < 30
        yield f"{name} changed from {old} to {new}" if short else f"{name} changed"
    for group in ("facts", "inputs"):
        for name, _, _ in _differences(before.get(group, {}), now[group]):
            yield f"{name} changed"
    if before.get("checkpoint") != now["checkpoint"]:
        yield "its checkpoint changed"
    elif before.get("ancestors") != now["ancestors"]:
        yield "an earlier step changed"


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for name in sorted(old.keys() | new.keys()):
        before, now = old.get(name, "the default"), new.get(name, "the default")
        if isinstance(before, dict) and isinstance(now, dict):
            yield from ((f"{name}.{inner}", a, b) for inner, a, b in _differences(before, now))
        elif before != now:
            yield name, before, now


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {k: _without_paths(v) for k, v in value.items() if not isinstance(v, Path)}
    return [_without_paths(item) for item in value] if isinstance(value, list | tuple) else value
