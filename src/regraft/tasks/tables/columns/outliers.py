"""Finds numbers that lie vastly far from the others, as 999999 for "not known" does."""

import numpy as np
from numpy.typing import NDArray

MAX_OUTLIERS = 0.05  # Of the distinct values. More of them are a second cluster.


def outliers(numbers: NDArray[np.float64], gap: float) -> NDArray[np.bool_]:
    """For [rows, numbers], the rows that lie `gap` times as far from the median as all the nearer ones.

    A long tail has no such gap. Each distinct value counts once, since a mark for "not known" may fill many rows.
    """
    distinct = np.unique(numbers, axis=0)
    centre = np.quantile(distinct, 0.5, axis=0, method="nearest")
    distances = np.sort(np.abs(distinct - centre).max(1))
    max_count = max(min(2, (len(distances) - 1) // 2), int(MAX_OUTLIERS * len(distances)))
    for index in range(len(distances) - max_count, len(distances)):
        if distances[index] / gap > distances[index - 1] > 0:
            return np.asarray(np.abs(numbers - centre).max(1) >= distances[index])
    return np.zeros(len(numbers), bool)
