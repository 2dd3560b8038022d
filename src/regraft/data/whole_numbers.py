"""Restores the integers in tool calls. Arrow stores 3 as 3.0 wherever another row has 2.5 under the same key."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from regraft.core.tokens import Chat
from regraft.data.cells import Struct, ensure_list
from regraft.data.chats import TEMPLATE_INPUTS

BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
VALUE_KEYWORDS = ("default", "const", "enum", "examples", *BOUNDS)


class WholeFloat(int):
    """A whole number that Arrow held as a float. It is an integer unless a schema calls it a number."""


def mark_whole_floats(value: Any, in_arrow: bool = False) -> Any:
    """Turn each whole float inside an Arrow object into a `WholeFloat`."""
    if isinstance(value, dict):
        is_struct = type(value) is Struct
        items = {key: mark_whole_floats(child, in_arrow or is_struct) for key, child in value.items()}
        return Struct(items) if is_struct else items
    if isinstance(value, list):
        return [mark_whole_floats(child, in_arrow) for child in value]
    return WholeFloat(value) if in_arrow and _is_whole(value) else value


def with_typed_calls(chat: Chat, tools: list[dict[str, Any]]) -> Chat:
    """Cast the numbers in the chat's tool calls, and in its tool schemas, to the types that `tools` declare."""
    parameters = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}

    def typed_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        arguments = _cast(function["arguments"], parameters.get(function["name"]))
        return call | {"function": function | {"arguments": arguments}}

    def typed_message(message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(typed_call, message["tool_calls"]))}
        if TEMPLATE_INPUTS in message:
            message = message | {TEMPLATE_INPUTS: _cast_in_schemas(message[TEMPLATE_INPUTS])}
        return message

    return list(map(typed_message, chat))


def _cast(value: Any, schema: Any) -> Any:
    schemas = _alternatives(schema)
    if isinstance(value, dict):
        return {key: _cast(child, _property_schema(schemas, key)) for key, child in value.items()}
    if isinstance(value, list):
        return [_cast(child, {"anyOf": [option.get("items") for option in schemas]}) for child in value]
    types = [name for option in schemas for name in ensure_list(option.get("type"))]
    if isinstance(value, WholeFloat):
        return float(value) if "number" in types and "integer" not in types else int(value)
    return int(value) if _is_whole(value) and "integer" in types and "number" not in types else value


def _cast_in_schemas(value: Any) -> Any:
    """Cast each schema's default, bounds and choices to the type that it declares."""
    if isinstance(value, list):
        return list(map(_cast_in_schemas, value))
    if not isinstance(value, dict):
        return int(value) if isinstance(value, WholeFloat) else value
    is_schema = isinstance(value.get("type"), str | list) or "anyOf" in value
    schema = {"anyOf": [value, {"items": value}]}  # `enum` and `examples` are lists of such values.
    return {
        key: _cast(child, schema) if is_schema and key in VALUE_KEYWORDS else _cast_in_schemas(child)
        for key, child in value.items()
    }


def _alternatives(schema: Any) -> list[Mapping[str, Any]]:
    """The schema and all that it combines by anyOf, oneOf or allOf, at any depth."""
    if not isinstance(schema, Mapping):
        return []
    groups = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
    return [schema, *(alternative for option in chain(*groups) for alternative in _alternatives(option))]


def _property_schema(schemas: list[Mapping[str, Any]], key: str) -> dict[str, Any]:
    """The schema of `key` in an object that fits any of `schemas`."""
    options = []
    for schema in schemas:
        properties = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
        options.append(properties.get(key, schema.get("additionalProperties")))
    return {"anyOf": options}


def _is_whole(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= 2**53
