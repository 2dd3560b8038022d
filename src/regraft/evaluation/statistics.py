"""Weighted statistics for the bootstrap: `counts` says how often each resample drew each example.

`counts` is [resamples, examples], other arguments are [examples], and each result is [resamples].
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Counts = NDArray[np.float64]
Values = NDArray[np.float64]


def divide(numerator: Values, denominator: Any) -> Values:
    """Divide, giving NaN where the denominator is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def mean(counts: Counts, values: Sequence[float | None] | NDArray[Any]) -> Values:
    """The mean over the examples whose value is not None."""
    defined = np.ones(len(values), bool) if isinstance(values, np.ndarray) else np.not_equal(values, None)  # type: ignore[call-overload]
    return divide(counts @ np.where(defined, np.array(values, float), 0), counts @ defined)


def means(columns: Mapping[str, Sequence[float | None]]) -> Callable[[Counts], dict[str, Values]]:
    return lambda counts: {name: mean(counts, values) for name, values in columns.items()}


def pearson(counts: Counts, first: ArrayLike, second: ArrayLike) -> Values:
    """Pearson's correlation, or NaN where either input is constant. Inputs may also be [resamples, examples]."""

    def center(side: Any) -> Any:
        side = side - np.where(counts > 0, side, np.inf).min(1, keepdims=True)  # A constant becomes exactly zero.
        return side - np.average(side, 1, counts, keepdims=True)

    x, y = center(first), center(second)
    return divide((counts * x * y).sum(1), np.sqrt((counts * x * x).sum(1) * (counts * y * y).sum(1)))


def spearman(counts: Counts, first: ArrayLike, second: ArrayLike) -> Values:
    return pearson(counts, _midranks(counts, first), _midranks(counts, second))


def roc_auc(counts: Counts, positive: NDArray[np.bool_], scores: ArrayLike) -> Values:
    """ROC AUC, by the Mann-Whitney U statistic. NaN for a resample with only one class."""
    positives, negatives = counts @ positive, counts @ ~positive
    return divide((counts * _midranks(counts, scores)) @ positive - positives**2 / 2, positives * negatives)


def binary_metrics(tp: Values, fp: Values, fn: Values, tn: Values) -> dict[str, Values]:
    """Binary classification metrics from the confusion counts. As in scikit-learn, 0/0 is 0."""
    recall, specificity = divide(tp, tp + fn), divide(tn, tn + fp)
    metrics = {
        "accuracy": divide(tp + tn, tp + fp + fn + tn),
        "f1": divide(2 * tp, 2 * tp + fp + fn),
        "precision": divide(tp, tp + fp),
        "recall": recall,
        "balanced_accuracy": mean_of_defined([recall, specificity]),
        "mcc": divide(tp * tn - fp * fn, np.sqrt(((tp + fp) * (tp + fn) * (tn + fp) * (tn + fn)).clip(0))),
    }
    return {name: np.nan_to_num(values) for name, values in metrics.items()}


def mean_of_defined(values: ArrayLike) -> Values:
    """The mean over the first axis, ignoring NaNs."""
    return divide(np.nansum(np.asarray(values), 0), np.isfinite(values).sum(0))


def _midranks(counts: Counts, values: ArrayLike) -> Counts:
    """Each example's rank in each resample: the count of smaller values, plus half the count of equal ones."""
    _, inverse, tie_sizes = np.unique(values, return_inverse=True, return_counts=True)
    totals = np.add.reduceat(counts[:, np.argsort(values)], tie_sizes.cumsum() - tie_sizes, 1)
    ranks: Counts = (totals.cumsum(1) - totals / 2)[:, inverse]
    return ranks
