"""Reads relevance judgements: a table with a header, or bare lines of three columns, or of TREC's four."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from regraft.data.formats.by_suffix import READERS, read_file, wrap_read_errors
from regraft.data.formats.grids import Line, to_records
from regraft.data.records import Record, format_of, read_lines
from regraft.data.settings import FileSettings

TREC_SUFFIXES = ("txt", "qrels", "trec")
HEADERS = {3: ["query-id", "corpus-id", "score"], 4: ["query-id", "iteration", "corpus-id", "score"]}
GRADE = re.compile(r"[-+]?\d+([.,]\d+)?")


def read_qrels(path: Path, settings: FileSettings) -> Iterator[Record]:
    """A file with no header gets BEIR's column names. Columns may be separated by white space, as TREC's are."""
    if format_of(path) not in ("csv", "tsv", *TREC_SUFFIXES):
        yield from read_file(path, settings)
        return
    with wrap_read_errors(path, settings):
        head = list(islice(filter(str.strip, read_lines(path, settings)), 10))
        separator = max("\t;, ", key=lambda mark: any(_is_judgement(_split(line, mark)) for line in head))
        lines: Iterator[Line] = enumerate((_split(line, separator) for line in read_lines(path, settings)), 1)
        first_rows = [fields for line in head if (fields := _split(line, separator))][:2]
        if first_rows and all(map(_is_judgement, first_rows)):  # One alone could be a title.
            lines = chain([(0, HEADERS[len(first_rows[0])])], lines)
        elif format_of(path) in READERS and separator != " ":
            yield from read_file(path, settings)
            return
        yield from to_records(f"{path}, line", lines, settings, ragged=False)


def _split(line: str, separator: str) -> list[str]:
    if separator == " ":
        return line.split()
    fields = [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])]
    while fields and not fields[-1]:
        fields.pop()
    return fields


def _is_judgement(fields: list[str]) -> bool:
    return len(fields) in HEADERS and bool(GRADE.fullmatch(fields[-1]))
