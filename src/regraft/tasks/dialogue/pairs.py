"""Preference pairs as tokens. They are tokenized before step 1, to drop those whose two sides are the same."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from typing import Any, NamedTuple

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.core.tokens import Tokens, as_record, from_record
from regraft.data.shapes.preferences import Preference
from regraft.data.shapes.reader import Examples
from regraft.data.store import Store, chunks
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, evaluation_of_means
from regraft.tasks.dialogue.refusals import Refusals
from regraft.training.objective import PreviewItem


class Pair(NamedTuple):
    sides: list[list[Tokens]]  # Chosen, then rejected. A chat may take a sequence for each of its turns.
    margin: float
    row: int  # Its index in the data.

    @property
    def sequences(self) -> list[Tokens]:
        return [sequence for side in self.sides for sequence in side]

    @property
    def lengths(self) -> list[int]:
        """How many tokens of each side are scored."""
        return [sum(len(sequence.labels) for sequence in side) for side in self.sides]


def encode_preferences(
    data: Examples, encode: Callable[[list[Preference]], list[list[list[Tokens]]]], bad_rows: str
) -> Store[Pair]:
    refusals = Refusals(bad_rows)

    def encode_or_refuse(rows: list[tuple[int, Preference]]) -> list[tuple[int, list[list[Tokens]]]]:
        """Encode the rows as a batch or, if that fails, one by one."""
        try:
            return list(zip((index for index, _ in rows), encode([row for _, row in rows]), strict=True))
        except DataError as error:
            if len(rows) == 1:
                refusals.add(rows[0][0], error)
                return []
        return [pair for row in rows for pair in encode_or_refuse([row])]

    def records() -> Iterator[Any]:
        for rows in chunks(enumerate(data), 16 if data.rows.media_kinds else 1024):  # A row may hold a file's bytes.
            for index, (chosen, rejected) in encode_or_refuse(rows):
                if chosen != rejected and chosen and rejected:
                    yield [list(map(as_record, side)) for side in (chosen, rejected)], data[index].margin, index

    pairs = Store(records(), lambda sides, *rest: Pair([list(starmap(from_record, side)) for side in sides], *rest))
    refusals.report(len(data))
    if not pairs:
        raise DataError("In every pair, chosen and rejected are the same tokens, so no pair is left.")
    if equal := len(data) - refusals.count - len(pairs):
        log.warning("Dropped %d pairs whose chosen and rejected are the same tokens.", equal)
    return pairs


def evaluate_pairs(data: Examples, results: Mapping[int, Mapping[str, float]]) -> Evaluation:
    """Build the evaluation from each row's `results`, which hold a `margin`. A dropped row has none."""
    rows = [results.get(row) or dict.fromkeys(next(iter(results.values()))) for row in range(len(data))]
    margins = [result["margin"] for result in results.values()]
    errors = [None if row["margin"] is None else -row["margin"] for row in rows]
    plot = histogram("Margins of the held-out pairs", "chosen less rejected", margins)
    counts = {"count": len(results)} | ({"dropped": len(data) - len(results)} if len(results) < len(data) else {})
    columns = ("prompt", "chosen", "rejected")
    evaluation = evaluation_of_means(rows, lambda i: dict(zip(columns, data[i], strict=False)), errors, plot)
    return replace(evaluation, extra_metrics=counts)


def preview_pair(pair: Pair, tokenizer: Any) -> list[PreviewItem]:
    sides = zip(("chosen", "rejected"), pair.sides, strict=True)
    return [(name, sequence, tokenizer) for name, side in sides for sequence in side]
