"""A target's metrics, beside those of the trivial baseline, and the drift of its errors over time.

`counts` is [resamples, rows]: each row's weight in each bootstrap resample. Every metric is [resamples].
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from regraft.evaluation.calibration import calibration_error
from regraft.evaluation.statistics import Counts, Values, binary_metrics, divide, mean, mean_of_defined, roc_auc
from regraft.tasks.tables.columns.targets import ClassTarget

# These are the thresholds of `drift`.
SIGNIFICANCE = 0.01
MAX_BIAS = 0.5  # In standard deviations of the errors.
LEVEL, MIN_COVERAGE = 0.9, 0.85


def regression_metrics(
    predicted: Values, truth: Values, baseline: Values, ends: Values | None, counts: Counts
) -> dict[str, Values]:
    """Regression metrics, each a mean over the width. `predicted` and `truth` are [rows, width].

    `ends` are those of each row's interval, [rows, 2].
    """

    def row_mean(values: Any) -> Values:
        return divide(counts @ values, counts.sum(1, keepdims=True))

    mse, centred = row_mean(np.square(predicted - truth)), truth - truth[0]
    variance = row_mean(np.square(centred)) - np.square(row_mean(centred))
    return {
        "rmse": np.sqrt(mse).mean(1),
        "baseline_rmse": np.sqrt(row_mean(np.square(truth - baseline))).mean(1),
        "mae": row_mean(np.abs(predicted - truth)).mean(1),
        "r2": np.where(variance == 0, mse == 0, 1 - divide(mse, variance)).mean(1),
    } | ({} if ends is None else {"coverage": mean(counts, (ends[:, 0] <= truth[:, 0]) & (truth[:, 0] <= ends[:, 1]))})


def set_overlaps(predicted: Sequence[Any], truth: Sequence[Any]) -> Values:
    """[2, rows]: the numerator and the denominator of each row's F1."""
    return np.array([(2 * len({*a} & {*b}), len(a) + len(b)) for a, b in zip(predicted, truth, strict=True)], float).T


def set_confidences(predicted: Sequence[Any], probabilities: Sequence[Any], truth: Sequence[Any]) -> Values:
    """[3, predicted labels]: the row of each, its probability, and whether it is right."""
    rows = enumerate(zip(predicted, probabilities, truth, strict=True))
    cells = [(row, p, name in true) for row, (names, ps, true) in rows for name, p in zip(names, ps, strict=True)]
    return np.array(cells, float).reshape(-1, 3).T


def set_metrics(overlaps: Values, baseline_overlaps: Values, confidences: Values, counts: Counts) -> dict[str, Values]:
    models = {"": overlaps, "baseline_": baseline_overlaps}.items()
    f1 = {f"{prefix}f1": counts @ right / (counts @ total).clip(1e-300) for prefix, (right, total) in models}
    accuracy = {f"{prefix}accuracy": mean(counts, right == total) for prefix, (right, total) in models}
    rows, probabilities, is_right = confidences
    return (
        f1 | accuracy | {"calibration_error": calibration_error(counts[:, rows.astype(int)], probabilities, is_right)}
    )


def classification_metrics(
    target: ClassTarget, truth: Any, predicted: Any, scores: Values, confidences: Values, model_ids: Any, counts: Counts
) -> dict[str, Values]:
    """Classification metrics. ROC AUC and F1 are macro averages, or for a binary target those of `true`.

    `confidences` are the probabilities that `predict` gives: that of `true`, or of the predicted class.
    """
    outcomes = truth == (1 if target.column.type == "binary" else predicted)
    classes = [1] if target.column.type == "binary" else np.union1d(truth, predicted).tolist()
    scored = [index for index in classes if index < scores.shape[1] and np.isfinite(scores).all()]
    aucs = [_roc_auc_within_models(counts, truth == index, scores[:, index], model_ids) for index in scored]
    indicators = ((1.0 * (truth == index), 1.0 * (predicted == index)) for index in classes)
    f1s = [divide(2 * counts @ (true * chosen), counts @ (true + chosen)) for true, chosen in indicators]
    metrics = {
        "accuracy": mean(counts, predicted == truth),
        "baseline_accuracy": mean(counts, truth == np.argmax(target.fit.usual)),
        "roc_auc": mean_of_defined(aucs or [counts[:, 0] * np.nan]),
        "f1": np.nan_to_num(mean_of_defined(f1s)),
        "calibration_error": calibration_error(counts, confidences, outcomes),
    }
    if target.fit.threshold is None and target.fit.threshold_for is None:
        return metrics
    tp, fp, fn, tn = (counts @ ((truth == a) & (predicted == b)) for a, b in ((1, 1), (0, 1), (1, 0), (0, 0)))
    return metrics | {name: values for name, values in binary_metrics(tp, fp, fn, tn).items() if name not in metrics}


def _roc_auc_within_models(counts: Counts, positive: Any, scores: Values, model_ids: Any) -> Values:
    """Ranks only pairs of rows that one model scored, since a fold's model is biased against its held-out classes."""
    areas, pairs = np.zeros(len(counts)), np.zeros(len(counts))
    for rows in (model_ids == model_id for model_id in np.unique(model_ids)):
        num_pairs = (counts @ (rows & positive)) * (counts @ (rows & ~positive))
        areas += np.nan_to_num(roc_auc(counts[:, rows], positive[rows], scores[rows])) * num_pairs
        pairs += num_pairs
    return divide(areas, pairs)


def drift(errors: Values) -> str | None:
    """Describes any drift under which a conformal interval would not hold.

    `errors` are signed, in time order, and of rows later than all training rows.
    """
    if len(errors) < 4 or not errors.any():
        return None
    chance_bias = stats.t.isf(SIGNIFICANCE / 2, len(errors) - 1) / np.sqrt(len(errors))
    if abs(errors.mean()) > max(MAX_BIAS, chance_bias) * errors.std(ddof=1):
        return f"the predictions for the latest rows are too {'high' if errors.mean() > 0 else 'low'} on the whole"
    earlier, later = np.array_split(np.abs(errors), 2)
    coverage = (later <= np.quantile(earlier, LEVEL)).mean()
    if coverage < MIN_COVERAGE and stats.mannwhitneyu(earlier, later, alternative="less").pvalue < SIGNIFICANCE:
        return f"a {LEVEL:.0%} interval from the earlier held-out rows holds only {coverage:.0%} of the later ones"
    return None
