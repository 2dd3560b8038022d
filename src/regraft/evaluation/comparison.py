"""Compares two models by a paired bootstrap over the examples that both were evaluated on."""

from collections.abc import Iterator, Mapping

import numpy as np

from regraft.core.files import nonfinite_to_none
from regraft.evaluation.result import Evaluation, Metrics, metric_key
from regraft.evaluation.statistics import Counts, Values

RESAMPLES, MAX_COUNTS_PER_BLOCK = 1000, 1 << 20
BootstrapMetrics = Mapping[str, Values]  # For each metric: its value, and then its value in each resample.


def bootstrap_counts(evaluation: Evaluation, resamples: int) -> Iterator[Counts]:
    """Yield how often each example is drawn, as blocks of [resamples, examples]. Duplicates are drawn together.

    The draws depend only on the groups, so two evaluations of the same examples get paired resamples.
    """
    groups, rng = evaluation.group_ids, np.random.default_rng(0)
    group_count, block = groups.max() + 1, max(1, MAX_COUNTS_PER_BLOCK // evaluation.size)
    for start in range(0, resamples, block):
        draws = (rng.integers(group_count, size=group_count) for _ in range(min(block, resamples - start)))
        yield np.array([np.bincount(draw, minlength=group_count)[groups] for draw in draws], float)


def bootstrap_metrics(evaluations: Mapping[str, Evaluation]) -> BootstrapMetrics:
    """Bootstrap every set's metrics. `evaluations` is keyed by set name, which prefixes the metrics' names."""
    metrics: dict[str, Values] = {}
    for name, evaluation in evaluations.items():
        blocks = [evaluation.estimates, *map(evaluation.measure, bootstrap_counts(evaluation, RESAMPLES))]
        metrics |= {metric_key(name, key): np.concatenate([block[key] for block in blocks]) for key in blocks[0]}
    return metrics


def paired_differences(evaluations: Mapping[str, Evaluation], baseline: BootstrapMetrics) -> Metrics:
    """Each metric minus the baseline's, with the `low` and `high` ends of its 95% interval."""
    differences: Metrics = {}
    for name, evaluation in evaluations.items():
        factor = _small_sample_factor(evaluation.group_ids.max() + 1)
        for metric, values in bootstrap_metrics({name: evaluation}).items():
            if metric in baseline:
                estimate, draws = values[0] - baseline[metric][0], values[1:] - baseline[metric][1:]
                draws = draws[np.isfinite(draws)]
                ends = np.percentile(draws, [2.5, 97.5]) if len(draws) else np.full(2, np.nan)
                low, high = estimate + factor * (ends - estimate)
                differences |= {metric: float(estimate), f"{metric}/low": float(low), f"{metric}/high": float(high)}
    return nonfinite_to_none(differences)


def _small_sample_factor(groups: int) -> float:
    """The ratio of Student's t to the normal, which widens a percentile interval on few examples."""
    from scipy.special import ndtri, stdtrit  # Imported late, since most commands never need it.

    return float(np.sqrt(groups / (groups - 1)) * stdtrit(groups - 1, 0.975) / ndtri(0.975)) if groups > 1 else np.nan
