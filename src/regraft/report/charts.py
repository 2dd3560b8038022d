"""Where each mark of a chart goes. The template draws them, and escapes all text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from regraft.report.history import Series

LEFT, RIGHT, TOP, BOTTOM = 52, 348, 10, 170
MOST_POINTS = 200
Chart = dict[str, Any]


def lines(title: str, series: Sequence[Series], x: str = "step", y: str = "") -> Chart:
    """One line a run. A long one is drawn through the means of neighbouring steps."""
    thinned = [
        [part.mean(0) for part in np.array_split(np.array(s, float), min(len(s), MOST_POINTS))] if s else []
        for s in series
    ]
    chart, place = _frame(title, x, y, [point for own in thinned for point in own])
    return chart | {"lines": [[place(*point) for point in own] for own in thinned]}


def scatter(title: str, points: Sequence[Sequence[float]], x: str, y: str) -> Chart:
    chart, place = _frame(title, x, y, points)
    return chart | {"dots": [place(*point) for point in points]}


def histogram(title: str, values: Sequence[float], x: str) -> Chart:
    whole = all(float(value).is_integer() for value in values) and max(values) - min(values) < 30
    counts, edges = np.histogram(values, np.arange(min(values) - 0.5, max(values) + 1) if whole else 24)
    chart, place = _frame(title, x, "count", [(edges[0], 0), (edges[-1], counts.max())])
    corners = [(place(edges[i], count), place(edges[i + 1], 0)) for i, count in enumerate(counts) if count]
    return chart | {
        "bars": [(left, top, round(right - left, 1), round(floor - top, 1)) for (left, top), (right, floor) in corners]
    }


def _frame(title: str, x: str, y: str, points: Sequence[Any]) -> tuple[Chart, Callable[..., tuple[float, float]]]:
    across, up = (_ticks([float(point[axis]) for point in points]) for axis in (0, 1))

    def place(x: float, y: float) -> tuple[float, float]:
        left = np.interp(x, (across[0], across[-1]), (LEFT, RIGHT))
        return round(float(left), 1), round(float(np.interp(y, (up[0], up[-1]), (BOTTOM, TOP))), 1)

    marks = {"across": [(place(t, 0)[0], f"{t:.5g}") for t in across], "up": [(place(0, t)[1], f"{t:.5g}") for t in up]}
    return {"title": title, "x": x, "y": y, **marks}, place


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-20):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= (high - low) / 5)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
