"""Reads tool calls, in a format that is learned from how the chat template writes made-up ones."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from regraft.core.tokens import common_prefix
from regraft.inputs.chat_template import CALL_ID, SENTINEL, SENTINEL_2

KEY, NEXT_KEY, NUMBER = "qzxkey1", "qzxkey2", 740851
NAME = r"(?P<name>[\w.-]+)"
Call = tuple[str, dict[str, Any]]
Pair = tuple[str, Any, re.Match[str]]  # A key, its value, and what ends that.
Schemas = Mapping[str, Mapping[str, Any]]  # By a tool's name, its parameters' schemas.


class CallFormat:
    def __init__(self, texts: str, numbers: str, twice: str, empty: str, slashed: str) -> None:
        """Each is a dummy turn as the template writes it."""
        self._escapes = "\\\\" in slashed
        self._opening, _, rest = numbers.partition(SENTINEL)
        head, after_key = rest.split(KEY, 1)
        self._to_raw, between, closing = after_key.split(str(NUMBER))
        between, joint = between.partition(NEXT_KEY)[0], twice.partition(NEXT_KEY)[2].partition(str(NUMBER))[2]
        joint = joint.partition(SENTINEL)[0]
        self._to_text, _, after_text = texts.partition(KEY)[2].partition(SENTINEL_2)
        self._quote = after_text.partition(NEXT_KEY)[0].removesuffix(between)
        self._is_json = bool(re.search(r'\{\s*"\Z', head)) and self._quote == '"'
        if self._is_json:
            head, closing, joint = head[: head.rindex("{")], closing.partition("}")[2], joint.partition("}")[2]
        self._first = re.compile(loose(self._opening) + NAME)
        self._head, self._between = re.compile(loose(head)), loose(between)
        self._gap = between[: len(between) - len(between.lstrip())]
        ending = loose(closing) + r"\Z" * ("<" not in closing)  # After a tag, the model may go on to say something.
        self._closing = re.compile(rf"{loose(joint)}{NAME}|" * bool(twice) + ending)
        bare = empty.partition(SENTINEL)[2]  # With no arguments, what encloses them may be left out.
        shared = len(closing) - common_prefix(closing[::-1], bare[::-1])
        self._bare = re.compile(loose(bare[: len(bare) - len(closing) + shared])), closing[:shared]

    def before(self, text: str) -> str:
        found = re.search(loose(self._opening), text)
        return text[: found.start()] if found else strip_partial_marker(text, [self._opening.strip()])

    def split(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text around the calls, and the calls."""
        first = found = self._first.search(text)
        calls, rest = [], text
        with suppress(ValueError, SyntaxError, RecursionError):
            while first and found:
                arguments, rest = self._arguments(rest[found.end() :], schemas.get(name := found["name"], {}))
                calls.append((name, arguments))
                if (found := self._closing.match(rest)) and not found.groupdict().get("name"):
                    return text[: first.start()] + rest[found.end() :], calls
        return text, []

    def _arguments(self, text: str, schema: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """Of a text that follows a tool's name; and what follows them."""
        head, arguments = self._head.match(text), {}
        if head and self._is_json:
            value, end = json.JSONDecoder().raw_decode(text, head.end())
            if not isinstance(value, dict):
                raise ValueError
            return value, text[end:]
        key = "(?:" + "|".join([r"[^\W\d][\w.-]*", *map(re.escape, schema)]) + ")"
        further = rf"{self._between}(?={key}(?:{re.escape(self._to_text)}|{re.escape(self._to_raw)}))"
        ending = rf"(?:(?P<more>{further})|(?={self._closing.pattern.replace('?P<name>', '?:')}))"
        place = head.end() if head else None
        while place is not None and (pair := self._pair(text, place, key, ending, schema)):
            name, arguments[name], found = pair
            if found["more"] is None:
                return arguments, text[found.end() :]
            place = found.end()
        if arguments or not (bare := self._bare[0].match(text)):
            raise ValueError
        return {}, self._bare[1] + text[bare.end() :]

    def _pair(self, text: str, place: int, key: str, ending: str, schema: Mapping[str, Any]) -> Pair | None:
        """The argument at `place`. A value may hold what looks like its end, so the first end that suits counts."""
        for quoted in (True, False):
            start = re.compile(f"({key}){re.escape(self._to_text if quoted else self._to_raw)}").match(text, place)
            for end in (
                re.compile(re.escape(self._quote) * quoted + ending).finditer(text, start.end()) if start else ()
            ):
                assert start is not None
                written = text[start.end() : end.start()]
                if not self._quote:  # A text's own last spaces are part of it.
                    rest = text[end.start() :]
                    written += rest[: len(rest) - len(rest.lstrip())].removesuffix(self._gap)
                with suppress(ValueError, SyntaxError):
                    return start[1], self._value(written, quoted, schema.get(start[1])), end
        return None

    def _value(self, written: str, quoted: bool, schema: Any) -> Any:
        marks_texts = self._to_text != self._to_raw
        if quoted and self._quote in ("'", '"') and self._escapes:
            return ast.literal_eval(self._quote + written.replace("\n", r"\n") + self._quote)
        if quoted and (marks_texts or _is_text(written, schema)):
            return written
        with_quotes = re.sub(r"([{,])(\w+):", r'\1"\2":', written.replace(self._quote, '"')) if self._quote else written
        for parse, form in ((json.loads, written), (ast.literal_eval, written), (json.loads, with_quotes)):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(form)
        if marks_texts and written.startswith(("{", "[")):
            raise ValueError
        return written


def _is_text(written: str, schema: Any) -> bool:
    options = [schema, *(schema.get("anyOf") or ())] if isinstance(schema, Mapping) else []
    types = str([own.get("type") for own in options if isinstance(own, Mapping)])
    return "string" in types and not ("null" in types and written in ("null", "None"))


def strip_partial_marker(text: str, markers: Sequence[str]) -> str:
    """Less an ending that could grow into one of `markers`."""
    sizes = (size for own in markers for size in range(1, len(own) + 1) if text.endswith(own[:size]))
    return text[: len(text) - max(sizes, default=0)]


def loose(text: str) -> str:
    """A pattern for it with any spacing, and with any name, id or count where a trial had its own."""
    pattern = r"\s*".join(map(re.escape, ["", *text.split(), ""] if text.strip() else ["", ""]))
    return re.sub(r"(?<!\w)\d+", r"\\d+", re.sub(f"{SENTINEL}|{CALL_ID}", r"[\\w.-]*", pattern))
