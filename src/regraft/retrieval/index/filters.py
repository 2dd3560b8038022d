"""Filters on a corpus's columns: what is stored for each cell, and the SQL that a `where` becomes.

No text of a user's is ever put in SQL. A cell is stored as hashes of its column and its value, in `facets`, and a
column of numbers or dates also as floats, under a hashed name. So any column may come or go between updates.
"""

import calendar
import math
import re
import unicodedata
from array import array
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import islice
from typing import Any

import xxhash
import yaml

from regraft.core.errors import SettingsError
from regraft.data import cells
from regraft.data.cells import BadRow
from regraft.data.spelling import Spelling, Spellings, dates_in, numbers_in, zone_of
from regraft.retrieval.index.manifest import Column

Where = str | Mapping[str, Any] | None  # A text is YAML, as the command gets it.
MAX_VALUES, MAX_SPELLINGS, MAX_EXACT, DAY = 10_000, 100_000, 2**53, 86_400.0
MAX_DATES = 400  # Any further ones must be spelled as their cells are.
EPOCH = datetime(1970, 1, 1)
NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?")
USAGE = "where maps a column to a value, a list of values or {min, max}, as in where='{year: {min: 2020}}'"


def leaves(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each cell with its column's name. An object's keys are columns too, such as `metadata.year`."""
    for name, cell in row.items():
        if isinstance(cell := cells.parse_collection(cell, nested=True), dict):
            yield from leaves(cell, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", cell


def facets(name: str, cell: Any) -> list[str]:
    """What a filter finds this cell by. A list is found by each of its entries."""
    entries = (entry for entry in cells.ensure_list(cell) if not cells.is_blank(entry))
    return [_facet(name, form) for entry in entries for form in _forms(entry, as_cell=True)]


def _forms(value: Any, as_cell: bool) -> list[str]:
    """A cell matches a value if they share a form.

    Two texts must be the same text, which keeps codes such as 1.1 and 1.10 apart. If either is a number, they are
    compared as numbers, since a CSV and a command line have only texts. `_one_of` adds the other spellings of amounts.
    """
    if isinstance(value, datetime) and value.time() == time():  # A spreadsheet's date.
        value = value.date()
    text = unicodedata.normalize("NFC", str(value).strip())
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = _plain_number(text)
        return [f"stored {number}", f"number {number}"] if as_cell else [f"number {number}"]
    if text.lower() in ("true", "false"):
        return _forms(int(text.lower() == "true"), as_cell)
    if NUMBER.fullmatch(text):  # pandas writes 2024.0 in a column with blanks.
        return [f"text {text.removesuffix('.0')}", f"{'number' if as_cell else 'stored'} {_plain_number(text)}"]
    return [f"text {text}"]


def _plain_number(text: str) -> str:
    digits = f"{Decimal(text):f}"
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _facet(name: str, form: str) -> str:
    return _digest(f"{name}\0{form}")


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode(errors="replace"))


def order_field(name: str) -> str:
    """The table's field that holds a column's numbers, or its dates in seconds."""
    return f"order_{_digest(name)}"


class ColumnReader:
    """Sees each row's cells, and reads the columns of numbers or dates. A cell with no digit, such as n/a, is blank."""

    def __init__(self, sample: Sequence[Mapping[str, Any]], spelling: Spelling) -> None:
        self._spellings = Spellings([dict(leaves(row)) for row in sample], spelling)
        self._rows = 0
        self._unordered: set[str] = set()
        self._values: dict[str, array[float]] = {}
        self._spelled: dict[tuple[str, float], str] = {}
        self.columns: dict[str, Column] = {}

    def add(self, row: Mapping[str, Any], location: str) -> None:
        for name, cell in leaves(row):
            column = self.columns.get(name) or self.columns.setdefault(name, Column())
            if name in self._unordered or cells.is_blank(cell) or not re.search(r"\d", str(cell)):
                continue
            if column.order is None:
                is_number = isinstance(cell, int | float | Decimal) or (isinstance(cell, str) and numbers_in(cell))
                column.order = "number" if is_number else "date" if dates_in(cell) else None
            try:
                value = _ordered(cell, name, column, self._spellings.of(name))
            except BadRow as problem:
                self.columns[name] = Column(problem=f"{location}: {problem}" if column.order else None)
                self._unordered.add(name)
                self._values.pop(name, None)
            else:
                if isinstance(cell, str) and len(self._spelled) < MAX_SPELLINGS:
                    text = cell.strip().removesuffix(".0")
                    column.is_code |= (
                        text.replace(".", "").isdigit() and self._spelled.setdefault((name, value), text) != text
                    )
                values = self._values.setdefault(name, array("d"))
                values.extend([math.nan] * (self._rows - len(values)) + [value])
        self._rows += 1

    @property
    def fields(self) -> list[str]:
        return list(map(order_field, self._values))

    def ordered_values(self, row: int) -> dict[str, float]:
        """The row's numbers and dates, by their fields."""
        present = ((name, values[row]) for name, values in self._values.items() if row < len(values))
        return {order_field(name): value for name, value in present if not math.isnan(value)}


def _ordered(value: Any, role: str, column: Column, spelling: Spelling = cells.UNKNOWN) -> float:
    if column.order is None:
        raise BadRow(f"{role} is neither a number nor a date")
    if column.order == "number":
        if abs(number := cells.number(value, role, spelling)) > MAX_EXACT and str(value).strip().lstrip("-").isdigit():
            raise BadRow(f"{role} is {value}, which has too many digits to be compared exactly")
        return number
    offset = zone if isinstance(zone := zone_of(value), timedelta) else timedelta()
    return (cells.timestamp(value, role, spelling) - offset - EPOCH).total_seconds()


def to_sql(where: Where, columns: Mapping[str, Column]) -> str | None:
    """The condition that rows must meet, or None if there is none."""
    if isinstance(where, str):
        try:
            where = yaml.load(where, yaml.BaseLoader) or where  # Values stay texts: NO is Norway, and not false.
        except (yaml.YAMLError, RecursionError):
            raise SettingsError(f"{USAGE}.") from None
        where = {} if where == "{}" else where
    if not isinstance(where, Mapping | None):
        raise SettingsError(f"{USAGE}.")
    conditions = [
        f"({condition})" for name, wanted in (where or {}).items() for condition in _on(name, wanted, columns)
    ]
    return " AND ".join(conditions) or None


def _on(name: str, wanted: Any, columns: Mapping[str, Column]) -> Iterator[str]:
    if name not in columns:
        if not (isinstance(wanted, Mapping) and wanted and any(known.startswith(f"{name}.") for known in columns)):
            raise SettingsError(f"where names {name!r:.80}, which is no column. There are: {', '.join(columns):.500}.")
        for key, inner in wanted.items():
            yield from _on(f"{name}.{key}", inner, columns)
    elif isinstance(wanted, Mapping):
        yield _range(name, wanted, columns[name])
    else:
        yield _one_of(name, list(wanted) if isinstance(wanted, list | tuple | set) else [wanted], columns[name])


def _one_of(name: str, values: list[Any], column: Column) -> str:
    if len(values) > MAX_VALUES:
        raise SettingsError(f"where has over {MAX_VALUES:,} values for {name}.")
    values = [cells.to_python(value) for value in values]
    for value in values:
        if cells.is_blank(value) or not isinstance(value, str | int | float | Decimal | date):
            raise SettingsError(f"where has {value!r:.60} for {name}. A value is a text, a number or a date.")
    hashes = ", ".join(f"'{_facet(name, form)}'" for value in values for form in _forms(value, as_cell=False))
    conditions = [f"array_has_any(facets, [{hashes}])"] if values else ["false"]
    # A number or a date also finds the cells that spell it in another way, such as $12.00 or 31.12.2024.
    if column.order == "number" and not column.is_code:
        readings = (set(numbers_in(str(value)).values()) for value in values)
        if numbers := [repr(min(found)) for found in readings if len(found) == 1 and abs(min(found)) < MAX_EXACT]:
            conditions.append(f"{order_field(name)} IN ({', '.join(numbers)})")
    elif column.order == "date":
        dates = (value for value in values if len(set(dates_in(value).values())) == 1)
        conditions += (f"({_range(name, {'min': day, 'max': day}, column)})" for day in islice(dates, MAX_DATES))
    return " OR ".join(conditions)


def _range(name: str, bounds: Mapping[str, Any], column: Column) -> str:
    if not bounds or bounds.keys() - {"min", "max"}:
        raise SettingsError(f"{USAGE}.")
    if column.order is None:
        reason = column.problem or "it has no numbers or dates"
        raise SettingsError(f"where cannot take a range of {name}: {reason}.")
    conditions = []
    for side, bound in bounds.items():
        try:
            value = _ordered(bound, f"the {side} of {name}", column)
        except BadRow as problem:
            raise SettingsError(f"where has a bad range: {str(problem).partition(';')[0]}.") from None
        if side == "max" and column.order == "date" and ":" not in str(bound):  # The whole of that day or month.
            days = _days_in_month(value) if re.fullmatch(r"\d{4}-\d\d", str(bound)) else 1
            conditions.append(f"{order_field(name)} < {value + days * DAY!r}")
        else:
            conditions.append(f"{order_field(name)} {'>=' if side == 'min' else '<='} {value!r}")
    return " AND ".join(conditions)


def _days_in_month(seconds: float) -> int:
    first = EPOCH + timedelta(seconds=seconds)
    return calendar.monthrange(first.year, first.month)[1]
