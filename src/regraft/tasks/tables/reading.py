"""A table for `task=tabular`: its rows as values of typed columns, and which of them are for what."""

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

import xxhash

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.cells import BadRow, ExcludedRow, columns_named, is_blank, number, timestamp
from regraft.data.column_use import ColumnUsage
from regraft.data.records import Record
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.reader import SPELLING, TABLE, Reader, Shape
from regraft.data.sources import Table, open_tables
from regraft.data.spelling import Spelling, dates_in, zone_of
from regraft.tasks.tables.columns.images import Picture
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.types import label

# What a row holds besides its columns' values.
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
    schema: Schema | None = None  # Fitted on them, if they are training rows.
    column_usage: ColumnUsage | None = None
    read_at: float = 0.0  # By `time.monotonic`, for a time limit.
    twin_keys: Callable[[Any], list[Hashable]] | None = None  # Of a row. Twins have a key in common.
    groups: Any = None  # For each held-out row, a number that it shares with its twins and its group.
    folds: Any = None  # For each row: the ensemble's fold, or that in which held-out rows are calibrated.

    def __len__(self) -> int:
        return len(self.values)

    @property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for row in self.values:
            digest.update(json.dumps(row, default=lambda picture: picture.digest).encode())
        return digest.hexdigest()


class RawTable:
    """All the records of a source, in memory, since a column's type depends on all its cells."""

    def __init__(self, source: Any, settings: ReadingSettings, split: str) -> None:
        self.settings, self.purpose, self.files, room = settings, split, [], settings.limit
        for table in open_tables(source, split, settings):
            if room != 0:
                records = list(islice(table.records, room))
                if not any(record.cells for record in records):
                    raise DataError(
                        f"{records[0].location}: {records[0].problem}." if records else f"{table.name} has no rows."
                    )
                self.files.append((table.name, records))
                room = room and room - len(records)
        self.name = self.files[0][0]
        self.records: list[Record] = [record for _, records in self.files for record in records]
        self.columns = list(dict.fromkeys(name for _, records in self.files[:1] for r in records for name in r.cells))
        self.split_column = self._find_split_column()

    def cells(self, name: str) -> list[Any]:
        return [record.cells.get(name) for record in self.records]

    def read(self, shape: Shape) -> tuple[Rows, list[str]]:
        """The rows, and the split of each. Without a split column, all are `train`."""
        reader, values, splits = Reader([shape], self.settings, sample_size=len(self.records)), [], []
        for name, records in self.files:
            for row in reader.parse(Table(name, iter(records))):
                split = self._split_of(row.record.cells) if self.split_column else "train"
                if row.example and split is None:
                    reader.reject(row.record.location, f"{self.split_column} must be train, validation or test")
                elif row.example and split:
                    values.append(row.example)
                    splits.append(split)
        reader.report()
        reader.column_usage.record([], {"split": [self.split_column] if self.split_column else []})
        return Rows(values, reader.skipped, None, reader.column_usage), splits

    def _split_of(self, cells: Mapping[str, Any], column: str | None = None) -> str | None:
        return SPLITS.get(str(cells.get(column or str(self.split_column))).strip().lower().removesuffix(".0"))

    def _find_split_column(self) -> str | None:
        if named := getattr(self.settings, "split", None):
            if not (found := columns_named(named, self.columns)) and self.purpose == "train":
                raise DataError(f"{self.name} has no column {named!r}, which data.split names.")
            return next(iter(found), None)
        for name in columns_named("split", self.columns):
            known = [self._split_of(r.cells, name) is not None for r in self.records if not is_blank(r.cells.get(name))]
            if known and fmean(known) > 0.9:
                return name
        return None


def table_shape(columns: Sequence[Any], roles: Mapping[str, str] | None = None, needed: Sequence[str] = ()) -> Shape:
    """Of columns that each have a `name`, and `read` a cell. A row is left out if it lacks one that is `needed`."""
    roles, folder = roles or {}, cache(folder_of)

    def parse(row: Mapping[str, Any]) -> dict[str, Any]:
        values = {c.name: c.read(row[c.name], row[SPELLING].get(c.name), folder(row[TABLE])) for c in columns}
        for key, name in roles.items():
            values[key] = _in_role(key, row[name], repr(name), row[SPELLING].get(name, Spelling()))
            if key == TIME and isinstance(offset := zone_of(row[name]), timedelta):
                values[key] -= offset.total_seconds()
        if lacking := next((name for name in needed if values[name] is None), None):
            raise ExcludedRow(f"that have no {lacking!r}")
        return values

    names = [*(column.name for column in columns), *roles.values()]
    return Shape("the model's columns", dict, parse, {name: (name,) for name in names}, roles_are_columns=True)


def check_zones(name: str, cells: Sequence[Any]) -> None:
    """Times can be put in order if all have a known offset from UTC, or if all are in one zone."""
    examples = {"known" if isinstance(zone := zone_of(c), timedelta) else zone: c for c in cells if not is_blank(c)}
    if len(examples) > 1:
        first, second, *_ = map(str, examples.values())
        raise DataError(
            f"data.time: {name!r} has {first!r} and {second!r}, whose zones cannot be compared. "
            "Give each time an offset from UTC, or none."
        )


def folder_of(table: str) -> Path:
    """Where the paths in a table begin: at its file, or at the working folder if it has none."""
    path = Path(table).expanduser()
    return path.parent if path.is_file() else path if path.is_dir() else Path()


def readable(row: Mapping[str, Any]) -> dict[str, Any]:
    shown = {name: own for name, own in row.items() if name not in (GROUP, TIME, STRATUM, WEIGHT)}
    return {name: str(own) if isinstance(own, Picture) else own for name, own in shown.items()}


def _in_role(key: str, cell: Any, name: str, spelling: Spelling) -> Any:
    if key in (GROUP, STRATUM):
        return None if is_blank(cell) else label(cell)
    if key == TIME and dates_in(cell):
        return (timestamp(cell, name, spelling) - datetime.min).total_seconds()
    value = number(cell, name, spelling)
    if key == WEIGHT and value <= 0:
        raise BadRow(f"the weight {name} must not be negative") if value else ExcludedRow("whose weight is 0")
    return value


def of_split(rows: Rows, splits: list[str], wanted: str) -> list[dict[str, Any]]:
    return [row for row, split in zip(rows.values, splits, strict=True) if split == wanted]


def rows_to_evaluate(table: RawTable, shape: Shape, preferred: str) -> Rows:
    rows, splits = table.read(shape)
    chosen = next((split for split in (preferred, "validation", "test") if split in splits), "train")
    if len(set(splits)) > 1:
        log.info("Evaluating the %d rows whose %s is %s.", splits.count(chosen), table.split_column, chosen)
    return Rows(of_split(rows, splits, chosen), rows.skipped)


def with_targets(rows: Rows, targets: list[str], table: str) -> Rows:
    kept = [row for row in rows.values if any(row[name] is not None for name in targets)]
    if not kept:
        raise DataError(f"{table} has no row with a value for {' or '.join(map(repr, targets))}.")
    if len(kept) < len(rows):
        log.warning("Left out %d rows that have no target.", len(rows) - len(kept))
    return Rows(kept, rows.skipped + len(rows) - len(kept))
