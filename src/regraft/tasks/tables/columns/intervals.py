"""Conformal prediction intervals whose width follows the row.

A log-linear model gives each row's expected absolute error, from its prediction and its inputs. The held-out errors,
each divided by that scale, are the scores (Lei et al., 2018). With enough rows, each fifth of the predictions has its
own scores, so that the level holds in each (Mondrian conformal prediction).

A network's few held-out rows cannot show all that. So its training rows give the scale and the bins, and the held-out
rows then widen or narrow all intervals alike, as in conformalized quantile regression (Romano et al., 2019).
"""

import math
from collections.abc import Sequence
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from regraft.evaluation.statistics import Values
from regraft.tasks.tables.columns.types import Column, Row

MAX_ROWS, MAX_FEATURES = 5000, 200  # These bound the time of a fit, which a network makes at each evaluation.
MAX_BINS, MIN_BIN_ROWS = 5, 180
MIN_ROWS_FOR_SCALE = 20  # With fewer, all rows have one scale.
NUM_ITERATIONS, MAX_ERROR_RATIO = 6, 5.0
PENALTIES = np.logspace(0, 5, 11)
PREDICTION_SCALE = 3.0  # Beside the inputs' 1, so that the penalty holds the prediction's features back less.


class Sample(NamedTuple):
    """Rows, with a target's predicted and true numbers."""

    rows: Sequence[Row]
    predicted: Values
    truth: Values


class Intervals(BaseModel):
    offset: float | None  # If the target is never negative, the scale reads log(prediction + offset).
    quartiles: list[float] = []  # Of the held-out predictions, as the scale reads them.
    coefficients: list[float] = []  # Of the log scale, with the intercept first.
    edges: list[float] = []  # The predictions that divide the bins.
    scores: list[list[float]] = []  # Each bin's signed scores, sorted.
    held_out: list[list[float]] = []  # Likewise for the held-out rows, if `scores` are of training rows.

    @classmethod
    def fit(cls, inputs: Sequence[Column], sample: Sample, offset: float | None) -> Self:
        """If the model was trained on these rows, `conformalize` must follow."""
        rows, predicted, truth = sample
        intervals, errors = cls(offset=offset), truth - predicted
        intervals.quartiles = np.quantile(intervals._position(predicted), [0.25, 0.5, 0.75]).tolist()
        coefficients, log_scales = _fit_log_scale(intervals._features(inputs, rows, predicted), np.abs(errors))
        intervals.coefficients = coefficients.tolist()
        num_bins = int(np.clip(len(rows) // MIN_BIN_ROWS, 1, MAX_BINS))
        for edge in np.quantile(predicted, np.arange(1, num_bins) / num_bins, method="lower").tolist():
            sizes = np.bincount(
                np.searchsorted([*intervals.edges, edge], predicted), minlength=len(intervals.edges) + 2
            )
            if sizes.min() >= MIN_BIN_ROWS / 2:  # Equal predictions may leave a bin empty.
                intervals.edges.append(edge)
        intervals.scores = intervals._by_bin(predicted, errors / np.exp(log_scales))
        return intervals

    def conformalize(self, inputs: Sequence[Column], held_out: Sample) -> None:
        rows, predicted, truth = held_out
        scores = (truth - predicted) / self._scales(inputs, rows, predicted)
        # Training errors are smaller than held-out ones.
        ratio = np.abs(scores).mean() / (np.abs(np.concatenate(self.scores)).mean() or 1) or 1
        self.coefficients[0] += math.log(ratio)
        self.held_out = self._by_bin(predicted, scores / ratio)

    @property
    def size(self) -> int:
        """The number of held-out rows."""
        return sum(map(len, self.held_out or self.scores))

    def margins(self, inputs: Sequence[Column], rows: Sequence[Row], predicted: Values, level: float) -> Values:
        """[rows, 2]: what to add to each prediction for the low end and the high end."""
        pooled = sorted(chain(*self.scores))
        usable = (scores if conformal_rank(len(scores), level) <= len(scores) else pooled for scores in self.scores)
        ends = np.array([_ends(scores, level) for scores in usable])
        if self.held_out:
            bins = zip(ends, self.held_out, strict=True)
            misses = sorted(max(low - score, score - high) for (low, high), scores in bins for score in scores)
            ends += misses[conformal_rank(len(misses), level) - 1] * np.array([-1, 1])
        ends = ends.clip([-np.inf, 0], [0, np.inf])[np.searchsorted(self.edges, predicted)]
        return np.asarray(self._scales(inputs, rows, predicted)[:, None] * ends)

    def _by_bin(self, predicted: Values, scores: Values) -> list[list[float]]:
        bins = np.searchsorted(self.edges, predicted)
        return [[float(f"{x:.5g}") for x in np.sort(scores[bins == index])] for index in range(len(self.edges) + 1)]

    def _scales(self, inputs: Sequence[Column], rows: Sequence[Row], predicted: Values) -> Values:
        return np.asarray(
            np.exp(self.coefficients[0] + self._features(inputs, rows, predicted) @ self.coefficients[1:])
        )

    def _position(self, predicted: Values) -> Values:
        return predicted if self.offset is None else np.log(predicted + self.offset)

    def _features(self, inputs: Sequence[Column], rows: Sequence[Row], predicted: Values) -> Values:
        """[rows, features]. All are bounded, so that no row's scale runs away."""
        low, middle, high = self.quartiles
        position = ((self._position(predicted) - middle) / (high - low or math.inf)).clip(-4, 4)
        curve = PREDICTION_SCALE * np.column_stack([position, np.abs(np.tanh(position)), np.tanh(2 * position) / 2])
        summaries = (column.summary([row.get(column.name) for row in rows]) for column in inputs)
        return np.hstack([curve, *islice(summaries, MAX_FEATURES)])[:, :MAX_FEATURES]


def conformal_rank(size: int, level: float) -> int:
    """How many of the `size` + 1 gaps between sorted scores hold a new score with a probability of `level`."""
    return math.ceil(round((size + 1) * level, 9))


def _ends(scores: list[float], level: float) -> tuple[float, float]:
    """The middle span of the sorted scores that holds `level`, moved if need be to hold the prediction itself."""
    size, gaps = len(scores), conformal_rank(len(scores), level)
    if gaps == size:
        largest = max(-scores[0], scores[-1])
        return -largest, largest
    negatives = int(np.searchsorted(scores, 0))
    start = int(np.clip(np.clip((size - 1 - gaps) // 2, negatives - gaps, negatives - 1), 0, size - 1 - gaps))
    return scores[start], scores[start + gaps]


def _fit_log_scale(features: Values, errors: Values) -> tuple[Values, Values]:
    """Gamma regression of the absolute errors, as repeated ridge regression, whose leave-one-out fits cost nothing.

    Returns the coefficients, and each row's log scale as the other rows predict it.
    """
    from sklearn.linear_model import RidgeCV

    log_scales = np.full(len(errors), np.log(errors.mean() or 1))
    if len(errors) < MIN_ROWS_FOR_SCALE:
        return np.append(log_scales[0], np.zeros(features.shape[1])), log_scales
    ridge = RidgeCV(PENALTIES, store_cv_results=True)
    for _ in range(NUM_ITERATIONS):
        response = log_scales + (errors / np.exp(log_scales)).clip(max=MAX_ERROR_RATIO) - 1
        squared_errors = ridge.fit(features, response).cv_results_[:, np.argmin(np.abs(PENALTIES - ridge.alpha_))]
        log_scales = response - np.sign(response - ridge.predict(features)) * np.sqrt(squared_errors)
    return np.append(ridge.intercept_, ridge.coef_), log_scales
