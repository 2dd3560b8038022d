"""Where each mark of a chart goes. The template draws them, and escapes all text."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from regraft.report.history import Series

LEFT, RIGHT, TOP, BOTTOM = 52, 348, 10, 170
NAMES_LEFT, MAX_NAME_LENGTH = 104, 18
MAX_POINTS = 200
Chart = dict[str, Any]


def lines(title: str, series: Sequence[Series]) -> Chart:
    """A chart with a line for each run. A long line is drawn through the means of neighbouring steps."""
    smoothed = [
        [chunk.mean(0) for chunk in np.array_split(np.array(line, float), min(len(line), MAX_POINTS))] if line else []
        for line in series
    ]
    chart, to_pixels = _axes(title, "step", "", [point for line in smoothed for point in line])
    return chart | {"lines": [[to_pixels(*point) for point in line] for line in smoothed]}


def scatter(title: str, points: Sequence[Sequence[float]], x: str, y: str) -> Chart:
    chart, to_pixels = _axes(title, x, y, points)
    return chart | {"dots": [to_pixels(*point) for point in points]}


def histogram(title: str, values: Sequence[float], x: str) -> Chart:
    are_few_integers = all(float(value).is_integer() for value in values) and max(values) - min(values) < 30
    counts, edges = np.histogram(values, np.arange(min(values) - 0.5, max(values) + 1) if are_few_integers else 24)
    chart, to_pixels = _axes(title, x, "count", [(edges[0], 0), (edges[-1], counts.max())])
    corners = [(to_pixels(edges[i], count), to_pixels(edges[i + 1], 0)) for i, count in enumerate(counts) if count]
    bars = [(left, top, round(right - left, 1), round(bottom - top, 1)) for (left, top), (right, bottom) in corners]
    return chart | {"bars": bars}


def strips(title: str, named_values: Sequence[tuple[str, Sequence[float]]], x: str) -> Chart:
    """A line of dots for each name, with the first at the top."""
    chart, to_pixels = _axes(title, x, "", [(v, 0) for _, values in named_values for v in (0, *values)], NAMES_LEFT)
    height, labels, dots = (BOTTOM - TOP) / len(named_values), [], []
    for index, (name, values) in enumerate(named_values):
        y = round(TOP + (index + 0.5) * height, 1)
        labels.append((y, name if len(name) <= MAX_NAME_LENGTH else f"{name[: MAX_NAME_LENGTH - 1]}…"))
        dots += [(to_pixels(value, 0)[0], round(y + place % 5 - 2, 1)) for place, value in enumerate(values)]
    return chart | {"y_ticks": labels, "dots": dots, "left": NAMES_LEFT}


def _axes(
    title: str, x: str, y: str, points: Sequence[Any], left: int = LEFT
) -> tuple[Chart, Callable[..., tuple[float, float]]]:
    """An empty chart whose axes span the points, and the function from a point to its pixel in that chart."""
    x_ticks, y_ticks = (_ticks([float(point[axis]) for point in points]) for axis in (0, 1))

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        across = np.interp(x, (x_ticks[0], x_ticks[-1]), (left, RIGHT))
        return round(float(across), 1), round(float(np.interp(y, (y_ticks[0], y_ticks[-1]), (BOTTOM, TOP))), 1)

    chart: Chart = {"title": title, "x": x, "y": y}
    chart["x_ticks"] = [(to_pixels(tick, 0)[0], f"{tick:.5g}") for tick in x_ticks]
    chart["y_ticks"] = [(to_pixels(0, tick)[1], f"{tick:.5g}") for tick in y_ticks]
    return chart, to_pixels


def _ticks(values: list[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    if high - low <= 1e-9 * max(abs(low), abs(high), 1e-20):
        low, high = low - (abs(low) / 2 or 1), high + (abs(high) / 2 or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(unit * times for times in (1, 2, 5, 10) if unit * times >= (high - low) / 5)
    return [i * gap for i in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
