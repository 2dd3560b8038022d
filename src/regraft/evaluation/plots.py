"""Pictures of an evaluation, as JSON values for a run's report."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from regraft.data.chats import looks_like_chat, transcript

MOST_POINTS, MOST_CLASSES, LONGEST_TEXT = 1000, 12, 400
Plot = dict[str, Any]


def scatter(title: str, x: str, y: str, points: Iterable[tuple[float, float]]) -> Plot:
    finite = [[float(a), float(b)] for a, b in points if math.isfinite(a + b)]
    return {"title": title, "x": x, "y": y, "points": _thinned(finite)}


def histogram(title: str, x: str, values: Iterable[float | None]) -> Plot:
    given = sorted(float(value) for value in values if value is not None and math.isfinite(value))
    return {"title": title, "x": x, "values": _thinned(given)}


def confusion(title: str, gold: Sequence[Any], predicted: Sequence[Any]) -> Plot:
    labels = sorted(name for name, _ in Counter(map(str, (*gold, *predicted))).most_common(MOST_CLASSES))
    pairs = Counter(zip(map(str, gold), map(str, predicted), strict=True))
    return {"title": title, "labels": labels, "counts": [[pairs[true, said] for said in labels] for true in labels]}


def _thinned(items: list[Any]) -> list[Any]:
    return items[:: len(items) // MOST_POINTS + 1]


def shortened(value: Any) -> Any:
    if isinstance(value, int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        value = transcript(value) if looks_like_chat(value) else "\n".join(str(shortened(item)) for item in value)
    text, half = str(value).encode(errors="replace").decode(), LONGEST_TEXT // 2
    return text if len(text) <= LONGEST_TEXT else f"{text[:half]} … {text[-half:]}"
