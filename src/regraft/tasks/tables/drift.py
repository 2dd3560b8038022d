"""Detects drift in the errors on a table's latest rows, under which a conformal interval would not hold."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

SIGNIFICANCE = 0.01
MAX_BIAS = 0.5  # In deviations of the errors.
LEVEL, MIN_COVERAGE = 0.9, 0.85


def drift(errors: NDArray[np.float64]) -> str | None:
    """Describes the drift, if any. `errors` are signed, in time order, and of rows later than all training rows."""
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
