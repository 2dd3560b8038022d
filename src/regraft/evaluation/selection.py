"""Scores the best of several steps or trials on examples that did not choose it (Tsamardinos et al., 2018).

In each bootstrap resample, the drawn examples choose a candidate and the out-of-bag examples score it. The overall
winner's out-of-bag advantage over those choices is its optimism, which is subtracted from its metrics.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.core.files import nonfinite_to_none
from regraft.evaluation.comparison import bootstrap_counts
from regraft.evaluation.result import Evaluation, Metrics, is_lower_better, metric_key
from regraft.evaluation.statistics import Values

MAX_RESAMPLES, MIN_RESAMPLES, MAX_COUNTS = 100, 10, 1 << 20


class Candidate(NamedTuple):
    """A step's or a trial's bootstrap scores. Each array is [resamples], with NaN where a metric is undefined."""

    score: Values  # The selection metric on the drawn examples, signed so that higher is better.
    out_of_bag: dict[str, Values]  # Every metric, on the other examples.

    def as_json(self) -> dict[str, Any]:
        out_of_bag = {name: values.tolist() for name, values in self.out_of_bag.items()}
        return nonfinite_to_none({"score": self.score.tolist(), "out_of_bag": out_of_bag})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Candidate":
        out_of_bag = {name: np.array(values, float) for name, values in stored["out_of_bag"].items()}
        return cls(np.array(stored["score"], float), out_of_bag)


def bootstrap_candidate(evaluations: Mapping[str, Evaluation], selection_metric: str) -> Candidate | None:
    """Bootstrap the set that has `selection_metric`. None if there is no such set, or it has only one group."""
    for name, evaluation in evaluations.items():
        metrics = {metric_key(name, metric): metric for metric in evaluation.estimates}
        if selection_metric in metrics and evaluation.group_ids.any():
            resamples = min(max(MAX_COUNTS // evaluation.size, MIN_RESAMPLES), MAX_RESAMPLES)
            counts = np.concatenate(list(bootstrap_counts(evaluation, resamples)))
            has_out_of_bag = (counts == 0).any(1)
            measured = evaluation.measure(np.where(has_out_of_bag[:, None], counts == 0, 1.0))
            out_of_bag = {key: np.where(has_out_of_bag, measured[metric], np.nan) for key, metric in metrics.items()}
            sign = -1 if is_lower_better(selection_metric) else 1
            return Candidate(sign * evaluation.measure(counts)[metrics[selection_metric]], out_of_bag)
    return None


def best_in_each_resample(candidates: Sequence[Candidate]) -> Candidate:
    """The best candidate of each resample. A tie goes to the earliest."""
    scores = np.array([candidate.score for candidate in candidates])
    winners = np.nan_to_num(scores, nan=-np.inf).argmax(0), np.arange(scores.shape[1])
    out_of_bag = {}
    for name in candidates[0].out_of_bag:
        if all(name in candidate.out_of_bag for candidate in candidates):
            out_of_bag[name] = np.array([candidate.out_of_bag[name] for candidate in candidates])[winners]
    return Candidate(scores[winners], out_of_bag)


def without_optimism(metrics: Metrics, winner: Candidate, chosen: Candidate) -> Metrics:
    """Correct the winner's `metrics`. `chosen` holds each resample's best: if always the winner, nothing changes."""
    corrected = dict(metrics)
    for name, values in chosen.out_of_bag.items():
        gains = winner.out_of_bag.get(name, values) - values
        gains, value = gains[np.isfinite(gains)], metrics.get(name)
        if value is not None and gains.any():
            seen = [value, *values[np.isfinite(values)]]  # Clipping to these keeps an accuracy between 0 and 1.
            corrected[name] = float(np.clip(value - gains.mean(), min(seen), max(seen)))
    return corrected
