"""Piecewise-linear encoding of a number (Gorishniy et al., 2022): one ramp between each two of its quantiles."""

import numpy as np
from numpy.typing import NDArray


def ramp_edges(numbers: NDArray[np.float32], count: int) -> NDArray[np.float32]:
    """The edges of at most `count` ramps. A single ramp would only repeat the number, so then there are none."""
    quantiles = np.quantile(numbers, np.linspace(0, 1, count + 1)) if count else np.empty(0)
    edges = np.unique(quantiles.astype(np.float32))
    return edges if len(edges) > 2 else edges[:0]


def ramps(numbers: NDArray[np.float32], edges: NDArray[np.float32]) -> NDArray[np.float32]:
    """From [rows, 1] to [rows, ramps]. Each rises from -0.5 at one edge to 0.5 at the next."""
    return np.asarray((numbers.clip(edges[:-1], edges[1:]) - edges[:-1]) / np.diff(edges) - 0.5)
