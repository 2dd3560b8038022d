"""A row as it was read, and the opening of files."""

import codecs
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from regraft.core.errors import DataError
from regraft.data.settings import FileSettings

MAX_ROW_CHARACTERS = 1 << 24


class Record(NamedTuple):
    location: str  # As an error message would name it.
    cells: dict[str, Any]
    problem: str | None = None  # Why the row could not be read at all.


def format_of(path: Path) -> str:
    name = path.name.lower().removesuffix(".gz")
    return Path(name).suffix.removeprefix(".").replace("ndjson", "jsonl")


def open_file(path: Path, mode: str, gzipped: bool = False, **options: Any) -> IO[Any]:
    opener: Any = gzip.open if gzipped or path.suffix.lower() == ".gz" else open
    file: IO[Any] = opener(path, mode, **options)
    return file


def open_text(path: Path, settings: FileSettings) -> IO[str]:
    encoding = codecs.lookup(settings.encoding).name
    return open_file(path, "rt", encoding="utf-8-sig" if encoding == "utf-8" else encoding, newline="")


def read_lines(path: Path, settings: FileSettings) -> Iterator[str]:
    with open_text(path, settings) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            yield line


def within_limit(record: Record) -> Record:
    if _size(record.cells) > MAX_ROW_CHARACTERS:
        raise too_large(record.location)
    return record


def too_large(place: str) -> DataError:
    return DataError(f"{place}: over the limit of {MAX_ROW_CHARACTERS:,} characters.")


def _size(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_size, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str | bytes) else 1
