"""Reads JSON Lines, a JSON array or one JSON object, with the values that Python's `json` gives."""

import json
import locale
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import ijson

from regraft.core.errors import DataError
from regraft.data import records
from regraft.data.records import Record, format_of, open_text
from regraft.data.settings import FileSettings

MAX_DEPTH, MAX_JSON_BYTES, CHUNK_CHARACTERS = 64, 1 << 30, 1 << 18
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep"
LONE_SURROGATE = re.compile(r"\\u[dD][89abAB]..(?:[^\\]|\\[^u]|\\u[^dD]|\\u[dD][^c-fC-F])")


def read_json_file(path: Path, settings: FileSettings) -> Iterator[Record]:
    """Read any of the three layouts, detected from the content, since `datasets` and pandas call all .json."""
    with open_text(path, settings) as file:
        start = file.read(1 << 16).lstrip()
    first_line, _, rest = start.partition("\n")
    is_array = start.startswith("[")
    if format_of(path) == "jsonl":
        is_lines = first_line.strip() != "{"
    else:
        is_lines = first_line.rstrip().endswith("}") and rest.lstrip().startswith("{")
    if not start or (is_lines and not is_array):
        yield from _read_lines(path, settings)
        return
    if records.is_larger_than(path, MAX_JSON_BYTES):
        raise DataError(f"{path} is one JSON value of over 1 GB. Write it as JSON Lines, which are streamed.")
    rows_read = 0
    # ijson's C backend parses floats by the locale, so with a decimal comma it would read 1.5 as 1.
    if is_array and locale.localeconv()["decimal_point"] == ".":
        with suppress(ijson.JSONError, UnicodeError), open_text(path, settings) as file:
            for rows_read, row in enumerate(_stream_array(file, path), 1):
                yield records.check_size(_to_record(f"{path}, row {rows_read}", row))
            return
    # ijson refuses NaN, Infinity and integers over 64 bits, and gives no line numbers. `json` takes over from there.
    with open_text(path, settings) as file:
        text = file.read()
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise DataError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg.removesuffix(' starting at')})."
            ) from None
        if is_array:
            raise DataError(f"{path} has more after its array. In JSON Lines, each line is one object.") from None
        yield from _read_lines(path, settings)
    except (ValueError, RecursionError):
        raise DataError(f"{path}: {TOO_DEEP}, or a number is too long.") from None
    else:
        for number, row in enumerate(value[rows_read:] if is_array else [value], rows_read + 1):
            record = _to_record(f"{path}, row {number}", row)
            yield records.check_size(record) if is_array else record


def _stream_array(file: IO[str], path: Path) -> Iterator[Any]:
    """Yield an array's elements. Raises `ijson.JSONError` where only `json` would give the right value or error."""
    events = ijson.sendable_list()
    # Not `ijson.items`, whose memory grows with the square of the depth. Without `use_float`, a huge integer crashes.
    parser = ijson.basic_parse_coro(events, use_float=True)
    builder, overlap = ijson.ObjectBuilder(), ""
    depth = rows_read = row_characters = 0
    while chunk := file.read(CHUNK_CHARACTERS):
        if LONE_SURROGATE.search(overlap + chunk):
            raise ijson.JSONError("ijson would replace a lone surrogate with a question mark")
        overlap = (overlap + chunk)[-10:]
        parser.send(chunk.encode())
        row_characters += len(chunk)
        for event, value in events:
            builder.event(event, value)
            if event in ("start_map", "start_array"):
                depth += 1
                if depth > MAX_DEPTH:
                    raise ijson.JSONError(TOO_DEEP)
            elif event in ("end_map", "end_array"):
                depth -= 1
            if depth == 1 and builder.value:
                rows_read, row_characters = rows_read + 1, 0
                yield builder.value.pop()
        events.clear()
        if row_characters > records.MAX_ROW_CHARACTERS + CHUNK_CHARACTERS:
            raise records.row_too_large(f"{path}, row {rows_read + 1}")
    parser.close()
    if not overlap.rstrip().endswith("]"):
        raise ijson.JSONError("ijson ignores an unfinished value after the array")


def _read_lines(path: Path, settings: FileSettings) -> Iterator[Record]:
    for number, line in enumerate(records.read_lines(path, settings), 1):
        if line.strip():
            location = f"{path}, line {number}"
            try:
                yield _to_record(location, json.loads(line), line.count("[") + line.count("{") > MAX_DEPTH)
            except RecursionError:
                yield Record(location, {}, TOO_DEEP)
            except ValueError as error:
                yield Record(location, {}, f"not valid JSON ({getattr(error, 'msg', 'a number is too long')})")


def _to_record(location: str, row: object, may_be_deep: bool = True) -> Record:
    if not isinstance(row, dict):
        return Record(location, {}, 'a row must be a JSON object, as in {"text": ...}')
    containers: list[Any] = [row] if may_be_deep else []
    for _ in range(MAX_DEPTH + 1):
        if not containers:
            return Record(location, row)
        child_lists = (parent.values() if isinstance(parent, dict) else parent for parent in containers)
        containers = [child for children in child_lists for child in children if isinstance(child, dict | list)]
    return Record(location, {}, TOO_DEEP)
