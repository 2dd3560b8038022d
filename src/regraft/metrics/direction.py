"""Which way is up for a metric."""

import math
from collections.abc import Mapping

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae")


def signed_metric(name: str | None, metrics: Mapping[str, float | None] | None) -> float:
    value = (metrics or {}).get(name or "")
    return -math.inf if value is None else -value if str(name).endswith(LOWER_IS_BETTER) else value
