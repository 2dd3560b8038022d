"""Matches a table's columns to the roles of a shape, and turns its rows into that shape's examples."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.cells import BadRow, ExcludedRow, columns_named, is_blank, label_of, normal_name, number
from regraft.data.chats import BadChat
from regraft.data.column_use import ALL_OTHERS, MEDIA_COLUMN, NO_MEDIA, ColumnUsage
from regraft.data.records import Record
from regraft.data.settings import ReadingSettings
from regraft.data.sources import Table, open_tables
from regraft.data.spelling import Spelling, Spellings
from regraft.data.store import Store

# Rows of JSON may differ in their columns, so a table's shape and spelling are judged from this many.
SAMPLED_ROWS = 1000
SPELLING, TABLE = "*spelling", "*table"


@dataclass(frozen=True, eq=False)
class Shape:
    name: str
    example: Callable[..., Any]  # A NamedTuple of JSON values.
    parse: Callable[[Mapping[str, Any]], Any]  # From role to cell, with the whole row as "*", to an example.
    required: Mapping[str, tuple[str, ...]]  # Role to the column names that fill it.
    optional: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    numbered: tuple[str, ...] = ()  # Roles that take a list of cells, from columns such as `negative_1`.
    numbers: tuple[str, ...] = ()  # Roles whose cells are read as numbers before `parse` sees them.
    roles_are_columns: bool = False
    yields: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # Roles that give way where these are filled.
    unused_column_hints: Mapping[str, str] = field(default_factory=dict)
    unused_title: str = ColumnUsage.unused_title
    last_resort: bool = False  # Its columns are often beside another shape's, and then that one is meant.
    takes_documents: bool = False  # A folder of them gives its passages, as rows of `id` and `text`.
    passes_media: bool = False  # A column of pictures or sounds is only passed on, and no result should depend on it.

    @property
    def roles(self) -> dict[str, tuple[str, ...]]:
        return {**self.required, **self.optional}


class ParsedRow(NamedTuple):
    shape: Shape
    record: Record
    example: Any  # None for a bad row that is skipped.


class Reader:
    """One pass over a source, counting the rows that it skips."""

    def __init__(self, shapes: Sequence[Shape], settings: ReadingSettings, sampled: int = SAMPLED_ROWS) -> None:
        self.shapes, self.settings, self.sampled = shapes, settings, sampled
        self.skipped, self.unwanted, self.column_usage = 0, Counter[str](), ColumnUsage()
        self._first_skipped = ""
        self._chosen = _chosen_columns(shapes, settings.columns)

    def rows(self, source: Any, split: str, report: bool = True) -> Iterator[ParsedRow]:
        tables = open_tables(source, split, self.settings, any(own.takes_documents for own in self.shapes))
        yield from islice(chain.from_iterable(map(self.parse, tables)), self.settings.limit)
        if report:
            self.report()

    def parse(self, table: Table) -> Iterator[ParsedRow]:
        sample = list(islice(table.records, self.sampled))
        columns = list(dict.fromkeys(name for record in sample for name in record.cells))
        if not columns:
            broken = next((record for record in sample if record.problem), None)
            raise DataError(f"{broken.location}: {broken.problem}." if broken else f"{table.name} has no rows.")
        shape = self._choose(table.name, columns)
        spellings = Spellings([record.cells for record in sample], Spelling(self.settings.decimal, self.settings.dates))
        keys: tuple[str, ...] | None = None
        self.column_usage.shape, self.column_usage.unused_title = shape.name, shape.unused_title
        self.column_usage.record(columns, self._match(shape, columns))
        self.column_usage.note_message_keys([record.cells for record in sample])
        if self.settings.labels and "score" not in shape.numbers:
            raise DataError(f"data.labels has no effect on {shape.name}, which have no score.")
        labels = {label_of(name): score for name, score in self.settings.labels.items()}
        for record in chain(sample, table.records):
            if tuple(record.cells) != keys:
                keys = tuple(record.cells)
                roles = self._match(shape, keys, table.name)
                self.column_usage.record(keys, roles)
                suspects = self._suspects(shape, keys, roles)
                spelled = {
                    r: spellings.of(c[0])
                    for r, c in roles.items()
                    if c and (shape.roles_are_columns or r in shape.numbers)
                }
            self.column_usage.refuse_overlooked(record.cells, suspects)
            try:
                if record.problem:
                    raise BadRow(record.problem)
                cells = {role: [record.cells[name] for name in names] for role, names in roles.items()}
                single = {
                    role: found[0] if found else None for role, found in cells.items() if role not in shape.numbered
                }
                if labels:
                    if label_of(single["score"]) not in labels:
                        raise BadRow(f"the label {single['score']!r:.40} is not among those of data.labels")
                    single["score"] = labels[label_of(single["score"])]
                single |= {r: number(single[r], r, spelled[r]) for r in shape.numbers if not is_blank(single[r])}
                example = shape.parse({**cells, **single, "*": record.cells, SPELLING: spelled, TABLE: table.name})
            except ExcludedRow as reason:
                self.unwanted[str(reason)] += 1
                example = None
            except (BadRow, BadChat) as problem:
                self.reject(record.location, str(problem))
                example = None
            yield ParsedRow(shape, record, example)

    def reject(self, place: str, problem: str) -> None:
        if self.settings.bad_rows == "stop":
            raise DataError(f"{place}: {problem}. Mend the row, or set data.bad_rows=skip.")
        self.skipped += 1
        self._first_skipped = self._first_skipped or f"{place}: {problem}"

    def report(self) -> None:
        for reason, count in self.unwanted.items():
            log.warning("Left out %d rows %s.", count, reason)
        if self.skipped:
            log.warning("Skipped %d bad rows. The first was %s.", self.skipped, self._first_skipped)

    def _suspects(self, shape: Shape, columns: Sequence[str], roles: Mapping[str, list[str]]) -> dict[str, str]:
        """The unused columns that seem by their names to belong to the job, each with what to do about it."""
        if ALL_OTHERS in self.settings.unused:
            return {}
        hints = dict(shape.unused_column_hints) | (
            {} if shape.passes_media or shape.roles_are_columns else {MEDIA_COLUMN: NO_MEDIA}
        )
        accounted = {*chain(*roles.values()), *chain(*(columns_named(name, columns) for name in self.settings.unused))}
        return {
            column: hint
            for column in columns
            for pattern, hint in hints.items()
            if column not in accounted and re.fullmatch(pattern, normal_name(column))
        }

    def _match(self, shape: Shape, columns: Sequence[str], table: str | None = None) -> dict[str, list[str]]:
        """Role to columns. With `table`, a role that two columns fit is an error."""
        taken = {normal_name(name) for role in shape.roles for name in self._chosen.get(role, ())}
        matched: dict[str, list[str]] = {}
        columns = [name for name in columns if normal_name(name) not in map(normal_name, self.settings.unused)]
        for role, names in shape.roles.items():
            if role not in self._chosen and any(matched[other] for other in shape.yields.get(role, ())):
                found = []
            elif role in self._chosen:
                found = [c for name in self._chosen[role] for c in columns_named(name, columns)]
            elif shape.roles_are_columns:
                found = columns_named(role, columns)
            else:
                pattern = f"({'|'.join(re.escape(normal_name(name)) for name in names)})" + (
                    r"s?(_?\d+)?" if role in shape.numbered else ""
                )
                found = [c for c in columns if re.fullmatch(pattern, normal_name(c)) and normal_name(c) not in taken]
                found.sort(key=lambda column: (len(column), column))
            if table and len(found) > 1 and role not in shape.numbered:
                raise DataError(
                    f"{table}: the columns {' and '.join(map(repr, found))} could each be the {role}. "
                    f"Pick one with data.columns.{role}=COLUMN."
                )
            matched[role] = found
        return matched

    def _choose(self, table: str, columns: list[str]) -> Shape:
        missing = {s: [role for role in s.required if not self._match(s, columns)[role]] for s in self.shapes}
        # A shape whose roles the user named comes first, then one that fits, then the nearest.
        named = {s: len(self._chosen.keys() & s.roles.keys()) for s in self.shapes}
        rank = {s: (bool(missing[s]), -named[s], s.last_resort, len(missing[s]) - len(s.required)) for s in self.shapes}
        shape, *others = sorted(self.shapes, key=rank.__getitem__)
        listed = f"Its columns are: {', '.join(map(repr, columns)):.300}."
        for role in shape.roles:
            for name in self._chosen.get(role, ()):
                if not columns_named(name, columns):
                    raise DataError(f"{table} has no column {name!r}, which data.columns.{role} names. {listed}")
        if missing[shape]:
            role = missing[shape][0]
            known = "; ".join(f"{s.name} ({', '.join(s.required)})" for s in self.shapes)
            raise DataError(
                f"{table} has no column for {' or '.join(missing[shape])}. {listed} Expected: {known}. "
                f"Name the column with data.columns.{role}=COLUMN."
            )
        rival = next((s for s in others if rank[s][:2] == rank[shape][:2]), None)
        if rival and not (rival.required.keys() <= shape.required.keys() or rival.last_resort):
            raise DataError(f"{table} could be {shape.name} or {rival.name}. Say which with data.columns.")
        return shape


@dataclass(frozen=True)
class Examples:
    shape: Shape
    rows: Store[Any]
    skipped: int
    column_usage: ColumnUsage | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    @property
    def fingerprint(self) -> str:
        return self.rows.fingerprint


def read_examples(source: Any, shapes: Sequence[Shape], settings: ReadingSettings, split: str) -> Examples:
    reader = Reader(shapes, settings)
    rows = (row for row in reader.rows(source, split) if row.example is not None)
    first = next(rows, None)
    if first is None:
        raise DataError(
            f"No rows are left after skipping {reader.skipped + reader.unwanted.total()} bad or unwanted ones."
        )

    def examples() -> Iterator[Any]:
        for row in chain([first], rows):
            if row.shape.example is not first.shape.example:
                raise DataError(f"{row.record.location}: {row.shape.name} cannot be mixed with {first.shape.name}.")
            yield row.example

    store = Store(examples(), first.shape.example)
    return Examples(first.shape, store, reader.skipped + reader.unwanted.total(), reader.column_usage)


def _chosen_columns(shapes: Sequence[Shape], columns: Mapping[str, str | list[str]]) -> dict[str, list[str]]:
    """`data.columns` by role. A role may be given by any of its column names."""
    roles = {name: role for shape in shapes for role, names in shape.roles.items() for name in names}
    roles |= {role: role for shape in shapes for role in shape.roles}
    chosen = {}
    for key, names in columns.items():
        if key not in roles:
            nearest = difflib.get_close_matches(key, roles, n=1)
            known = ", ".join(dict.fromkeys(roles.values()))
            hint = f"Did you mean {roles[nearest[0]]}?" if nearest else f"The roles are: {known}."
            raise DataError(f"data.columns: {key!r} is not a role here. {hint}")
        chosen[roles[key]] = [names] if isinstance(names, str) else names
    return chosen
