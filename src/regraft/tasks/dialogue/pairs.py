"""Preference pairs as tokens, prepared once so that those with nothing to teach are known before step 1."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.core.tokens import Tokens, as_record, from_record
from regraft.data.shapes.preferences import Preference
from regraft.data.shapes.reader import Examples
from regraft.data.store import Store, chunks
from regraft.evaluation import plots as pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import means
from regraft.tasks.dialogue.refusals import Refusals
from regraft.training.objective import PreviewItem


class Pair(NamedTuple):
    sides: list[list[Tokens]]  # Chosen, then rejected. A chat may take a sequence for each of its turns.
    margin: float
    row: int  # In the data.

    @property
    def sequences(self) -> list[Tokens]:
        return [sequence for side in self.sides for sequence in side]


def encode_preferences(
    data: Examples, encode: Callable[[list[Preference]], list[list[list[Tokens]]]], bad_rows: str
) -> Store[Pair]:
    refusals = Refusals(bad_rows)

    def encoded(rows: list[tuple[int, Preference]]) -> list[tuple[int, list[list[Tokens]]]]:
        try:
            return list(zip((place for place, _ in rows), encode([row for _, row in rows]), strict=True))
        except DataError as error:
            if len(rows) == 1:
                refusals.add(rows[0][0], error)
                return []
        return [pair for row in rows for pair in encoded([row])]

    def records() -> Iterator[Any]:
        for rows in chunks(enumerate(data)):
            for place, (chosen, rejected) in encoded(rows):
                if chosen != rejected and chosen and rejected:
                    yield [list(map(as_record, side)) for side in (chosen, rejected)], data[place].margin, place

    pairs = Store(records(), lambda sides, *rest: Pair([[from_record(*own) for own in side] for side in sides], *rest))
    refusals.report(len(data))
    if not pairs:
        raise DataError("In every pair, chosen and rejected are the same tokens, so no pair is left.")
    if equal := len(data) - refusals.count - len(pairs):
        log.warning("Dropped %d pairs whose chosen and rejected are the same tokens.", equal)
    return pairs


def evaluate_pairs(data: Examples, results: Mapping[int, Mapping[str, float]]) -> Evaluation:
    """`results` are by row, and hold a `margin`. A row that was dropped has none."""
    rows = [results.get(row) or dict.fromkeys(next(iter(results.values()))) for row in range(len(data))]
    margins = [result["margin"] for result in results.values()]
    return Evaluation(
        len(data),
        means({name: [row[name] for row in rows] for name in rows[0]}),
        lambda i: dict(zip(("prompt", "chosen", "rejected"), data[i], strict=False)),
        rows.__getitem__,
        [row["margin"] and -row["margin"] for row in rows],
        [pictures.histogram("Margins of the held-out pairs", "chosen less rejected", margins)],
        {"count": len(results)} | ({"dropped": len(data) - len(results)} if len(results) < len(data) else {}),
    )


def preview_pair(pair: Pair, tokenizer: Any) -> list[PreviewItem]:
    return [
        (name, own, tokenizer) for name, side in zip(("chosen", "rejected"), pair.sides, strict=True) for own in side
    ]
