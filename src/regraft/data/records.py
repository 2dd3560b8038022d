"""The `Record` that every file reader yields, the size limit on one, and the opening of (gzipped) files."""

import codecs
import gzip
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from regraft.core.errors import DataError
from regraft.data.settings import FileSettings

MAX_ROW_CHARACTERS, MAX_ROW_BYTES = 1 << 24, 1 << 30


class Record(NamedTuple):
    location: str  # For error messages, such as "a.csv, line 3".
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


def is_larger_than(path: Path, max_bytes: int) -> bool:
    """Whether the file exceeds `max_bytes`. A gzipped file is measured unpacked."""
    with open_file(path, "rb") as file:
        file.seek(max_bytes)
        return bool(file.read(1))


def read_lines(path: Path, settings: FileSettings) -> Iterator[str]:
    with open_text(path, settings) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise row_too_large(f"{path}, line {number}")
            yield line


def check_size(record: Record) -> Record:
    """Refuse a row with too much text. Bytes are files, which have limits of their own."""
    if size_of(record.cells, with_files=False) > MAX_ROW_CHARACTERS:
        raise row_too_large(record.location)
    return record


def row_too_large(location: str) -> DataError:
    return DataError(f"{location}: over the limit of {MAX_ROW_CHARACTERS:,} characters.")


def size_of(value: Any, with_files: bool = True) -> int:
    """Roughly its characters and, `with_files`, the bytes of the files, pixels and samples that it holds."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict | list | tuple):
        return sum(size_of(child, with_files) for child in (value.values() if isinstance(value, dict) else value))
    if not with_files:
        return 1
    if hasattr(value, "getbands"):  # A Pillow image.
        return int(4 * value.width * value.height)
    return len(value) if isinstance(value, bytes) else int(getattr(value, "nbytes", 8))
