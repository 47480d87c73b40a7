"""RoPE's settings, in transformers 4's keys and in transformers 5's `rope_parameters`."""

from typing import Any

from quantship.checkpoint.conventions import Config

SCALING, PARAMETERS = "rope_scaling", "rope_parameters"
_LOCAL_THETA = "rope_local_base_freq"
_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_FULL, _SLIDING = "full_attention", "sliding_attention"  # only the first is ever scaled
_OLD_NAMES = {"mrope": "default", "su": "longrope"}
_SCALED = ("linear", "dynamic", "yarn", "longrope", "llama3")
KEYS = (SCALING, _LOCAL_THETA, *_BESIDE_SCALING)


def in_one_spelling(config: Config) -> dict[str, Any]:
    """The same settings in transformers 4's keys, with the kind of scaling as `rope_type`."""
    plain = {key: value for key, value in config.items() if key != PARAMETERS}
    if isinstance(stated := config.get(PARAMETERS), dict):
        if _is_by_layer(stated):
            stated = {kind: each for kind, each in stated.items() if isinstance(each, dict)}
            sliding = dict(stated.get(_SLIDING, {}))
            plain |= {_LOCAL_THETA: sliding.pop("rope_theta")} if "rope_theta" in sliding else {}
            others = {**stated, _FULL: None, _SLIDING: _scaling(sliding)}
            plain |= {f"{PARAMETERS}.{kind}": each for kind, each in others.items() if each}
            stated = stated.get(_FULL) or {}
        plain |= {key: stated[key] for key in _BESIDE_SCALING if key in stated}
        plain[SCALING] = config.get(SCALING) or stated  # as transformers ranks them
    if isinstance(scaling := plain.get(SCALING), dict):
        plain |= {key: scaling[key] for key in _BESIDE_SCALING if key in scaling}
        plain[SCALING] = _scaling(scaling)
    return plain


def _is_by_layer(parameters: Config) -> bool:
    return any(isinstance(each, dict) for each in parameters.values())


def _scaling(stated: Config) -> dict[str, Any] | None:
    kind = str(stated.get("rope_type") or stated.get("type") or "default")
    scaling = {"rope_type": _OLD_NAMES.get(kind, kind)} | {
        key: value
        for key, value in stated.items()
        if key not in ("rope_type", "type", *_BESIDE_SCALING) and value is not None
    }
    return None if scaling == {"rope_type": "default"} else scaling


def keeping_sections(scaling: Any, before: Any) -> Any:
    """A new scaling with the old one's M-RoPE sections, which belong to the architecture."""
    if not isinstance(before, dict) or not isinstance(scaling, dict | None):
        return scaling
    return _scaling({k: v for k, v in before.items() if k.startswith("mrope")} | (scaling or {}))


def is_loadable(scaling: Any, before: Any) -> bool:
    """Whether transformers and vLLM both have this kind of scaling, and it has its factor."""
    if not isinstance(scaling, dict):
        return scaling is None
    factor = scaling.get("factor", 1 if scaling["rope_type"] == "longrope" else None)
    has_factor = isinstance(factor, int | float) and 0 < factor < float("inf")
    unscaled = ("default", before["rope_type"] if isinstance(before, dict) else None)
    return has_factor if scaling["rope_type"] in _SCALED else scaling["rope_type"] in unscaled


def with_rope(config: Config, key: str, value: Any) -> dict[str, Any]:
    """Set one of `KEYS` in each spelling that the config uses, so that none is left stale."""
    changed, stated = dict(config), config.get(PARAMETERS)
    old = config[SCALING] if isinstance(config.get(SCALING), dict) else {}
    if key == SCALING:
        changed |= {name: old[name] for name in _BESIDE_SCALING if name in old}
    elif key in old:
        changed[SCALING] = old | {key: value}
    if key in config or not isinstance(stated, dict):
        # Remote code and older libraries know the kind only as `type`.
        changed[key] = {"type": value["rope_type"], **value} if key == SCALING and value else value
    if isinstance(stated, dict) and _is_by_layer(stated):
        kind, name = (_SLIDING, "rope_theta") if key == _LOCAL_THETA else (_FULL, key)
        changed[PARAMETERS] = stated | {kind: _with_parameter(stated.get(kind) or {}, name, value)}
    elif isinstance(stated, dict):
        changed[PARAMETERS] = _with_parameter(stated, key, value)
    return changed


def _with_parameter(parameters: Config, key: str, value: Any) -> dict[str, Any]:
    if key != SCALING:
        return {**parameters, key: value}
    kept = {name: parameters[name] for name in _BESIDE_SCALING if name in parameters}
    return kept | (value or {"rope_type": "default"})
