"""Reads a table's records, and parses them into rows of typed values."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from statistics import fmean
from typing import Any

import xxhash

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.cells import BadRow, ExcludedRow, columns_named, is_blank, label_of, number, timestamp
from regraft.data.column_use import ColumnUsage
from regraft.data.media.chats import FOLDER
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.reader import SPELLING, Reader, Shape
from regraft.data.sources import Table, open_tables
from regraft.data.spelling import Spelling, dates_in, zone_of
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.types import Column, label

# Reserved keys in a row's dict, beside the column names.
GROUP, TIME, STRATUM, WEIGHT = "*group", "*time", "*stratum", "*weight"
SPLITS = {
    **dict.fromkeys(("train", "training", "0"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "1"), "validation"),
    **dict.fromkeys(("test", "2"), "test"),
}


@dataclass(frozen=True)
class Rows:
    values: list[dict[str, Any]]
    skipped: int = 0
    schema: Schema | None = None  # Set for training rows, on which it was fitted.
    column_usage: ColumnUsage | None = None
    read_at: float = 0.0  # By `time.monotonic`, for a time limit.
    duplicate_keys: Callable[[Any], list[Hashable]] | None = None  # Duplicate rows have a key in common.
    groups: Any = None  # For each held-out row, its cluster id: duplicates and the rows of a group share one.
    folds: Any = None  # Each row's fold id: for the ensemble if training rows, for calibration if held out.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for row in self.values:
            digest.update(json.dumps(row, default=lambda media: media.digest).encode())
        return digest.hexdigest()


class RawTable:
    """All the records of a source, in memory, since a column's type depends on all its cells."""

    def __init__(self, source: Any, settings: ReadingSettings, split: str) -> None:
        self.settings, self.split, self.files, rows_left = settings, split, [], settings.limit
        for table in open_tables(source, split, settings):
            if rows_left == 0:
                continue
            records = table.take(rows_left)
            self.files.append((table.name, records))
            if rows_left:
                rows_left -= len(records)
        self.name = self.files[0][0]
        self.folder = Table(self.name, iter(())).folder
        self.records = [record for _, records in self.files for record in records]
        self.columns = list(dict.fromkeys(name for record in self.files[0][1] for name in record.cells))
        self.split_column = self._find_split_column()

    def cells(self, name: str) -> list[Any]:
        return [record.cells.get(name) for record in self.records]

    def read(self, shape: Shape) -> tuple[Rows, dict[str, list[dict[str, Any]]]]:
        """All the rows, and the rows by split. Without a split column, all are `train`."""
        reader, values = Reader([shape], self.settings, sample_size=len(self.records)), []
        by_split: dict[str, list[dict[str, Any]]] = {split: [] for split in SPLITS.values()}
        for name, records in self.files:
            for row in reader.parse(Table(name, iter(records))):
                split = SPLITS.get(label_of(row.record.cells.get(self.split_column))) if self.split_column else "train"
                if row.example and split is None:
                    reader.reject(row.record.location, f"{self.split_column} must be train, validation or test")
                elif row.example and split:
                    values.append(row.example)
                    by_split[split].append(row.example)
        reader.report()
        reader.column_usage.record([], {"split": [self.split_column] if self.split_column else []})
        return Rows(values, reader.skipped, None, reader.column_usage), by_split

    def rows_to_evaluate(self, shape: Shape, preferred: str) -> Rows:
        rows, by_split = self.read(shape)
        split = next((name for name in (preferred, "validation", "test") if by_split[name]), "train")
        if len(by_split[split]) < len(rows):
            log.info("Evaluating the %d rows whose %s is %s.", len(by_split[split]), self.split_column, split)
        return Rows(by_split[split], rows.skipped)

    def check_zones(self, name: str) -> None:
        """Refuse times that cannot be ordered: all must have a known offset from UTC, or all be in one zone."""
        zones = ((zone_of(cell), cell) for cell in self.cells(name) if not is_blank(cell))
        examples = {"known" if isinstance(zone, timedelta) else zone: cell for zone, cell in zones}
        if len(examples) > 1:
            first, second, *_ = map(str, examples.values())
            raise DataError(
                f"data.time: {name!r} has {first!r} and {second!r}, whose zones cannot be compared. "
                "Give each time an offset from UTC, or none."
            )

    def _find_split_column(self) -> str | None:
        if name := getattr(self.settings, "split", None):
            if not (matches := columns_named(name, self.columns)) and self.split == "train":
                raise DataError(f"{self.name} has no column {name!r}, which data.split names.")
            return next(iter(matches), None)
        for name in columns_named("split", self.columns):
            is_split = [label_of(cell) in SPLITS for cell in self.cells(name) if not is_blank(cell)]
            if is_split and fmean(is_split) > 0.9:
                return name
        return None


def table_shape(
    columns: Sequence[Column], roles: Mapping[str, str] | None = None, required: Sequence[str] = ()
) -> Shape:
    """A table's shape. `roles` maps GROUP and the like to columns. Rows lacking a `required` column are left out."""
    roles = roles or {}

    def parse(row: Mapping[str, Any]) -> dict[str, Any]:
        spellings, folder = row[SPELLING], row[FOLDER]
        values = {column.name: column.read(row[column.name], spellings.get(column.name), folder) for column in columns}
        for key, name in roles.items():
            values[key] = _parse_role(key, row[name], repr(name), spellings.get(name, Spelling()))
            if key == TIME and isinstance(offset := zone_of(row[name]), timedelta):
                values[key] -= offset.total_seconds()
        if missing := next((name for name in required if values[name] is None), None):
            raise ExcludedRow(f"that have no {missing!r}")
        return values

    names = [*(column.name for column in columns), *roles.values()]
    return Shape("the model's columns", dict, parse, {name: (name,) for name in names}, roles_are_columns=True)


def display_row(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in (GROUP, TIME, STRATUM, WEIGHT)}


def _parse_role(key: str, cell: Any, name: str, spelling: Spelling) -> Any:
    if key in (GROUP, STRATUM):
        return None if is_blank(cell) else label(cell)
    if key == TIME and dates_in(cell):
        return (timestamp(cell, name, spelling) - datetime.min).total_seconds()
    value = number(cell, name, spelling)
    if key == WEIGHT and value <= 0:
        raise BadRow(f"the weight {name} must not be negative") if value else ExcludedRow("whose weight is 0")
    return value


def labelled_rows(rows: Rows, targets: list[str], table: str) -> Rows:
    labelled = [row for row in rows.values if any(row[name] is not None for name in targets)]
    if not labelled:
        raise DataError(f"{table} has no row with a value for {' or '.join(map(repr, targets))}.")
    if len(labelled) < len(rows):
        log.warning("Left out %d rows that have no target.", len(rows) - len(labelled))
    return Rows(labelled, rows.skipped + len(rows) - len(labelled))
