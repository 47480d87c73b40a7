"""JSON Schemas that replies must follow. A schema stands alone: no reference is ever fetched."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from quantship.errors import RefusedError, refusal
from quantship.system.text import listed

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_INLINE = "Copy what it refers to into `$defs`, and refer to it as `#/$defs/NAME`."
_PROBES: tuple[Any, ...] = (None, True, 0, "", [], {})


@dataclass(frozen=True)
class Schema:
    validator: Validator
    place: str

    def fault(self, value: Any) -> str:
        """Say how a value breaks the schema, or return nothing if it is valid."""
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        try:
            error = best_match(self.validator.iter_errors(value))
        except Unresolvable as unresolved:
            raise _unresolved(unresolved.ref, self.place) from None
        except RecursionError:
            return "it nests too deep to be checked against the schema"
        return f"{error.json_path} breaks the schema: {error.message}" if error else ""


def checked_schema(schema: Mapping[str, Any], place: str) -> Schema:
    """Refuse a schema that is not valid, or that refers to anything outside itself."""
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry
    from referencing.jsonschema import DRAFT202012, specification_with

    draft = str(schema.get("$schema", ""))
    kind = validators.validator_for({"$schema": draft}, default=Draft202012Validator)
    validator = kind(schema, registry=Registry())  # without a registry, it would fetch
    try:
        kind.check_schema(dict(schema))
        root = specification_with(draft, default=DRAFT202012).create_resource(schema)
        _resolve_references(root, Registry().resolver_with_root(root), place)
        for probe in _PROBES:
            validator.is_valid(probe)
    except SchemaError as error:
        cause = f"not a valid JSON Schema: at {error.json_path}, {error.message[:200]}"
        raise refusal(cause, place, "Correct it there.") from None
    except RecursionError:
        cause = "the schema nests too deep, or refers to itself without end"
        raise refusal(cause, place, "Check each `$ref`.") from None
    if schema and not schema.keys() & kind.VALIDATORS.keys():
        cause = f"the schema demands nothing: it has only {listed(schema)}"
        raise refusal(cause, place, "Give the schema itself, with its `type` and `properties`.")
    return Schema(validator, place)


def _resolve_references(resource: Any, resolver: Any, place: str) -> None:
    from referencing.exceptions import Unresolvable

    resolver, contents = resolver.in_subresource(resource), resource.contents
    for keyword in ("$ref", "$dynamicRef"):
        if isinstance(contents, dict) and keyword in contents:
            try:
                resolver.lookup(contents[keyword])
            except (Unresolvable, ValueError):
                raise _unresolved(contents[keyword], place) from None
    for inner in resource.subresources():
        _resolve_references(inner, resolver, place)


def _unresolved(reference: str, place: str) -> RefusedError:
    return refusal(f"the schema refers to `{reference}`, which is not inside it", place, _INLINE)
