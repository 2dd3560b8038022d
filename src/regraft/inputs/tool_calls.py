"""Parses tool calls out of a reply. Their format is learned from how the chat template writes dummy calls."""

import ast
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from regraft.core.tokens import common_prefix
from regraft.inputs.chat_template import CALL_ID, SENTINEL, SENTINEL_2, SENTINEL_3, dummy_call

KEY, NEXT_KEY, NUMBER = "qzxkey1", "qzxkey2", 740851  # The arguments of dummy calls.
NAME = r"(?P<name>[\w.-]+)"
ToolCall = tuple[str, dict[str, Any]]  # A tool's name and its arguments.
Schema = Mapping[str, Any]  # By a parameter's name, its JSON schema.


class CallFormat:
    """How a template writes calls: opening, name, head, arguments, closing, with a joint between two calls.

    An argument is: key, separator, value, and a quote if the value is a string. A delimiter stands between two.
    """

    def __init__(self, render: Callable[[list[dict[str, Any]]], str]) -> None:
        """`render` gives the text of a turn with these calls. Raises ValueError if that has no keys and values."""
        numeric_call = dummy_call(**{KEY: NUMBER, NEXT_KEY: NUMBER})
        with_strings = render([dummy_call(**{KEY: SENTINEL_2, NEXT_KEY: SENTINEL_3})])
        two_calls = render([numeric_call, numeric_call])
        self.escapes_backslash = "\\\\" in render([dummy_call(**{KEY: "a\\b"})])
        self.opening, _, after_name = render([numeric_call]).partition(SENTINEL)
        head, after_key = after_name.split(KEY, 1)
        self.raw_separator, after_value, closing = after_key.split(str(NUMBER))
        delimiter = after_value.partition(NEXT_KEY)[0]
        joint = two_calls.partition(NEXT_KEY)[2].partition(str(NUMBER))[2].partition(SENTINEL)[0]
        self.string_separator, _, after_string = with_strings.partition(KEY)[2].partition(SENTINEL_2)
        self.quote = after_string.partition(NEXT_KEY)[0].removesuffix(delimiter)
        self.is_json = bool(re.search(r'\{\s*"\Z', head)) and self.quote == '"'
        if self.is_json:  # The JSON decoder reads the braces.
            head, closing, joint = head[: head.rindex("{")], closing.partition("}")[2], joint.partition("}")[2]
        self.head, self.delimiter, self.closing, self.joint = head, delimiter, closing, joint
        self._first_name = re.compile(loose_pattern(self.opening) + NAME)
        self._head, self._delimiter = re.compile(loose_pattern(head)), loose_pattern(delimiter)
        self._space_before_delimiter = delimiter.removesuffix(delimiter.lstrip())
        # After a closing tag the model may write more text. Any other closing must end the reply.
        end = loose_pattern(closing) + ("" if "<" in closing else r"\Z")
        self._next_name_or_end = re.compile(f"{loose_pattern(joint)}{NAME}|{end}" if two_calls else end)
        # A call without arguments may also lack the brackets around them, which `closing` begins with.
        no_arguments = render([dummy_call()]).partition(SENTINEL)[2]
        shared_suffix = common_prefix(closing[::-1], no_arguments[::-1])
        self.empty_head = no_arguments[: len(no_arguments) - shared_suffix]
        self._no_arguments = re.compile(loose_pattern(self.empty_head))
        self.closing_bracket = closing[: len(closing) - shared_suffix]

    def text_before_calls(self, text: str) -> str:
        opening = re.search(loose_pattern(self.opening), text)
        return text[: opening.start()] if opening else strip_partial_marker(text, [self.opening.strip()])

    def split(self, text: str, schemas: Mapping[str, Schema]) -> tuple[str, list[ToolCall]]:
        """The text around the calls, and the calls. If they do not parse, all of it is text."""
        first = match = self._first_name.search(text)
        calls, rest = [], text
        with suppress(ValueError, SyntaxError, RecursionError):
            while first and match:
                arguments, rest = self._parse_arguments(rest[match.end() :], schemas.get(match["name"], {}))
                calls.append((match["name"], arguments))
                match = self._next_name_or_end.match(rest)
                if match and not match.groupdict().get("name"):
                    return text[: first.start()] + rest[match.end() :], calls
        return text, []

    def _parse_arguments(self, text: str, schema: Schema) -> tuple[dict[str, Any], str]:
        """The arguments, and the text after them. `text` is what follows the tool's name."""
        head, arguments = self._head.match(text), {}
        if head and self.is_json:
            value, end = json.JSONDecoder().raw_decode(text, head.end())
            if not isinstance(value, dict):
                raise ValueError
            return value, text[end:]
        match = head
        while match and (argument := self._parse_argument(text, match.end(), schema)):
            key, arguments[key], match = argument
            if match["more"] is None:
                return arguments, text[match.end() :]
        if arguments or not (empty := self._no_arguments.match(text)):
            raise ValueError
        return {}, self.closing_bracket + text[empty.end() :]

    def _parse_argument(self, text: str, position: int, schema: Schema) -> tuple[str, Any, re.Match[str]] | None:
        """The key and the value at `position`, and the match that ends them. Its group `more` is a delimiter."""
        any_key = "(?:" + "|".join([r"[^\W\d][\w.-]*", *map(re.escape, schema)]) + ")"
        string_separator, raw_separator = re.escape(self.string_separator), re.escape(self.raw_separator)
        more = rf"{self._delimiter}(?={any_key}(?:{string_separator}|{raw_separator}))"
        ending = rf"(?:(?P<more>{more})|(?={self._next_name_or_end.pattern.replace('?P<name>', '?:')}))"
        for quoted, separator, quote in ((True, string_separator, re.escape(self.quote)), (False, raw_separator, "")):
            if not (key := re.compile(f"({any_key}){separator}").match(text, position)):
                continue
            # A value may contain what looks like its end, so the first end at which it parses is taken.
            for end in re.compile(quote + ending).finditer(text, key.end()):
                value = text[key.end() : end.start()]
                if not self.quote:  # Trailing whitespace is part of an unquoted string.
                    rest = text[end.start() :]
                    value += rest.removesuffix(rest.lstrip()).removesuffix(self._space_before_delimiter)
                with suppress(ValueError, SyntaxError):
                    return key[1], self._parse_value(value, quoted, schema.get(key[1])), end
        return None

    def _parse_value(self, text: str, quoted: bool, schema: Any) -> Any:
        marks_strings = self.string_separator != self.raw_separator
        if quoted and self.quote in ("'", '"') and self.escapes_backslash:
            return ast.literal_eval(self.quote + text.replace("\n", r"\n") + self.quote)
        if quoted and (marks_strings or _is_string(text, schema)):
            return text
        as_json = re.sub(r"([{,])(\w+):", r'\1"\2":', text.replace(self.quote, '"')) if self.quote else text
        for parse, source in ((json.loads, text), (ast.literal_eval, text), (json.loads, as_json)):
            with suppress(ValueError, SyntaxError, TypeError):
                return parse(source)
        if marks_strings and text.startswith(("{", "[")):
            raise ValueError
        return text


def _is_string(text: str, schema: Any) -> bool:
    """Whether a parameter's JSON schema makes this value a string."""
    options = [schema, *(schema.get("anyOf") or ())] if isinstance(schema, Mapping) else []
    types = str([option.get("type") for option in options if isinstance(option, Mapping)])
    return "string" in types and not ("null" in types and text in ("null", "None"))


def strip_partial_marker(text: str, markers: Sequence[str]) -> str:
    """Remove an ending that further tokens could turn into one of `markers`."""
    sizes = (size for marker in markers for size in range(1, len(marker) + 1) if text.endswith(marker[:size]))
    return text[: len(text) - max(sizes, default=0)]


def loose_pattern(text: str) -> str:
    """A regex for text from a dummy turn. It allows any whitespace, and any name, id or number for the dummy's."""
    pattern = r"\s*".join(map(re.escape, ["", *text.split(), ""]))
    return re.sub(r"(?<!\w)\d+", r"\\d+", re.sub(f"{SENTINEL}|{CALL_ID}", r"[\\w.-]*", pattern))
