"""Scores the best of several steps or trials on examples that did not choose it (Tsamardinos et al., 2018).

In each bootstrap resample, the examples that were drawn choose a candidate, and the others score it. What the overall
winner gains on those others over each resample's own choice is its optimism, which is taken off its metrics.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from regraft.evaluation.comparison import bootstrap_counts
from regraft.evaluation.result import LOWER_IS_BETTER, Evaluation, Metrics, metric_key
from regraft.evaluation.statistics import Values

MOST_RESAMPLES, FEWEST_RESAMPLES, MOST_COUNTS = 100, 10, 1 << 20


class Candidate(NamedTuple):
    """Each array is [resamples], with NaN where a metric is undefined."""

    score: Values  # The judging metric on the examples that were drawn, signed so that higher is better.
    out_of_bag: dict[str, Values]  # Every metric, on the other examples.

    def as_json(self) -> dict[str, Any]:
        return {"score": _listed(self.score), "out_of_bag": {k: _listed(v) for k, v in self.out_of_bag.items()}}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Candidate":
        out_of_bag = {name: np.array(values, float) for name, values in stored["out_of_bag"].items()}
        return cls(np.array(stored["score"], float), out_of_bag)


def bootstrap_candidate(evaluations: Mapping[str, Evaluation], judge: str) -> Candidate | None:
    """Of the set that has the metric `judge`. None if that metric is not computed from examples, or from just one."""
    for name, evaluation in evaluations.items():
        metrics = {metric_key(name, metric): metric for metric in evaluation.measure(np.ones((1, evaluation.size)))}
        if judge in metrics and evaluation.group_ids.any():
            resamples = min(max(MOST_COUNTS // evaluation.size, FEWEST_RESAMPLES), MOST_RESAMPLES)
            counts = np.concatenate(list(bootstrap_counts(evaluation, resamples)))
            has_others = (counts == 0).any(1)
            others = evaluation.measure(np.where(has_others[:, None], counts == 0, 1.0))
            out_of_bag = {key: np.where(has_others, others[metric], np.nan) for key, metric in metrics.items()}
            sign = -1 if judge.endswith(LOWER_IS_BETTER) else 1
            return Candidate(sign * evaluation.measure(counts)[metrics[judge]], out_of_bag)
    return None


def best_in_each_resample(candidates: Sequence[Candidate]) -> Candidate:
    """A tie goes to the earliest."""
    scores = np.array([each.score for each in candidates])
    winners = np.nan_to_num(scores, nan=-np.inf).argmax(0), np.arange(scores.shape[1])
    shared = [name for name in candidates[0].out_of_bag if all(name in each.out_of_bag for each in candidates)]
    out_of_bag = {name: np.array([each.out_of_bag[name] for each in candidates])[winners] for name in shared}
    return Candidate(scores[winners], out_of_bag)


def without_optimism(metrics: Metrics, winner: Candidate, chosen: Candidate) -> Metrics:
    """The winner's `metrics`, corrected. They stay as they are if every resample has `chosen` the winner."""
    corrected = dict(metrics)
    for name, values in chosen.out_of_bag.items():
        gains = winner.out_of_bag.get(name, values) - values
        gains, value = gains[np.isfinite(gains)], metrics.get(name)
        if value is not None and gains.any():
            seen = [value, *values[np.isfinite(values)]]  # So that an accuracy, say, stays between 0 and 1.
            corrected[name] = float(np.clip(value - gains.mean(), min(seen), max(seen)))
    return corrected


def _listed(values: Values) -> list[float | None]:
    return [float(value) if np.isfinite(value) else None for value in values]
