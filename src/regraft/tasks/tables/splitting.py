"""Divides a table's rows: some to hold out, or into folds. Twins and groups stay whole, and time runs one way."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.cluster.hierarchy import DisjointSet

from regraft.core.errors import DataError
from regraft.tasks.tables.columns.types import Binary, Category, Column
from regraft.tasks.tables.duplicates import Twins
from regraft.tasks.tables.reading import GROUP, STRATUM, TIME

Values = list[dict[str, Any]]
Units = list[list[int]]  # The places of rows that stay together.
TRAINED, HELD_OUT, UNUSED = 0, 1, 2


def units_of(rows: Values, twins: Twins) -> Units:
    """Shared texts can chain most rows together, as when each of a few documents is paired with many others.

    New rows then share them too, so only copies and groups are kept together.
    """
    units = _linked(rows, twins.keys)
    if max(map(len, units)) > len(rows) / 2:
        units = _linked(rows, twins.copy_keys)
    return units if len(units) > 1 else _linked(rows, lambda row: [])


def unit_numbers(units: Units) -> NDArray[np.int64]:
    numbers = np.zeros(sum(map(len, units)), np.int64)
    for number, unit in enumerate(units):
        numbers[unit] = number
    return numbers


def hold_out(rows: Values, twins: Twins, target: Column, share: float, seed: int) -> NDArray[np.int64]:
    """Each row's side. A `share` is held out: the latest, or else one that follows the target."""
    random, sides = np.random.default_rng([seed, len(rows)]), np.full(len(rows), TRAINED)
    units = units_of(rows, twins)
    if TIME in rows[0]:
        sides[last_of(by_time(rows), share * len(rows), adjoining=True)] = HELD_OUT
        # A late twin of an earlier row can be neither scored nor, being of the future, trained on.
        repeats = [place for unit in units if TRAINED in sides[unit] for place in unit if sides[place] == HELD_OUT]
        if len(repeats) < (sides == HELD_OUT).sum():
            sides[repeats] = UNUSED
    elif GROUP in rows[0]:
        _check_several(units, "group")
        sides[last_of([units[place] for place in random.permutation(len(units))], share * len(rows))] = HELD_OUT
    elif len(rows) >= (stride := round(1 / share, 9)) and len(units) > 1:
        ordered = stratified(rows, units, target, random)
        first = random.integers(min(int(stride), len(units)))
        places = (first + np.arange(len(units)) * stride + 1e-6).astype(int)
        sides[[row for place in places[places < len(units)] for row in ordered[place]]] = HELD_OUT
        sides[sole_examples(rows, units, target)] = TRAINED
    return sides


def folds(rows: Values, twins: Twins, target: Column, count: int, seed: int) -> NDArray[np.int64]:
    """Each row's fold, of at most `count`. A row that every fold must train on has -1."""
    random, found = np.random.default_rng([seed, len(rows)]), np.zeros(len(rows), np.int64)
    units = units_of(rows, twins)
    if TIME in rows[0]:
        found = stretches(by_time(rows), count)
        for unit in units:
            found[unit] = found[unit].min()
    else:
        found = dealt(stratified(rows, units, target, random), count)
    return renumbered(found, [] if GROUP in rows[0] else sole_examples(rows, units, target))


def renumbered(found: NDArray[np.int64], always_trained: Sequence[int]) -> NDArray[np.int64]:
    in_folds = ~np.isin(np.arange(len(found)), always_trained)
    found[in_folds], found[~in_folds] = np.unique(found[in_folds], return_inverse=True)[1], -1
    if found.max() < 1:
        raise DataError("These rows cannot be divided into folds, as too few of them differ. Set quality=fast.")
    return found


def dealt(units: Units, count: int) -> NDArray[np.int64]:
    """Each unit in turn goes to the fold with the fewest rows."""
    found, sizes = np.zeros(sum(map(len, units)), np.int64), [0] * count
    for unit in units:
        found[unit] = fold = sizes.index(min(sizes))
        sizes[fold] += len(unit)
    return found


def stretches(units: Units, count: int) -> NDArray[np.int64]:
    found, done = np.zeros(sum(map(len, units)), np.int64), 0
    for unit in units:
        found[unit], done = done * count // len(found), done + len(unit)
    return found


def last_of(units: Units, size: float, adjoining: bool = False) -> list[int]:
    """About `size` rows, in whole units from the end. The first unit is never among them."""
    chosen: list[int] = []
    for unit in reversed(units[1:]):
        if not chosen or len(chosen) + len(unit) / 2 <= size:
            chosen += unit
        elif adjoining:
            break
    return chosen


def by_time(rows: Values) -> Units:
    at = defaultdict(list)
    for place, row in enumerate(rows):
        at[row[TIME]].append(place)
    _check_several(units := [at[time] for time in sorted(at)], "time")
    return units


def stratified(rows: Values, units: Units, target: Column, random: np.random.Generator) -> Units:
    """The largest first; those of one size by their class or number; and otherwise shuffled."""

    def stratum(unit: list[int]) -> tuple[int, bool, Any]:
        value = rows[unit[0]].get(STRATUM, rows[unit[0]][target.name])
        is_number = target.type == "number" and STRATUM not in rows[0]
        return -len(unit), value is None, (value or 0) if is_number else str(value)

    return sorted((units[place] for place in random.permutation(len(units))), key=stratum)


def sole_examples(rows: Values, units: Units, target: Column) -> list[int]:
    """The rows of units that hold all of a class, which must be trained on."""
    if not isinstance(target, Category | Binary):
        return []
    classes = [{rows[place][target.name] for place in unit} for unit in units]
    counts = Counter(name for names in classes for name in names)
    sole = (unit for unit, names in zip(units, classes, strict=True) if any(counts[name] == 1 for name in names))
    return [place for unit in sole for place in unit]


def _linked(rows: Values, keys_of: Callable[[Any], list[Hashable]]) -> Units:
    linked, first_with = DisjointSet(range(len(rows))), dict[Hashable, int]()
    for place, row in enumerate(rows):
        group = [] if row.get(GROUP) is None else [(GROUP, row[GROUP])]
        for key in (*keys_of(row), *group):
            if (first := first_with.setdefault(key, place)) != place:
                linked.merge(first, place)
    units = defaultdict(list)
    for place in range(len(rows)):
        units[linked[place]].append(place)
    return list(units.values())


def _check_several(units: Units, setting: str) -> None:
    if len(units) < 2:
        raise DataError(
            f"Too few rows differ in data.{setting} to hold some out, or for quality=best to make folds too."
        )
