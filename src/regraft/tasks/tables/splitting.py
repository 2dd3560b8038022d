"""Splits a table's rows into training and held-out rows, or into folds.

A cluster is a set of rows that must stay together: duplicates, and the rows of one `data.group`.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import DataError
from regraft.data.splits.duplicates import connected_components
from regraft.data.store import indices_by_key
from regraft.tasks.tables.columns.types import Binary, Category, Column
from regraft.tasks.tables.duplicates import DuplicateFinder
from regraft.tasks.tables.reading import GROUP, STRATUM, TIME

RowList = list[dict[str, Any]]
Clusters = list[list[int]]  # Of row indices.
Ints = NDArray[np.int64]
TRAINED, HELD_OUT, UNUSED = 0, 1, 2
NUM_FOLDS, MAX_STRATA, NUM_QUANTILES, MANY_GROUPS = 5, 100, 10, 2000


def find_clusters(rows: RowList, duplicates: DuplicateFinder) -> Clusters:
    """Group the rows into clusters that must stay on one side of a split.

    If shared texts chain most rows together, new rows will share them too, so only exact duplicates and groups count.
    """
    clusters = _connected_rows(rows, duplicates.keys)
    if max(map(len, clusters)) > len(rows) / 2:
        clusters = _connected_rows(rows, duplicates.exact_keys)
    return clusters if len(clusters) > 1 else _connected_rows(rows, lambda row: [])


def cluster_ids(clusters: Clusters) -> Ints:
    ids = np.zeros(sum(map(len, clusters)), np.int64)
    for index, cluster in enumerate(clusters):
        ids[cluster] = index
    return ids


def hold_out(rows: RowList, duplicates: DuplicateFinder, target: Column, fraction: float, seed: int) -> Ints:
    """Each row's side. Holds out the latest rows, random groups, or else a stratified sample."""
    random, sides = np.random.default_rng([seed, len(rows)]), np.full(len(rows), TRAINED)
    clusters = find_clusters(rows, duplicates)
    if TIME in rows[0]:
        sides[take_last(rows_by_time(rows), fraction * len(rows), contiguous=True)] = HELD_OUT
        # A late duplicate of a training row cannot be scored. It cannot be trained on either, as it is in the future.
        trained_clusters = (cluster for cluster in clusters if TRAINED in sides[cluster])
        repeats = [row for cluster in trained_clusters for row in cluster if sides[row] == HELD_OUT]
        if len(repeats) < (sides == HELD_OUT).sum():
            sides[repeats] = UNUSED
    elif GROUP in rows[0]:
        _check_several(clusters, "group")
        shuffled = [clusters[index] for index in random.permutation(len(clusters))]
        sides[take_last(shuffled, fraction * len(rows))] = HELD_OUT
    elif len(rows) >= (stride := round(1 / fraction, 9)) and len(clusters) > 1:
        # Systematic sampling: every `stride`-th cluster, in the order of size and stratum.
        ordered = sort_by_stratum(rows, clusters, target, random)
        first = random.integers(min(int(stride), len(clusters)))
        indices = (first + np.arange(len(clusters)) * stride + 1e-6).astype(int)
        sides[[row for index in indices[indices < len(clusters)] for row in ordered[index]]] = HELD_OUT
        sides[sole_examples(rows, clusters, target)] = TRAINED
    return sides


def training_folds(rows: RowList, duplicates: DuplicateFinder, target: Column, seed: int) -> Ints:
    """Each row's fold, or -1 if every fold must train on it. With data.time, each fold is a period."""
    clusters = find_clusters(rows, duplicates)
    if TIME in rows[0]:
        folds = quantile_bins(cluster_ids(rows_by_time(rows)), NUM_FOLDS)
        for cluster in clusters:
            folds[cluster] = folds[cluster].min()
    else:
        folds = stratified_folds(rows, cluster_ids(clusters), target, seed)
    return drop_empty_folds(folds, [] if GROUP in rows[0] else sole_examples(rows, clusters, target))


def drop_empty_folds(folds: Ints, always_trained: list[int]) -> Ints:
    folds[always_trained] = -1
    folds[folds >= 0] = np.unique(folds[folds >= 0], return_inverse=True)[1]
    if folds.max() < 1:
        raise DataError("These rows cannot be divided into folds, as too few of them differ. Set quality=fast.")
    return folds


def stratified_folds(rows: RowList, groups: Ints, target: Column, seed: int) -> Ints:
    """Each row's fold. `groups` has each row's cluster id."""
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    random, num_groups = np.random.default_rng([seed, len(rows)]), groups.max() + 1
    # scikit-learn needs one stratum with a row for every fold, so such a stratum is added and then dropped.
    strata = np.append(_stratum_ids(rows, target), [-1] * NUM_FOLDS)
    padding = num_groups + np.arange(NUM_FOLDS)
    shuffled, groups = np.append(random.permutation(num_groups)[groups], padding), np.append(groups, padding)
    has_many_small_groups = num_groups > MANY_GROUPS and np.bincount(groups).max() <= len(rows) / 100
    with warnings.catch_warnings(action="ignore"):  # It warns of strata that have fewer rows than there are folds.
        if num_groups < len(rows) and not has_many_small_groups:
            splits = StratifiedGroupKFold(NUM_FOLDS).split(strata, strata, shuffled)
            return cluster_ids([held_out for _, held_out in splits])[: len(rows)]
        # This is 100 times as fast, and small groups even out. Each group counts as one row of its rarest class.
        group_strata = np.full(num_groups + NUM_FOLDS, -1)
        np.maximum.at(group_strata, groups, strata)
        splitter = StratifiedKFold(NUM_FOLDS, shuffle=True, random_state=random.integers(1 << 32))
        group_folds = cluster_ids([held_out for _, held_out in splitter.split(group_strata, group_strata)])
        return group_folds[groups[: len(rows)]]


def quantile_bins(values: Any, count: int) -> Ints:
    """Each value's quantile bin. Equal values share a bin."""
    return np.asarray(np.searchsorted(np.sort(values), values) * count // len(values), np.int64)


def sort_by_stratum(rows: RowList, clusters: Clusters, target: Column, random: np.random.Generator) -> Clusters:
    """Sort the clusters: the largest first, then by class or number, and otherwise at random."""
    shuffled = (clusters[index] for index in random.permutation(len(clusters)))
    return sorted(shuffled, key=lambda cluster: (-len(cluster), _stratum(rows[cluster[0]], target)))


def _stratum(row: dict[str, Any], target: Column) -> tuple[bool, Any]:
    """A sortable key: whether the value is missing, and the number or the class."""
    value = row.get(STRATUM, row[target.name])
    is_number = target.type == "number" and STRATUM not in row
    return value is None, (value or 0) if is_number else str(value)


def _stratum_ids(rows: RowList, target: Column) -> Any:
    """Each row's stratum: a number's quantile, or a class's rank by frequency. The rarest classes share one."""
    strata = [_stratum(row, target) for row in rows]
    if target.type == "number" and STRATUM not in rows[0]:
        return quantile_bins([np.inf if is_missing else number for is_missing, number in strata], NUM_QUANTILES)
    ids = {stratum: index for index, (stratum, _) in enumerate(Counter(strata).most_common(MAX_STRATA))}
    return [ids.get(stratum, MAX_STRATA) for stratum in strata]


def take_last(clusters: Clusters, size: float, contiguous: bool = False) -> list[int]:
    """About `size` rows, in whole clusters from the end. The first cluster is never taken."""
    taken: list[int] = []
    for cluster in reversed(clusters[1:]):
        if not taken or len(taken) + len(cluster) / 2 <= size:
            taken += cluster
        elif contiguous:
            break
    return taken


def rows_by_time(rows: RowList) -> Clusters:
    rows_at = indices_by_key(row[TIME] for row in rows)
    _check_several(clusters := [rows_at[time] for time in sorted(rows_at)], "time")
    return clusters


def sole_examples(rows: RowList, clusters: Clusters, target: Column) -> list[int]:
    """The rows of each cluster that holds all the examples of some class, and so must be trained on."""
    if not isinstance(target, Category | Binary):
        return []
    classes = [{rows[row][target.name] for row in cluster} for cluster in clusters]
    counts = Counter(name for names in classes for name in names)
    sole_classes = {name for name, count in counts.items() if count == 1}
    return [row for cluster, names in zip(clusters, classes, strict=True) if names & sole_classes for row in cluster]


def _connected_rows(rows: RowList, keys_of: Callable[[Any], list[Hashable]]) -> Clusters:
    # A row with no group is linked by its index, which no other row has.
    groups = [index if row.get(GROUP) is None else (GROUP, row[GROUP]) for index, row in enumerate(rows)]
    components = connected_components([*keys_of(row), group] for row, group in zip(rows, groups, strict=True))
    return list(indices_by_key(components.tolist()).values())


def _check_several(clusters: Clusters, setting: str) -> None:
    if len(clusters) < 2:
        raise DataError(f"Too few rows differ in data.{setting} to hold some out, or to make folds too.")
