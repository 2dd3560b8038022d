"""The calibration error, temperature scaling and decision thresholds, on plain arrays.

Fit a temperature or a threshold on held-out or out-of-fold rows, and score it on others.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, special
from scipy.optimize import minimize_scalar

from regraft.evaluation.statistics import Counts, Values, binary_metrics, divide

Array = NDArray[Any]
NUM_BINS = 15
WEAK_PRIOR, STRONG_PRIOR = 2.0, 20.0  # The L2 penalty on the log temperature, beside the summed held-out loss.
SHRINKAGE = 100  # A label with so many positive rows gets a threshold halfway between the shared one and its own.


def calibration_error(counts: Counts, probabilities: Array, outcomes: Array) -> Values:
    """The expected calibration error (Guo et al., 2017): the mean gap between probability and frequency, in 15 bins.

    `probabilities` and `outcomes` are [examples], such as the top class's probability and whether it is right. Where an
    example has several, such as one for each predicted label, pass `counts[:, the example of each]`.
    """
    bins, examples = np.nan_to_num(probabilities * NUM_BINS).astype(int).clip(0, NUM_BINS - 1), np.arange(len(outcomes))
    gaps = sparse.csr_array((probabilities - 1.0 * outcomes, (examples, bins)), shape=(len(examples), NUM_BINS))
    return divide(np.abs(counts @ gaps).sum(1), counts.sum(1))


def fit_temperature(logits: Array, labels: Array, weights: Array | None = None, prior: float = WEAK_PRIOR) -> float:
    """The divisor of the logits, [rows, classes], that gives the least cross-entropy.

    `labels` are class indices, [rows], for a softmax; or zeros and ones, [rows, classes], for a sigmoid on each logit.
    """
    logits, row_weights = logits.astype(np.float64), np.ones(len(logits)) if weights is None else weights

    def penalized_loss(log_sharpness: float) -> float:
        scaled = logits * np.exp(log_sharpness)
        if labels.ndim == 1:
            losses = -special.log_softmax(scaled, 1)[np.arange(len(labels)), labels]
        else:
            losses = (np.logaddexp(0, scaled) - scaled * labels).sum(1)
        # The second term keeps a few held-out rows, all of them right, from making the model certain.
        return float(losses @ row_weights) + prior * log_sharpness**2

    return float(np.exp(-minimize_scalar(penalized_loss, bounds=(-3, 3), method="bounded", options={"xatol": 1e-7}).x))


def fit_threshold(probabilities: Array, labels: Array, weights: Array | None = None, metric: str = "f1") -> float:
    """The least probability to call true, for the best of a `binary_metrics` metric. All arrays are [rows]."""
    thresholds, tp, fp = _counts_by_threshold(probabilities, labels, weights)
    return _best(thresholds, binary_metrics(tp, fp, tp[0] - tp, fp[0] - fp)[metric], 0.5)


def fit_label_thresholds(probabilities: Array, labels: Array, weights: Array | None = None) -> Values:
    """Each label's least probability to be chosen, for the best micro F1. Both arrays are [rows, labels].

    One threshold is fitted for all labels. Each label moves from it towards its own as far as its positives warrant.
    """
    if not labels.any():
        return np.full(labels.shape[1], 0.5)
    cell_weights = np.broadcast_to(1.0 if weights is None else weights[:, None], labels.shape)
    thresholds, tp, fp = _counts_by_threshold(probabilities.ravel(), labels.ravel(), cell_weights.ravel())
    f1 = 2 * tp / (tp + fp + tp[0])
    shared, positives = _best(thresholds, f1, 0.5), labels.sum(0)
    fitted = np.full(len(positives), shared)
    for label in np.flatnonzero(positives):
        thresholds, tp, fp = _counts_by_threshold(probabilities[:, label], labels[:, label], weights)
        # Choosing more cells raises the micro F1 if the share of them that is right exceeds half of it.
        fitted[label] = _best(thresholds, tp - f1.max() / 2 * (tp + fp), shared)
    return np.asarray(shared + (fitted - shared) * positives / (positives + SHRINKAGE))


def _counts_by_threshold(probabilities: Array, labels: Array, weights: Array | None) -> tuple[Values, Values, Values]:
    """Rising thresholds, halfway between the probabilities that occur; and the true and false positives at each."""
    levels, indices = np.unique(probabilities.astype(np.float64), return_inverse=True)
    by_level = (np.bincount(indices, (labels == side) * (1.0 if weights is None else weights)) for side in (1, 0))
    tp, fp = (np.append(counts[::-1].cumsum()[::-1], 0) for counts in by_level)
    return (np.append(0, levels) + np.append(levels, 1)) / 2, tp, fp


def _best(thresholds: Values, scores: Values, preferred: float) -> float:
    """The threshold with the best score. A tie goes to the one nearest to `preferred`."""
    tied = thresholds[scores >= scores.max() - 1e-12]
    return float(tied[np.abs(tied - preferred).argmin()])
