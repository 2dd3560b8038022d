"""Whole numbers in tool calls. Arrow stores 3 as 3.0 wherever another row has 2.5 under the same key."""

from collections.abc import Mapping
from typing import Any

from regraft.core.tokens import Chat
from regraft.data.cells import Struct
from regraft.data.chats import TEMPLATE_INPUTS

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
VALUE_KEYWORDS = ("default", "const", "enum", "examples", *BOUNDS)


class Widened(int):
    """A whole number that Arrow held as a float. It is an integer unless a schema calls it a number."""


def mark_whole_floats(value: Any, in_arrow: bool = False) -> Any:
    """With each whole float in Arrow's objects marked as `Widened`."""
    if isinstance(value, dict):
        is_struct = type(value) is Struct
        items = {key: mark_whole_floats(item, in_arrow or is_struct) for key, item in value.items()}
        return Struct(items) if is_struct else items
    if isinstance(value, list):
        return [mark_whole_floats(item, in_arrow) for item in value]
    return Widened(value) if in_arrow and _is_whole(value) else value


def with_typed_calls(chat: Chat, tools: list[dict[str, Any]]) -> Chat:
    """The numbers in its calls' arguments, and in the schemas that ride on it, are as the `tools` declare them."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def typed_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = _typed(function["arguments"], parameters.get(function["name"]))
        return call | {"function": function | {"arguments": arguments}}

    def typed_message(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(typed_call, message["tool_calls"]))}
        return (
            message | {TEMPLATE_INPUTS: _typed_schemas(message[TEMPLATE_INPUTS])}
            if TEMPLATE_INPUTS in message
            else message
        )

    return list(map(typed_message, chat))


def _typed(value: Any, schema: Any) -> Any:
    schemas = _alternatives(schema)
    if isinstance(value, dict):
        return {key: _typed(item, _schema_of_key(schemas, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item, {"anyOf": [option.get("items") for option in schemas]}) for item in value]
    declared = [option.get("type") for option in schemas]
    types = [name for given in declared for name in (given if isinstance(given, list) else [given])]
    if isinstance(value, Widened):
        return float(value) if "number" in types and "integer" not in types else int(value)
    return int(value) if _is_whole(value) and "integer" in types and "number" not in types else value


def _typed_schemas(value: Any) -> Any:
    """A schema's default, bounds and choices are values of its own type."""
    if isinstance(value, list):
        return list(map(_typed_schemas, value))
    if not isinstance(value, dict):
        return int(value) if isinstance(value, Widened) else value
    is_schema = isinstance(value.get("type"), str | list) or "anyOf" in value
    return {
        key: _typed(item, {"anyOf": [value, {"items": value}]})
        if is_schema and key in VALUE_KEYWORDS
        else _typed_schemas(item)
        for key, item in value.items()
    }


def _alternatives(schema: Any) -> list[Mapping[str, Any]]:
    if not isinstance(schema, Mapping):
        return []
    listed = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
    return [schema, *(found for options in listed for option in options for found in _alternatives(option))]


def _schema_of_key(schemas: list[Mapping[str, Any]], key: str) -> dict[str, Any]:
    found = []
    for schema in schemas:
        properties = schema.get("properties")
        is_named = isinstance(properties, Mapping) and key in properties
        found.append(schema["properties"][key] if is_named else schema.get("additionalProperties"))
    return {"anyOf": found}


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
