"""Files of rows and columns (CSV, TSV, xlsx), as people save them: where the header is, and what separates cells."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.cells import Cell, ContinentalCell, is_blank
from regraft.data.records import MAX_ROW_CHARACTERS, Record, format_of, read_lines
from regraft.data.settings import FileSettings

OPENING_ROWS = 40
# The apostrophe that keeps a spreadsheet from running a text as a formula, as we write it ourselves.
ESCAPED_FORMULA = re.compile(r"\A'(?=[=+\-@\t\r])")

Line = tuple[int, list[Any] | str]  # A row's number, with its cells or what is wrong with it.


def read_separated(path: Path, settings: FileSettings) -> Iterator[Record]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)

    def unescaped(cell: str) -> str:
        return type(cell)(ESCAPED_FORMULA.sub("", cell).replace("\r\n", "\n"))

    rows = (
        (n, cells if isinstance(cells, str) else list(map(unescaped, cells)))
        for n, cells in _split_lines(path, settings)
    )
    return under_header(f"{path}, line", rows, settings, ragged=False)


def under_header(where: str, rows: Iterator[Line], settings: FileSettings, ragged: bool) -> Iterator[Record]:
    """A `ragged` file leaves blank cells off the end of a row."""
    opening = list(islice(rows, OPENING_ROWS))
    header: list[str] = []
    start = settings.header or find_header(opening)
    if not settings.header and any(count_filled(cells) for number, cells in opening if number < start):
        log.info(
            "Taking %s %d as the header, and what is above it as a title. data.header picks another.", where, start
        )
    for number, cells in chain(opening, rows):
        place = f"{where} {number}"
        if number < start:
            continue
        if isinstance(cells, str):
            yield Record(place, {}, cells)
        elif not count_filled(cells) and not len(cells) == len(header) == 1:
            continue
        elif not header:
            header = ["" if name is None else str(name) for name in cells]
            if repeated := next((name for name, count in Counter(header).items() if name.strip() and count > 1), None):
                raise DataError(f"{place}: two columns are named {repeated!r}. Rename one.")
        elif (any(header[len(cells) :]) and not ragged) or count_filled(cells[len(header) :]):
            names = f"{', '.join(header):.200}; see data.header"
            yield Record(place, {}, f"{len(cells)} cells under a header of {len(header)} ({names})")
        else:
            filled = chain((Cell(cell) if type(cell) is str else cell for cell in cells), [None] * len(header))
            yield Record(
                place, {name: cell for name, cell in zip(header, filled, strict=False) if name or not is_blank(cell)}
            )


def count_filled(cells: list[Any] | str) -> int:
    return 0 if isinstance(cells, str) else sum(not is_blank(cell) for cell in cells)


def find_header(opening: list[Line]) -> int:
    """The first row that is not a title, which is far narrower than the table or is set off by a blank row."""
    counts = [count_filled(cells) for _, cells in opening]
    width = min(max(counts, default=0), max(_usual_width([cells for _, cells in opening]), 1))
    for place, (number, cells) in enumerate(opening):
        set_off = counts[place + 1 : place + 2] == [0] and counts[place] < width - 1
        index_column = counts[place] == width - 1 and is_blank(cells[0])  # As pandas writes it, with no name.
        if counts[place] and not set_off and (counts[place] > width / 2 or index_column):
            return number
    return 1


def _usual_width(rows: list[Any]) -> int:
    widths = Counter(len(cells) for cells in rows if count_filled(cells))
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _choose_separator(opening: list[str]) -> str:
    """The one that gives the most rows of one width. A lone word above them is the header of a single column."""

    def agreement(separator: str) -> tuple[int, int]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(opening, delimiter=separator))
        width = _usual_width(rows)
        return sum(len(cells) == width for cells in rows) * (width > 1), width

    first = next((line.strip() for line in opening if line.strip()), "")
    best = max(",;\t", key=agreement)
    lone_word = re.fullmatch(r"\w+", first) and all(line.strip() for line in opening[:2])
    return "," if lone_word and agreement(best)[0] < 3 else best


def _split_lines(path: Path, settings: FileSettings) -> Iterator[Line]:
    lines = read_lines(path, settings)
    opening = list(islice(lines, OPENING_ROWS))
    if stated := opening and re.fullmatch(r"sep=(.)\s*", opening[0]):  # Excel's own way to say it.
        opening[0] = "\n"
    found = "\t" if format_of(path) == "tsv" else _choose_separator(opening[(settings.header or 1) - 1 :])
    separator = settings.separator or (stated[1] if stated else found)
    header = next((line for line in opening if separator in line), "")
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in chain(opening, lines):
            taken.append(line)
            yield line

    spaced = header.count(f"{separator} ") == header.count(separator) > 0  # Typed by hand, as in `a, b, c`.
    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=spaced, strict=True)
    tabs = header.count("\t") if separator == "\t" else 0
    while True:
        taken.clear()
        number = reader.line_num + 1
        try:
            cells = next(reader)
            # A quotation that opens in one row of an unquoted TSV and closes in a later one.
            if tabs and len(taken) > 1 and {line.count("\t") for line in taken} == {tabs}:
                raise csv.Error
            yield number, list(map(ContinentalCell, cells)) if separator == ";" else cells
        except StopIteration:
            return
        except csv.Error as error:
            # Most TSV files have no quoting, so a quotation mark in them is only text.
            for offset, line in enumerate(taken):
                cells = line.rstrip("\r\n").split("\t")
                yield number + offset, cells if separator == "\t" else f"unbalanced quotation marks ({error})"
