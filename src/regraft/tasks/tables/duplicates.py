"""Which rows of a table are twins: copies of each other, or rows that share a free text or a picture.

Twins must stay on one side of a split, or a model is scored on what it has learned by heart. But where repeats are the
nature of the data, as with three binary inputs or the title "Great!", new rows repeat old ones too, and are no twins.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from regraft.data.splits.duplicates import normalize_text
from regraft.tasks.tables.columns.inference import count_words
from regraft.tasks.tables.columns.types import Column

Row = Mapping[str, Any]

COPY_WORDS = 3  # Rows with equal inputs are copies if one input is a text of so many words.
SHARED_WORDS = 6  # A text of so many words makes twins of rows that differ in all else.
STOCK_SHARE, STOCK_ROWS = 0.1, 5  # A text or picture in more rows than both is a stock one, such as "No comment".
MEASURED_TYPES = ("number", "vector")
MEASURED_VALUES = 10  # A column of numbers with so many values is a measurement, and not a few levels.
MOST_FILLED = 0.5  # Of the possible rows. In a table that holds more of them, rows repeat by nature.
MOST_FILLED_BY_MEASUREMENTS = 0.01  # Stricter, since such twins may differ in every other column.


class Twins:
    """Fitted on a training table. Two rows of any table are twins if they have a key in common."""

    def __init__(self, inputs: Sequence[Column], targets: Sequence[Column], rows: Sequence[Row]) -> None:
        self.inputs = [column for column in inputs if not _counts_rows(column, rows)] or list(inputs)
        self.media = [column for column in inputs if column.type in ("text", "image")]
        most = max(STOCK_ROWS, STOCK_SHARE * len(rows))
        counts = Counter(value for row in rows for value in {_value(column, row) for column in self.media})
        self.stock = {value for value, count in counts.items() if count > most} | {None}
        # Inputs that repeat by nature may still come with a measured target, which only a copy repeats.
        measured = [column for column in targets if _is_measured(column, {_value(column, row) for row in rows})]
        choices = (self.inputs, [*self.inputs, *measured]) if measured else (self.inputs,)
        self.identifying = next((columns for columns in choices if _are_identifying(columns, rows)), [])
        self.measurements = _identifying_measurements(self.inputs, rows)
        # A table's only text is what its rows are about, so a short one links the few rows that share it too.
        self.rare = {value for value, count in counts.items() if count <= STOCK_ROWS and len(self.media) == 1}

    def copy_keys(self, row: Row) -> list[Hashable]:
        columns = self.inputs if self._media(row, COPY_WORDS) else self.identifying
        return [tuple(_value(column, row) for column in columns)] if columns else []

    def keys(self, row: Row) -> list[Hashable]:
        measured = tuple(_value(column, row) for column in self.measurements)
        short = [value for value in self._media(row, COPY_WORDS) if value in self.rare]
        keys = [*self.copy_keys(row), *self._media(row, SHARED_WORDS), *short]
        return [*keys, measured] if measured and None not in measured else keys

    def _media(self, row: Row, fewest_words: int) -> list[Hashable]:
        values = (_value(column, row) for column in self.media)
        return [
            value
            for value in values
            if value not in self.stock and (not isinstance(value, str) or count_words(value) >= fewest_words)
        ]


def _value(column: Column, row: Row) -> Any:
    value = row[column.name]
    if column.type == "text" and value:
        return normalize_text(value)
    return tuple(value) if isinstance(value, list) else value


def _counts_rows(column: Column, rows: Sequence[Row]) -> bool:
    """Copies differ in a running count, whatever its name."""
    if column.type != "number":
        return False
    values = {row[column.name] for row in rows} - {None}
    return len(values) == len(rows) > 1 and max(values) - min(values) == len(values) - 1


def _is_measured(column: Column, values: set[Any]) -> bool:
    return column.type in MEASURED_TYPES and len(values) >= MEASURED_VALUES


def _identifying_measurements(inputs: Sequence[Column], rows: Sequence[Row]) -> list[Column]:
    """The numbers that tell a copy which differs in its source or its timestamp. None where they could agree by chance.

    Where many rows share them, they describe something that new rows will share too, as a city's coordinates do.
    """
    values = {column.name: {_value(column, row) for row in rows} for column in inputs if column.type in MEASURED_TYPES}
    columns = [
        column
        for column in inputs
        if _is_measured(column, values.get(column.name, set())) and len(values[column.name]) < len(rows)
    ]
    distinct = {tuple(_value(column, row) for column in columns) for row in rows}
    if len(rows) > STOCK_ROWS * len(distinct) or not _are_identifying(columns, rows, MOST_FILLED_BY_MEASUREMENTS):
        return []
    return columns


def _are_identifying(columns: Sequence[Column], rows: Sequence[Row], most_filled: float = MOST_FILLED) -> bool:
    """Whether the rows fill so few of the combinations that these columns allow that a new row is likely a new one."""
    distinct = {tuple(_value(column, row) for column in columns) for row in rows}
    counts = [Counter(values) for values in zip(*distinct, strict=True)]
    is_much_repeated = len(distinct) < 20 or len(rows) >= 10 * len(distinct)
    if is_much_repeated and not any(map(_is_measured, columns, map(set, counts))):
        return False  # Such as a city and its country, whose other combinations cannot occur.
    combinations = sum(np.log(_levels(column, seen)) for column, seen in zip(columns, counts, strict=True))
    return bool(np.log(len(distinct) / most_filled) < combinations)


def _levels(column: Column, counts: Counter[Any]) -> float:
    """How many equally likely values the column has, in effect."""
    levels = counts.total() ** 2 / sum(count**2 for count in counts.values())
    if not _is_measured(column, values := set(counts) - {None}):
        return levels
    if column.type == "vector":
        return np.inf
    numbers = np.sort(list(values))  # It may also take the values between these, as finely as it is written.
    low, high = np.quantile(numbers, [0.25, 0.75])
    return max(levels, float(2 * (high - low)) / float(np.diff(numbers).min()) * levels / len(numbers))
