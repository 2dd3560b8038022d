"""Whether one model is better than another: the paired bootstrap, over the examples that both were evaluated on."""

from collections.abc import Iterator, Mapping

import numpy as np

from regraft.evaluation.result import Evaluation, Metrics, metric_key, nonfinite_to_none
from regraft.evaluation.statistics import Counts, Values

RESAMPLES, COUNTS_AT_ONCE = 1000, 1 << 20
BootstrapMetrics = Mapping[str, Values]  # For each metric: its value, and then its value in each resample.


def bootstrap_counts(evaluation: Evaluation, resamples: int) -> Iterator[Counts]:
    """How often each example is drawn, a block of resamples at a time. Groups of twins are drawn whole.

    The draws follow from the groups alone, so those of two evaluations of the same examples are paired.
    """
    groups, random = evaluation.group_ids, np.random.default_rng(0)
    group_count, block = groups.max() + 1, max(1, COUNTS_AT_ONCE // evaluation.size)
    for start in range(0, resamples, block):
        draws = (random.integers(group_count, size=group_count) for _ in range(min(block, resamples - start)))
        yield np.array([np.bincount(draw, minlength=group_count)[groups] for draw in draws], float)


def bootstrap_metrics(evaluations: Mapping[str, Evaluation]) -> BootstrapMetrics:
    """`evaluations` are by their sets' names, which begin the metrics' names."""
    found: dict[str, Values] = {}
    for name, evaluation in evaluations.items():
        parts = [evaluation.measure(np.ones((1, evaluation.size)))]
        parts += map(evaluation.measure, bootstrap_counts(evaluation, RESAMPLES))
        found |= {metric_key(name, metric): np.concatenate([part[metric] for part in parts]) for metric in parts[0]}
    return found


def paired_differences(ours: Mapping[str, Evaluation], theirs: BootstrapMetrics) -> Metrics:
    """Ours less theirs for each metric, with the `low` and `high` ends of its 95% interval."""
    found: dict[str, float] = {}
    for name, evaluation in ours.items():
        widening = _widening(evaluation.group_ids.max() + 1)
        for metric, values in bootstrap_metrics({name: evaluation}).items():
            if metric in theirs:
                estimate, draws = values[0] - theirs[metric][0], values[1:] - theirs[metric][1:]
                draws = draws[np.isfinite(draws)]
                ends = np.percentile(draws, [2.5, 97.5]) if len(draws) else np.full(2, np.nan)
                low, high = estimate + widening * (ends - estimate)
                found |= {metric: float(estimate), f"{metric}/low": float(low), f"{metric}/high": float(high)}
    return nonfinite_to_none(found)


def _widening(groups: int) -> float:
    """A percentile interval is too narrow on few examples, by as much as a normal one is beside Student's."""
    from scipy.special import ndtri, stdtrit  # Most commands never need it.

    return float(np.sqrt(groups / (groups - 1)) * stdtrit(groups - 1, 0.975) / ndtri(0.975)) if groups > 1 else np.nan
