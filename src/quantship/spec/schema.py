"""The spec as JSON Schema, for editors."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema as core

from quantship.spec.loading import Header, Wiring
from quantship.steps import STEPS
from quantship.steps.common.options import Options

_FROM_ENVIRONMENT = {"type": "string", "pattern": r"\$\{"}


class _AsTyped(GenerateJsonSchema):
    """Also allows the short forms that the loader takes."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def tuple_schema(self, schema: core.TupleSchema) -> JsonSchemaValue:
        many = super().tuple_schema(schema)
        return {"anyOf": [many, many["items"]]}

    def model_schema(self, schema: core.ModelSchema) -> JsonSchemaValue:
        mapping = super().model_schema(schema)
        return mapping | {"type": ["object", "string"]} if schema["cls"].shorthand else mapping

    def str_schema(self, schema: core.StringSchema) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def int_schema(self, schema: core.IntSchema) -> JsonSchemaValue:
        return {"anyOf": [super().int_schema(schema), _FROM_ENVIRONMENT]}

    def float_schema(self, schema: core.FloatSchema) -> JsonSchemaValue:
        """YAML 1.1 takes 1e-2 for text, and a duration such as 90m is text too."""
        text = {"type": "string", "pattern": r"^[\d.+-]|\$\{"}
        return {"anyOf": [super().float_schema(schema), text]}

    def bool_schema(self, schema: core.BoolSchema) -> JsonSchemaValue:
        return {"anyOf": [super().bool_schema(schema), _FROM_ENVIRONMENT]}

    def literal_schema(self, schema: core.LiteralSchema) -> JsonSchemaValue:
        return {"anyOf": [super().literal_schema(schema), _any_case(*schema["expected"])]}


def _any_case(*words: object) -> dict[str, Any]:
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in str(w)) for w in words)
    return {"type": "string", "pattern": rf"^({'|'.join(spelled)})$|\$\{{"}


def _of(model: type[Options]) -> dict[str, Any]:
    """With its references filled in, since two steps have classes of one name."""
    schema = model.model_json_schema(schema_generator=_AsTyped)
    definitions = schema.pop("$defs", {})

    def filled(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(filled, value))
        if not isinstance(value, dict):
            return value
        named = definitions[value["$ref"].rpartition("/")[2]] if "$ref" in value else {}
        return {k: filled(v) for k, v in (named | value).items() if k not in ("$ref", "title")}

    return dict(filled(schema))


def spec_schema() -> dict[str, Any]:
    wiring, cases = _of(Wiring)["properties"], []
    for name, step in STEPS.items():
        own = _of(step.options)
        own |= {"type": "object", "properties": dict.fromkeys(wiring, True) | own["properties"]}
        cases.append({"if": {"properties": {"uses": _any_case(name)}}, "then": own})
    wiring["uses"] = {"anyOf": [{"enum": list(STEPS)}, _any_case(*STEPS)]}
    schema = _of(Header)
    steps = {"type": "object", "required": ["uses"], "properties": wiring, "allOf": cases}
    schema["properties"]["steps"]["items"] = steps
    dialect = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "quantship spec"}
    return dialect | schema | {"patternProperties": {"^(x-|\\.)": True}}
