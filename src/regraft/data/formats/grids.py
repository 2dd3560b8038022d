"""Reads CSV and TSV files as people save them, detecting the separator and the header. xlsx shares the header logic."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.cells import Cell, ContinentalCell, is_blank
from regraft.data.records import MAX_ROW_CHARACTERS, Record, format_of, read_lines
from regraft.data.settings import FileSettings

SNIFFED_ROWS = 40
# The apostrophe that our CSV writer adds, so that a spreadsheet does not run the text as a formula.
FORMULA_ESCAPE = re.compile(r"\A'(?=[=+\-@\t\r])")

Line = tuple[int, list[Any] | str]  # A line number, with the row's cells or else an error message.


def read_csv(path: Path, settings: FileSettings) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    return to_records(f"{path}, line", _split_lines(path, settings), settings, ragged=False)


def to_records(location_prefix: str, lines: Iterator[Line], settings: FileSettings, ragged: bool) -> Iterator[Record]:
    """Find the header and name each later row's cells by it. A `ragged` file omits blank cells at a row's end."""
    head = list(islice(lines, SNIFFED_ROWS))
    header: list[str] = []
    header_number = settings.header or find_header(head)
    if not settings.header and any(count_filled(cells) for number, cells in head if number < header_number):
        notice = "Taking %s %d as the header, and what is above it as a title. data.header picks another."
        log.info(notice, location_prefix, header_number)
    for number, cells in chain(head, lines):
        location = f"{location_prefix} {number}"
        if number < header_number:
            continue
        if isinstance(cells, str):
            yield Record(location, {}, cells)
        elif not count_filled(cells) and not len(cells) == len(header) == 1:  # A single column may hold an empty text.
            continue
        elif not header:
            header = ["" if name is None else str(name) for name in cells]
            if repeated := next((name for name, count in Counter(header).items() if name.strip() and count > 1), None):
                raise DataError(f"{location}: two columns are named {repeated!r}. Rename one.")
        elif (any(header[len(cells) :]) and not ragged) or count_filled(cells[len(header) :]):
            hint = f"{', '.join(header):.200}; see data.header"
            yield Record(location, {}, f"{len(cells)} cells under a header of {len(header)} ({hint})")
        else:
            padded = chain((Cell(cell) if type(cell) is str else cell for cell in cells), repeat(None))
            row = {name: cell for name, cell in zip(header, padded, strict=False) if name or not is_blank(cell)}
            yield Record(location, row)


def count_filled(cells: list[Any] | str) -> int:
    return 0 if isinstance(cells, str) else sum(not is_blank(cell) for cell in cells)


def find_header(head: list[Line]) -> int:
    """The number of the first row that is not a title. A title is much narrower than the table, or has a blank row
    after it."""
    counts = [count_filled(cells) for _, cells in head]
    width = min(max(counts, default=0), max(_commonest_width(cells for _, cells in head), 1))
    for index, (number, cells) in enumerate(head):
        is_set_off = counts[index + 1 : index + 2] == [0] and counts[index] < width - 1
        has_index_column = 0 < counts[index] == width - 1 and is_blank(cells[0])  # pandas' index has no name.
        if counts[index] and not is_set_off and (counts[index] > width / 2 or has_index_column):
            return number
    return 1


def _commonest_width(rows: Iterable[Any]) -> int:
    widths = Counter(len(cells) for cells in rows if count_filled(cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _detect_separator(head: list[str]) -> str:
    """The separator that gives the most rows of one width."""

    def even_rows_and_width(separator: str) -> tuple[int, int]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(head, delimiter=separator))
        width = _commonest_width(rows)
        return sum(len(cells) == width for cells in rows) if width > 1 else 0, width

    best = max(",;\t", key=even_rows_and_width)
    # One word directly above the rows is the header of a single column, unless several rows say otherwise.
    is_one_word = len(head) > 1 and re.fullmatch(r"\w+", head[0].strip()) and head[1].strip()
    return "," if is_one_word and even_rows_and_width(best)[0] < 3 else best


def _split_lines(path: Path, settings: FileSettings) -> Iterator[Line]:
    lines = read_lines(path, settings)
    head = list(islice(lines, SNIFFED_ROWS))
    separator = settings.separator
    if head and (declared := re.fullmatch(r"sep=(.)\s*", head[0])):  # Excel's way to name the separator.
        head[0], separator = "\n", separator or declared[1]
    if not separator:
        separator = "\t" if format_of(path) == "tsv" else _detect_separator(head[(settings.header or 1) - 1 :])
    header = next((line for line in head if separator in line), "")
    row_lines: list[str] = []  # The lines that the current row spans.

    def tracked_lines() -> Iterator[str]:
        for line in chain(head, lines):
            row_lines.append(line)
            yield line

    def as_cell(text: str) -> Cell:
        cell = (ContinentalCell if separator == ";" else Cell)(text.replace("\r\n", "\n"))
        if len(cell) < len(text):
            cell.with_crlf = text
        return cell

    def unescape(cells: list[str]) -> list[str]:
        return [as_cell(FORMULA_ESCAPE.sub("", cell)) for cell in cells]

    has_spaces = header.count(f"{separator} ") == header.count(separator) > 0  # Typed by hand, as in `a, b, c`.
    reader = csv.reader(tracked_lines(), delimiter=separator, skipinitialspace=has_spaces, strict=True)
    tab_count = header.count("\t") if separator == "\t" else 0
    while True:
        row_lines.clear()
        number = reader.line_num + 1
        try:
            cells = next(reader)
            # In an unquoted TSV, a quotation may open in one row and close in a later one.
            if tab_count and len(row_lines) > 1 and {line.count("\t") for line in row_lines} == {tab_count}:
                raise csv.Error
            yield number, unescape(cells)
        except StopIteration:
            return
        except csv.Error as error:
            # Most TSV files have no quoting, so a quotation mark in them is only text.
            for offset, line in enumerate(row_lines):
                cells = unescape(line.rstrip("\r\n").split("\t"))
                yield number + offset, cells if separator == "\t" else f"unbalanced quotation marks ({error})"
