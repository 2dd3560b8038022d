"""Holds out a fraction of the training rows, so that no held-out row has a twin in any training set."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.shapes.reader import Examples
from regraft.data.splits.duplicates import Groups, groupings
from regraft.data.splits.stored import Splits

Mask = NDArray[np.bool_]


def hold_out(
    sets: Mapping[str, Any], targets: Sequence[str], share: float, seed: int, splits: Splits, split_name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What is left of every set, and the rows held out of each of the `targets`.

    A set that is no target loses the twins of the held-out rows.
    """
    if any(len(sets[name]) < 2 for name in targets):
        raise DataError(f"data.eval={share} needs at least two training rows, to hold one out.")
    chosen = cache(partial(_choose, sets, targets, share, seed))
    training, held_out = {}, {}
    for name, data in sets.items():
        is_out = splits.get(f"eval/{split_name}/{name}", data, partial(lambda key: chosen()[key], name)) > 0
        training[name] = _take(data, ~is_out) if is_out.any() else data
        if name in targets:
            log.info("Holding out %d of %d rows to evaluate on.", is_out.sum(), len(data))
            held_out[name] = _take(data, is_out, skipped=0)
        elif is_out.any():
            log.warning("Left out %d rows of data.train.%s, which are twins of held-out rows.", is_out.sum(), name)
    return training, held_out


def _choose(sets: Mapping[str, Any], targets: Sequence[str], share: float, seed: int) -> dict[str, Mask]:
    """By the strictest grouping of twins that leaves enough rows on both sides."""
    sizes = np.array([len(data) for data in sets.values()])
    is_target = np.array([name in targets for name in sets])
    wanted = np.where(is_target, np.clip(np.round(share * sizes), 1, sizes - 1), 0)
    set_of_row = np.repeat(np.arange(len(sizes)), sizes)

    def rows() -> Iterator[Any]:
        return (data[index] for data in sets.values() for index in range(len(data)))

    for level, groups in enumerate(groupings(rows)):
        is_out = _draw(groups, set_of_row, wanted, seed)
        counts = np.bincount(set_of_row[is_out], minlength=len(sizes))[is_target]
        # Shared answers can chain nearly all rows together. Shared prompts are split only if there is no other way.
        is_near = np.all((counts >= wanted[is_target] / 2) & (counts <= (wanted + sizes)[is_target] / 2))
        if counts.all() and (is_near or level > 0):
            return dict(zip(sets, np.split(is_out, sizes.cumsum()[:-1]), strict=True))
    raise DataError(f"data.eval={share} needs at least two different training rows, and these are copies of one.")


def _draw(groups: Groups, set_of_row: NDArray[np.int64], wanted: NDArray[Any], seed: int) -> Mask:
    """Whole groups at random, up to the `wanted` rows of each set. No set is left without rows to train on."""
    counts = np.zeros((groups.max() + 1, len(wanted)), int)  # [groups, sets]
    np.add.at(counts, (groups, set_of_row), 1)
    most = counts.sum(0) - 1
    limit = np.where(wanted > 0, wanted, most)
    order = np.random.default_rng([seed, len(groups)]).permutation(len(counts))
    is_drawn, taken = np.zeros(len(counts), bool), np.zeros(len(wanted), int)
    for group in order:
        if np.all(taken >= wanted):
            break
        if counts[group] @ wanted and np.all(taken + counts[group] <= limit):
            is_drawn[group], taken = True, taken + counts[group]
    for number in np.flatnonzero(wanted):
        if not taken[number]:  # Each of its groups is too large, so it gets the smallest.
            usable = order[(counts[order, number] > 0) & np.all(taken + counts[order] <= most, 1)]
            if len(usable):
                group = usable[counts[usable, number].argmin()]
                is_drawn[group], taken = True, taken + counts[group]
    return is_drawn[groups]


def _take(data: Any, mask: Mask, **changes: Any) -> Any:
    indices = np.flatnonzero(mask).tolist()
    if isinstance(data, Examples):
        return replace(data, rows=data.rows.take(indices), **changes)
    return [data[index] for index in indices]
