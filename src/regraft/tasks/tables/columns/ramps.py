"""A number as straight pieces between its quantiles (Gorishniy et al., 2022).

They let a model bend a line with few rows, and spread out a column that has a long tail.
"""

import numpy as np
from numpy.typing import NDArray


def ramp_edges(numbers: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """Of at most `count` ramps. There are none where one would be left, since that is the line itself."""
    quantiles = np.quantile(numbers, np.linspace(0, 1, count + 1)) if count else np.empty(0)
    edges = np.unique(quantiles.astype(np.float32))
    return edges if len(edges) > 2 else edges[:0]


def ramps(numbers: NDArray[np.float32], edges: NDArray[np.float32]) -> NDArray[np.float32]:
    """From [rows, 1] to [rows, ramps]. Each rises from -0.5 at one edge to 0.5 at the next."""
    return np.asarray((numbers.clip(edges[:-1], edges[1:]) - edges[:-1]) / np.diff(edges) - 0.5)
