"""The made-up rows against which a prediction is explained.

Each column is summarised alone and shuffled alone, so none of these rows is a row of the training table.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
from scipy import sparse

from regraft.tasks.tables.columns.types import BACKGROUND_ROWS, Column, Features, Labelled, Number, Set, Text


def fit_background(column: Column, values: Sequence[Any], seed: int) -> list[Any]:
    """Values that are spread as the column's are. Empty for the types whose background is their average."""
    random, present = np.random.default_rng(seed), [value for value in values if value is not None]
    count = max(1, round(BACKGROUND_ROWS * len(present) / len(values)))
    typical: list[Any]
    if isinstance(column, Set):
        rates = column.features(present).counts.mean(0)[: len(column.labels)]
        typical = [[column.labels[i] for i in np.flatnonzero(random.random(len(rates)) < rates)] for _ in range(count)]
    elif isinstance(column, Number):
        low, high = column.restored(np.array(column.bounds, np.float32))
        typical = _means_of_quantiles(np.clip(present, low, high), count)
    elif column.type == "date":
        times = list(map(datetime.fromisoformat, present))
        days = _means_of_quantiles([time.toordinal() for time in times], count)
        hours = random.permutation(_means_of_quantiles([time.hour for time in times], count))
        pairs = zip(map(round, days), map(round, hours), strict=True)
        typical = [datetime.fromordinal(day).replace(hour=hour).isoformat() for day, hour in pairs]
    elif column.type in ("binary", "category"):
        # A label that is too rare to be in the model stays out of it.
        known = sorted(v if not isinstance(column, Labelled) or v in column.label_ids else "" for v in present)
        typical = [known[int((index + 0.5) * len(known) / count)] for index in range(count)]
    else:
        return []
    typical += [None] * (BACKGROUND_ROWS - count)
    return [typical[index] for index in random.permutation(BACKGROUND_ROWS)]


def background_features(column: Column, width: int) -> Features:
    """The background's features. `width` includes a frozen backbone's vector, whose average is zero."""
    if column.background:
        return column.features(column.background)
    counts = column.features([None] * BACKGROUND_ROWS).counts
    if isinstance(column, Text) and column.ngrams.terms:
        # Each n-gram is drawn as often as the training texts had it.
        idf = np.array(column.ngrams.rarities)
        weights = idf * (np.random.RandomState(0).rand(BACKGROUND_ROWS, len(idf)) < np.exp(1 - idf))
        counts = sparse.csr_array(weights / np.linalg.norm(weights, axis=1, keepdims=True).clip(1), dtype=np.float32)
    return Features(np.zeros((BACKGROUND_ROWS, width), np.float32), counts)


def _means_of_quantiles(numbers: Any, count: int) -> list[float]:
    """The means of `count` equal parts of the sorted numbers."""
    return list(map(float, np.repeat(np.sort(numbers), count).reshape(count, -1).mean(1)))
