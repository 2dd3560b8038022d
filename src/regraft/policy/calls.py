"""Reads tool calls, in a format that is learned from how the chat template writes made-up ones."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from regraft.backbone.text.chat import CALL_ID, OTHER, WORD
from regraft.tokens import common_prefix

KEY, NEXT_KEY, NUMBER = "qzxkey1", "qzxkey2", 740851
NAME = r"(?P<name>[\w.-]+)"
Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]  # By a tool's name, its parameters' schemas.


class CallFormat:
    def __init__(self, texts: str, numbers: str, twice: str, empty: str) -> None:
        """Turns with one call whose arguments are texts, or numbers; with two such calls; and with no arguments."""
        self._opening, _, rest = numbers.partition(WORD)
        head, after_key = rest.split(KEY, 1)
        self._to_raw, between, closing = after_key.split(str(NUMBER))
        between, joint = between.partition(NEXT_KEY)[0], twice.partition(NEXT_KEY)[2].partition(str(NUMBER))[2]
        joint = joint.partition(WORD)[0]
        self._to_text, _, after_text = texts.partition(KEY)[2].partition(OTHER)
        self._quote = after_text.partition(NEXT_KEY)[0].removesuffix(between)
        self._is_json = bool(re.search(r'\{\s*"\Z', head)) and self._quote == '"'
        if self._is_json:
            head, closing, joint = head[: head.rindex("{")], closing.partition("}")[2], joint.partition("}")[2]
        self._first = re.compile(loose(self._opening) + NAME)
        self._head, self._between = re.compile(loose(head)), loose(between)
        self._closing = re.compile(rf"{loose(closing)}\Z" + rf"|{loose(joint)}{NAME}" * bool(twice))
        bare = empty.partition(WORD)[2]  # With no arguments, what encloses them may be left out.
        shared = len(closing) - common_prefix(closing[::-1], bare[::-1])
        self._bare = re.compile(loose(bare[: len(bare) - len(closing) + shared])), closing[:shared]

    def before(self, text: str) -> str:
        found = re.search(loose(self._opening), text)
        return text[: found.start()] if found else without_start_of(text, [self._opening.strip()])

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text before the calls, and the calls."""
        first = found = self._first.search(text)
        calls, rest = [], text
        with suppress(ValueError, SyntaxError, RecursionError):
            while first and found:
                arguments, rest = self._arguments(rest[found.end() :], schemas.get(name := found["name"], {}))
                calls.append((name, arguments))
                if (found := self._closing.match(rest)) and not found.groupdict().get("name"):
                    return text[: first.start()], calls
        return text, []

    def _arguments(self, text: str, schema: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Of a text that follows a tool's name; and what follows them."""
        head, arguments = self._head.match(text), {}
        if head and self._is_json:
            value, end = json.JSONDecoder().raw_decode(text, head.end())
            if not isinstance(value, dict):
                raise ValueError
            return value, text[end:]
        key = r"[^\W\d][\w.-]*"
        to_text, to_raw = re.escape(self._to_text), re.escape(self._to_raw)
        further = rf"{self._between}(?={key}(?:{to_text}|{to_raw}))"
        ending = rf"(?:(?P<more>{further})|(?={self._closing.pattern.replace('?P<name>', '?:')}))"
        quoted = rf"{to_text}(?P<text>.*?){re.escape(self._quote)}{ending}"
        patterns = [rf"(?P<key>{key}){own}" for own in (quoted, rf"{to_raw}(?P<raw>.*?){ending}")]
        place = head.end() if head else None
        while place is not None:
            pair = next(filter(None, (re.compile(own, re.DOTALL).match(text, place) for own in patterns)), None)
            if pair is None:
                break
            arguments[pair["key"]] = self._value(pair, schema.get(pair["key"]) or {})
            if pair["more"] is None:
                return arguments, text[pair.end() :]
            place = pair.end()
        if arguments or not (bare := self._bare[0].match(text)):
            raise ValueError
        return {}, self._bare[1] + text[bare.end() :]

    def _value(self, pair: re.Match[str], schema: Mapping[str, Any]) -> Any:
        text = pair.groupdict().get("text")
        if text is not None and self._quote in ("'", '"'):  # As Python or JSON writes it, with escapes.
            with suppress(ValueError, SyntaxError):
                return ast.literal_eval(self._quote + text + self._quote)
        if text is not None and (self._to_text != self._to_raw or schema.get("type") == "string"):
            return text
        raw = pair["raw"] if text is None else text
        with_quotes = re.sub(r"([{,])(\w+):", r'\1"\2":', raw.replace(self._quote, '"')) if self._quote else raw
        for parse, form in ((json.loads, raw), (ast.literal_eval, raw), (json.loads, with_quotes)):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(form)
        return raw


def without_start_of(text: str, markers: Sequence[str]) -> str:
    """Less an ending that could grow into one of `markers`."""
    sizes = (size for own in markers for size in range(1, len(own) + 1) if text.endswith(own[:size]))
    return text[: len(text) - max(sizes, default=0)]


def loose(text: str) -> str:
    """A pattern for it with any spacing, and with any name, id or count where a trial had its own."""
    pattern = r"\s*".join(map(re.escape, ["", *text.split(), ""] if text.strip() else ["", ""]))
    return re.sub(r"(?<!\w)\d+", r"\\d+", re.sub(f"{WORD}|{CALL_ID}", r"[\\w.-]*", pattern))
