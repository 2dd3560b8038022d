"""Writes a grammar in llguidance's Lark syntax, from texts, special tokens and JSON schemas."""

import json
import re
from collections.abc import Mapping
from typing import Any

from regraft.core.errors import SettingsError
from regraft.inputs.control_tokens import pattern_of

CANNOT, MAX_CHARACTERS = "The schema cannot be enforced", 500_000
ANY_TEXT = "/(?s:.*)/"
# Between JSON's tokens: a space, or a line break with its indent. With no bound, a model may write whitespace for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "default", "$defs", "$schema", "$id"}


class SchemaError(SettingsError):
    """A grammar cannot be compiled, or not for this model."""


def check_size(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise SchemaError(f"{CANNOT}: its grammar is over the limit of {MAX_CHARACTERS:,} characters.")


def check_foreign(grammar: str) -> str:
    """Take a client's grammar only in the form that `Lark` writes. Terminals that nest deeply can crash llguidance."""
    lines = [
        re.fullmatch(r"(start|call|rule_\d+(?:\[lazy\])?|TEXT_\d+): ([^\r]*)", line) for line in grammar.split("\n")
    ]
    uses = [(line[1], re.findall(r"TEXT_\d+", line[2])) for line in lines if line and line[1].startswith("TEXT")]
    compound = {name for name, parts in uses if parts}
    if not all(lines) or any(compound.intersection(parts) for _, parts in uses):
        raise SchemaError("A grammar is taken only as regraft writes it for a rollout. Give response_format instead.")
    return grammar


class SpecialTokens:
    """The tokens that llguidance matches by their ids alone: no text in a grammar matches them."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self.ids = {token.content: i for i, token in added if token.special or re.fullmatch("<.*>", token.content)}
        self.pattern = re.compile(f"({pattern_of(self.ids).pattern})")


class Lark:
    """Each method gives an expression to use in later rules. The lexer takes the longest match, and never goes back."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special, self._lines, self._size = special, list[str](), 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, *alternatives: str, name: str = "", options: str = "") -> str:
        name = name or f"rule_{len(self._lines)}"
        return self._define(name, options, " | ".join(alternative or '""' for alternative in alternatives))

    def terminal(self, expression: str) -> str:
        return self._define(f"TEXT_{len(self._lines)}", "", expression)

    def literal(self, text: str) -> str:
        pieces, ids = filter(None, self._special.pattern.split(text)), self._special.ids
        return " ".join(f"<[{ids[piece]}]>" if piece in ids else _quote(piece) for piece in pieces)

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        """What matches `text` and does not spell `marker`."""
        return self.terminal(f"{text} & ~({ANY_TEXT} {_quote(marker.strip())} {ANY_TEXT})")

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """What matches `text`, and then the first `marker`."""
        plain, *from_special = self._special.pattern.split(marker, 1)
        lexeme = self.terminal(f"{self.text_without(marker, text)} {_quote(plain)}")
        return (
            f"{lexeme} {self.literal(''.join(from_special))}" if from_special else self.rule(lexeme, options="[lazy]")
        )

    def json(self, schema: Mapping[str, Any], is_strict: bool = True, is_one_line: bool = False) -> str:
        """Unless it `is_strict`, keywords that llguidance lacks are passed over."""
        if not _merges_objects(schema):
            schema = _without_unnamed_keys(schema)
        schema = _with_required_tags(schema)
        options = {"lenient": not is_strict, **(ONE_LINE if is_one_line else {"whitespace_pattern": JSON_WHITESPACE})}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def _define(self, name: str, options: str, expression: str) -> str:
        self._lines.append(f"{name}{options}: {expression}")
        self._size += len(self._lines[-1])
        check_size(self._size)
        return name


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _merges_objects(schema: Any) -> bool:
    """Whether one value may have to obey two lists of properties."""
    if not isinstance(schema, dict):
        return isinstance(schema, list) and any(map(_merges_objects, schema))
    describes_object = schema.keys() & {"properties", "required", "minProperties", "items"}
    merges = "allOf" in schema or (describes_object and schema.keys() & {"anyOf", "oneOf", "$ref"})
    return bool(merges) or any(map(_merges_objects, schema.values()))


def _without_unnamed_keys(schema: Any) -> Any:
    """An object that names its properties gets no others, unless it asks for them. A model would go on inventing."""
    if not isinstance(schema, dict):
        return list(map(_without_unnamed_keys, schema)) if isinstance(schema, list) else schema
    closed = dict(schema)
    for key, value in schema.items():
        if key in ("properties", "$defs", "definitions") and isinstance(value, dict):
            closed[key] = {name: _without_unnamed_keys(child) for name, child in value.items()}
        elif key in ("items", "prefixItems", "anyOf", "additionalProperties"):
            closed[key] = _without_unnamed_keys(value)
    named, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= PLAIN_OBJECT_KEYS and isinstance(named, dict) and isinstance(required, list)
    if is_plain and named and all(str(name) in named for name in required):
        closed["additionalProperties"] = False
    return closed


def _with_required_tags(schema: Any) -> Any:
    """pydantic needs the tag of a discriminated union, though its schema leaves out one that has a default."""
    if not isinstance(schema, dict):
        return list(map(_with_required_tags, schema)) if isinstance(schema, list) else schema
    schema = {key: _with_required_tags(value) for key, value in schema.items()}
    tag = schema["discriminator"].get("propertyName") if isinstance(schema.get("discriminator"), dict) else None
    if isinstance(tag, str) and "oneOf" in schema and not schema.keys() & {"anyOf", "required"}:
        schema |= {"anyOf": schema.pop("oneOf"), "required": [tag]}
    return schema
