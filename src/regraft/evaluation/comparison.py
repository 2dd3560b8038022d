"""Whether one model is better than another: the paired bootstrap, over the examples that both were evaluated on."""

from collections.abc import Mapping

import numpy as np

from regraft.evaluation.result import Evaluation, Findings, Metrics, finite, under
from regraft.evaluation.statistics import Values

RESAMPLES, COUNTS_AT_ONCE = 1000, 1 << 20
Resampled = Mapping[str, Values]  # For each metric: its value, and then its value in each resample.


def resampled(evaluation: Evaluation) -> Resampled:
    """The resamples follow from the number of examples alone, so those of two evaluations are paired."""
    size, random = evaluation.size, np.random.default_rng(0)
    parts = [evaluation.measure(np.ones((1, size)))]
    for start in range(0, RESAMPLES, at_once := max(1, COUNTS_AT_ONCE // size)):
        draws = (random.integers(size, size=size) for _ in range(min(at_once, RESAMPLES - start)))
        parts.append(evaluation.measure(np.array([np.bincount(own, minlength=size) for own in draws], float)))
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def all_resampled(findings: Findings) -> Resampled:
    sets = findings.evaluations.items()
    return {under(name, metric): values for name, own in sets for metric, values in resampled(own).items()}


def differences(ours: Resampled, theirs: Resampled) -> Metrics:
    """Ours less theirs for each metric, with the `low` and `high` ends of its 95% interval."""
    found: dict[str, float] = {}
    for name in (name for name in ours if name in theirs):
        own = ours[name] - theirs[name]
        defined = own[1:][np.isfinite(own[1:])]
        low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
        found |= {name: float(own[0]), f"{name}/low": float(low), f"{name}/high": float(high)}
    return finite(found)
