"""Divides a table's rows: some to hold out, or into folds. Groups stay whole, and time runs one way."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.errors import DataError
from regraft.tables.columns.types import Binary, Category, Column
from regraft.tables.reading import GROUP, STRATUM, TIME

Values = list[dict[str, Any]]


def hold_out(rows: Values, target: Column, share: float, seed: int) -> tuple[Values, Values]:
    """The rows to train on, and a `share` to evaluate on: the latest, or else one that follows the target."""
    random = np.random.default_rng([seed, len(rows)])
    if GROUP in rows[0] or TIME in rows[0]:
        units, chosen = _units(rows, random), set[int]()
        for unit in reversed(units[1:]):
            if not chosen or len(chosen) + len(unit) / 2 <= share * len(rows):
                chosen.update(unit)
            elif TIME in rows[0]:
                break
    else:
        order, stride = _stratified(rows, target, random), 1 / share
        places = (random.integers(int(stride)) + np.arange(len(rows)) * stride + 1e-6).astype(int)
        chosen = {order[place] for place in places if place < len(rows) >= stride} - _lone(rows, target)
    return [row for i, row in enumerate(rows) if i not in chosen], [rows[i] for i in sorted(chosen)]


def folds(rows: Values, target: Column, count: int, seed: int) -> NDArray[np.int64]:
    """Each row's fold, of at most `count`. A row that every fold must train on has -1."""
    random, found = np.random.default_rng([seed, len(rows)]), np.zeros(len(rows), np.int64)
    if TIME in rows[0]:
        done = 0
        for unit in _units(rows, random):
            found[unit], done = done * count // len(rows), done + len(unit)
    elif GROUP in rows[0]:
        sizes = np.zeros(count)
        for unit in sorted(_units(rows, random), key=len, reverse=True):
            found[unit] = fold = sizes.argmin()
            sizes[fold] += len(unit)
    else:
        found[_stratified(rows, target, random)] = np.arange(len(rows)) % count
    lone = np.isin(np.arange(len(rows)), list(_lone(rows, target)))
    found[~lone], found[lone] = np.unique(found[~lone], return_inverse=True)[1], -1
    if found.max() < 1:
        raise DataError(
            "These rows cannot be divided into folds, as too few differ in group or time. Set quality=fast."
        )
    return found


def _units(rows: Values, random: np.random.Generator) -> list[list[int]]:
    """Rows that stay together: those of one time, in its order, or those of one group, shuffled."""
    together = defaultdict(list)
    for place, row in enumerate(rows):
        key = row.get(GROUP, row.get(TIME))
        together[(place,) if key is None else key].append(place)
    units = list(together.values())
    if len(units) < 2:
        key = "group" if GROUP in rows[0] else "time"
        raise DataError(f"Too few rows differ in data.{key} to hold some out, or for quality=best to make folds too.")
    if TIME in rows[0]:
        return sorted(units, key=lambda unit: rows[unit[0]][TIME])
    return [units[place] for place in random.permutation(len(units))]


def _stratified(rows: Values, target: Column, random: np.random.Generator) -> list[int]:
    def stratum(place: int) -> tuple[bool, Any]:
        value = rows[place].get(STRATUM, rows[place][target.name])
        return value is None, (value or 0) if target.type == "number" and STRATUM not in rows[0] else str(value)

    return sorted(random.permutation(len(rows)).tolist(), key=stratum)


def _lone(rows: Values, target: Column) -> set[int]:
    """A class's only row must be trained on."""
    if not isinstance(target, Category | Binary):
        return set()
    counts = Counter(row[target.name] for row in rows)
    return {place for place, row in enumerate(rows) if counts[row[target.name]] == 1}
