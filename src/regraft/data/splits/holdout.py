"""Holds out a fraction of the training rows, so that no held-out row has a duplicate in any training set."""

from collections.abc import Mapping, Sequence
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
    sets: Mapping[str, Any], targets: Sequence[str], fraction: float, seed: int, splits: Splits, split_name: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return what is left of every set, and the rows held out of the sets named in `targets`.

    The other sets lose the duplicates of the held-out rows.
    """
    if any(len(sets[name]) < 2 for name in targets):
        raise DataError(f"data.eval={fraction} needs at least two training rows, to hold one out.")
    masks = cache(partial(_held_out_masks, sets, targets, fraction, seed))  # Not called for a stored split.
    training, held_out = {}, {}
    for name, data in sets.items():
        is_out = splits.get(f"eval/{split_name}/{name}", data, partial(lambda key: masks()[key], name)) > 0
        training[name] = _take(data, ~is_out) if is_out.any() else data
        if name in targets:
            log.info("Holding out %d of %d rows to evaluate on.", is_out.sum(), len(data))
            held_out[name] = _take(data, is_out, skipped=0)
        elif is_out.any():
            log.warning("Left out %d rows of data.train.%s, which are duplicates of held-out rows.", is_out.sum(), name)
    return training, held_out


def _held_out_masks(sets: Mapping[str, Any], targets: Sequence[str], fraction: float, seed: int) -> dict[str, Mask]:
    """Each set's held-out rows, by the strictest grouping of duplicates that leaves enough rows on both sides."""
    sizes = np.array([len(data) for data in sets.values()])
    is_target = np.array([name in targets for name in sets])
    wanted = np.where(is_target, np.clip(np.round(fraction * sizes), 1, sizes - 1), 0)
    set_of_row = np.repeat(np.arange(len(sizes)), sizes)
    for level, groups in enumerate(groupings(lambda: (data[i] for data in sets.values() for i in range(len(data))))):
        is_out = _draw_groups(groups, set_of_row, wanted, seed)
        counts = np.bincount(set_of_row[is_out], minlength=len(sizes))[is_target]
        # Shared answers can chain nearly all rows together, so the first grouping must come near the wanted size.
        # Rows that share a prompt are separated only if nothing could be held out otherwise.
        is_near = np.all((counts >= wanted[is_target] / 2) & (counts <= (wanted + sizes)[is_target] / 2))
        if counts.all() and (is_near or level > 0):
            return dict(zip(sets, np.split(is_out, sizes.cumsum()[:-1]), strict=True))
    raise DataError(f"data.eval={fraction} needs at least two different training rows, and these are copies of one.")


def _draw_groups(groups: Groups, set_of_row: NDArray[np.int64], wanted: NDArray[Any], seed: int) -> Mask:
    """Draw whole groups at random, up to the `wanted` rows of each set. Every set keeps a row to train on."""
    counts = np.zeros((groups.max() + 1, len(wanted)), int)  # [groups, sets]
    np.add.at(counts, (groups, set_of_row), 1)
    all_but_one = counts.sum(0) - 1
    limit = np.where(wanted > 0, wanted, all_but_one)
    order = np.random.default_rng([seed, len(groups)]).permutation(len(counts))
    is_drawn, drawn_rows = np.zeros(len(counts), bool), np.zeros(len(wanted), int)
    for group in order:
        if np.all(drawn_rows >= wanted):
            break
        if counts[group] @ wanted and np.all(drawn_rows + counts[group] <= limit):
            is_drawn[group], drawn_rows = True, drawn_rows + counts[group]
    for target in np.flatnonzero(wanted):
        if not drawn_rows[target]:  # Each of this set's groups is too large, so take the smallest.
            usable = order[(counts[order, target] > 0) & np.all(drawn_rows + counts[order] <= all_but_one, 1)]
            if len(usable):
                group = usable[counts[usable, target].argmin()]
                is_drawn[group], drawn_rows = True, drawn_rows + counts[group]
    return is_drawn[groups]


def _take(data: Any, mask: Mask, **changes: Any) -> Any:
    indices = np.flatnonzero(mask).tolist()
    if isinstance(data, Examples):
        return replace(data.take(indices), **changes)
    return [data[index] for index in indices]
