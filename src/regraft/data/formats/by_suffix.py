"""Streams the rows of one file, in the format that its name says."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from zlib import error as ZlibError

import pyarrow as pa
import pyarrow.parquet as pq

from regraft.core.errors import DataError, summarize
from regraft.data.cells import to_python
from regraft.data.formats import json_arrays as arrays
from regraft.data.formats.grids import read_separated
from regraft.data.formats.workbooks import read_sheet
from regraft.data.records import (
    MAX_ROW_CHARACTERS,
    Record,
    format_of,
    open_file,
    open_text,
    read_lines,
    too_large,
    within_limit,
)
from regraft.data.settings import FileSettings

MAX_DEPTH = 64
MAX_JSON_BYTES = 1 << 30
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep"
USUAL = FileSettings()


def read_file(path: Path, settings: FileSettings = USUAL) -> Iterator[Record]:
    reader = READERS.get(format_of(path))
    if reader is None:
        raise DataError(f"{path}: the name must end in one of .{', .'.join(READERS)}, with or without .gz.")
    with wrap_read_errors(path, settings):
        yield from reader(path, settings)


@contextmanager
def wrap_read_errors(path: Path, settings: FileSettings) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise DataError(
            f"{path} is not {settings.encoding.upper()} text. Save it as UTF-8 (in Excel: CSV UTF-8), or name its "
            "encoding, as in data.encoding=cp1252 or data.encoding=utf-16."
        ) from None
    except (OSError, EOFError, ZlibError, pa.ArrowException) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or summarize(error)}.") from None


def _record(place: str, value: object, may_be_deep: bool = True) -> Record:
    if not isinstance(value, dict):
        return Record(place, {}, 'a row must be a JSON object, as in {"text": ...}')
    level: list[object] = [value] if may_be_deep else []
    for _ in range(MAX_DEPTH):
        if not level:
            return Record(place, value)
        inner = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for children in inner for child in children if isinstance(child, dict | list)]  # type: ignore[attr-defined]
    return Record(place, {}, TOO_DEEP) if level else Record(place, value)


def _read_json_lines(path: Path, settings: FileSettings) -> Iterator[Record]:
    for number, line in enumerate(read_lines(path, settings), 1):
        if line.strip():
            place = f"{path}, line {number}"
            try:
                yield _record(place, json.loads(line), line.count("[") + line.count("{") > MAX_DEPTH)
            except RecursionError:
                yield Record(place, {}, TOO_DEEP)
            except ValueError as error:
                yield Record(place, {}, f"not valid JSON ({getattr(error, 'msg', 'a number is too long')})")


def _read_json(path: Path, settings: FileSettings) -> Iterator[Record]:
    """JSON Lines, an array or one object, under either name: `datasets` and pandas write them all as .json."""
    with open_text(path, settings) as file:
        start = file.read(1 << 16).lstrip()
    first, _, rest = start.partition("\n")
    by_line = first.rstrip().endswith("}") and (rest.lstrip().startswith("{") or format_of(path) == "jsonl")
    if not start.startswith("[") and (by_line or (format_of(path) == "jsonl" and first.strip() != "{")):
        yield from _read_json_lines(path, settings)
        return
    with open_file(path, "rb") as file:
        if file.seek(MAX_JSON_BYTES) and file.read(1):
            raise DataError(f"{path} is one JSON value of over 1 GB. Write it as JSON Lines, which are streamed.")
    try:
        with open_text(path, settings) as file:
            rows = arrays.items(path, file) if start.startswith("[") else [json.loads(file.read())]
            for number, row in enumerate(rows, 1):
                yield _record(f"{path}, row {number}", row)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise DataError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
        yield from _read_json_lines(path, settings)
    except UnicodeError:
        raise
    except (ValueError, RecursionError):
        raise DataError(f"{path}: {TOO_DEEP}, or a number is too long.") from None


def _read_parquet(path: Path, settings: FileSettings) -> Iterator[Record]:
    with open_file(path, "rb") as file:
        table, number = pq.ParquetFile(file), 0
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            if facts.total_byte_size > 4 * MAX_ROW_CHARACTERS * max(facts.num_rows, 1):  # Before it is unpacked.
                raise too_large(f"{path}, row {number + 1} or one soon after it")
            # One value may be as large as its whole group, and be repeated in every row.
            size = min(1024, max(4, (1 << 28) // max(facts.total_byte_size, 1)))
            for batch in table.iter_batches(size, [group]):
                is_large = batch.nbytes > MAX_ROW_CHARACTERS
                parts = (batch.slice(at, 1) for at in range(len(batch))) if is_large else [batch]
                for row in chain.from_iterable(part.to_pylist() for part in parts):
                    place = f"{path}, row {(number := number + 1)}"
                    record = Record(place, {name: to_python(own, from_arrow=True) for name, own in row.items()})
                    yield within_limit(record) if is_large else record


READERS: dict[str, Callable[[Path, FileSettings], Iterator[Record]]] = {
    "jsonl": _read_json,
    "json": _read_json,
    "csv": read_separated,
    "tsv": read_separated,
    "parquet": _read_parquet,
    "xlsx": lambda path, settings: map(within_limit, read_sheet(path, settings)),
}
