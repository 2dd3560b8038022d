"""Writes a grammar in llguidance's Lark syntax, from texts, special tokens and JSON schemas."""

import json
import re
from collections.abc import Mapping
from typing import Any

from regraft.inputs.control_tokens import pattern_of

ANY_TEXT = "/(?s:.*)/"
# Between JSON's tokens: a space, or a line break with its indent. With no bound, a model may write whitespace for ever.
JSON_WHITESPACE = r" |\n[ \t]{0,32}"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
PLAIN_OBJECT_KEYS = {"type", "properties", "required", "title", "description", "default", "$defs", "$schema", "$id"}


class SpecialTokens:
    """The tokens that llguidance matches by their ids alone: no text in a grammar matches them."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder.items()
        self.ids = {token.content: i for i, token in added if token.special or re.fullmatch("<.*>", token.content)}
        self.pattern = re.compile(f"({pattern_of(self.ids).pattern})")


class Lark:
    """Each method gives an expression to use in later rules. The lexer takes the longest match, and never goes back."""

    def __init__(self, special: SpecialTokens) -> None:
        self._special, self._lines = special, list[str]()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, *alternatives: str, name: str = "", options: str = "") -> str:
        name = name or f"rule_{len(self._lines)}"
        self._lines.append(f"{name}{options}: " + " | ".join(alternative or '""' for alternative in alternatives))
        return name

    def terminal(self, expression: str) -> str:
        self._lines.append(f"TEXT_{len(self._lines)}: {expression}")
        return f"TEXT_{len(self._lines) - 1}"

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
        options = {"lenient": not is_strict, **(ONE_LINE if is_one_line else {"whitespace_pattern": JSON_WHITESPACE})}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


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
