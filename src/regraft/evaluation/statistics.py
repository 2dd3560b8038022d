"""Statistics of examples that are each counted some number of times, as in a bootstrap's resamples.

`counts` is [resamples, examples], other arguments are [examples], and each result is [resamples].
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.float64]
Values = NDArray[np.float64]


def divide(top: Values, bottom: Any) -> Values:
    """NaN where the divisor is zero."""
    return top / np.where(bottom == 0, np.nan, bottom)


def mean(counts: Counts, values: Sequence[float | None] | NDArray[Any]) -> Values:
    """Over the examples whose value is not None."""
    given = np.ones(len(values), bool) if isinstance(values, np.ndarray) else np.not_equal(values, None)  # type: ignore[call-overload]
    return divide(counts @ np.where(given, np.array(values, float), 0), counts @ given)


def means(columns: Mapping[str, Sequence[float | None]]) -> Callable[[Counts], dict[str, Values]]:
    return lambda counts: {name: mean(counts, values) for name, values in columns.items()}


def pearson(counts: Counts, first: ArrayLike, second: ArrayLike) -> Values:
    """NaN where either side is constant. The sides may also be [resamples, examples]."""

    def centred(side: Any) -> Any:
        side = side - np.where(counts > 0, side, np.inf).min(1, keepdims=True)  # So that a constant is exactly zero.
        return side - np.average(side, 1, counts, keepdims=True)

    x, y = centred(first), centred(second)
    return divide((counts * x * y).sum(1), np.sqrt((counts * x * x).sum(1) * (counts * y * y).sum(1)))


def spearman(counts: Counts, first: ArrayLike, second: ArrayLike) -> Values:
    return pearson(counts, _midranks(counts, first), _midranks(counts, second))


def roc_auc(counts: Counts, positive: NDArray[np.bool_], scores: ArrayLike) -> Values:
    """By Mann and Whitney's U. NaN where only one class is counted."""
    positives, negatives = counts @ positive, counts @ ~positive
    return divide((counts * _midranks(counts, scores)) @ positive - positives**2 / 2, positives * negatives)


def binary_metrics(hits: Values, alarms: Values, misses: Values, passes: Values) -> dict[str, Values]:
    """From the true and false positives, and the false and true negatives. As in scikit-learn, 0/0 is 0."""
    recalls = np.array([divide(hits, hits + misses), divide(passes, passes + alarms)])
    spread = (hits + alarms) * (hits + misses) * (passes + alarms) * (passes + misses)
    found = {
        "accuracy": divide(hits + passes, hits + alarms + misses + passes),
        "f1": divide(2 * hits, 2 * hits + alarms + misses),
        "precision": divide(hits, hits + alarms),
        "recall": recalls[0],
        "balanced_accuracy": mean_of_defined(recalls),
        "mcc": divide(hits * passes - alarms * misses, np.sqrt(spread.clip(0))),
    }
    return {name: np.nan_to_num(values) for name, values in found.items()}


def mean_of_defined(values: ArrayLike) -> Values:
    """Over the first axis, without its NaNs."""
    return divide(np.nansum(np.asarray(values), 0), np.isfinite(values).sum(0))


def _midranks(counts: Counts, values: ArrayLike) -> Counts:
    """For each example, how many counted values are below its own, and half of those that are equal."""
    _, levels, sizes = np.unique(values, return_inverse=True, return_counts=True)
    totals = np.add.reduceat(counts[:, np.argsort(values)], sizes.cumsum() - sizes, 1)
    ranks: Counts = (totals.cumsum(1) - totals / 2)[:, levels]
    return ranks
