"""Preference pairs as tokens, prepared once so that those with nothing to teach are known before step 1."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from regraft.errors import DataError
from regraft.io.shapes import Examples
from regraft.io.store import Store, chunks
from regraft.metrics import portrait
from regraft.metrics.portrait import Evaluation
from regraft.preference.shapes import Preference
from regraft.progress import log
from regraft.tasks.base import Shown
from regraft.tokens import Dialogue, Tokens, as_record, common_prefix, from_record


class Pair(NamedTuple):
    sides: tuple[Tokens, Tokens]  # Chosen, then rejected.
    margin: float
    chosen_is_longer: bool  # In characters, before any cut.


def encode_preferences(
    data: Examples, encode: Callable[[list[Preference]], list[tuple[Tokens, Tokens]]]
) -> Store[Pair]:
    def records() -> Iterator[Any]:
        for rows in chunks(data.rows):
            for row, (chosen, rejected) in zip(rows, encode(rows), strict=True):
                if chosen != rejected:
                    sides = as_record(chosen), as_record(rejected)
                    yield sides, row.margin, _characters(row.chosen) > _characters(row.rejected)

    pairs = Store(records(), _pair)
    if not pairs:
        raise DataError("In every pair, chosen and rejected are the same tokens, so no pair is left.")
    if len(pairs) < len(data):
        log.warning("Dropped %d pairs whose chosen and rejected are the same tokens.", len(data) - len(pairs))
    return pairs


def portray(metrics: Mapping[str, Any], margins: list[float], pairs: Store[Pair], tokenizer: Any) -> Evaluation:
    def describe(i: int) -> dict[str, object]:
        chosen, rejected = ((*side.ids, *side.labels[-1:]) for side in pairs[i].sides)
        shared = common_prefix(chosen, rejected)
        texts = map(tokenizer.decode, (chosen[:shared], chosen[shared:], rejected[shared:]))
        return dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) | {"margin": margins[i]}

    picture = portrait.histogram("Margins of the held-out pairs", "chosen less rejected", margins)
    return Evaluation(metrics, [picture], portrait.worst([-margin for margin in margins], describe))


def preview_pair(pair: Pair, tokenizer: Any) -> list[Shown]:
    return [("chosen", pair.sides[0], tokenizer), ("rejected", pair.sides[1], tokenizer)]


def _pair(sides: list[Any], margin: float, chosen_is_longer: bool) -> Pair:
    chosen, rejected = (from_record(*side) for side in sides)
    return Pair((chosen, rejected), margin, chosen_is_longer)


def _characters(answer: Dialogue) -> int:
    return len(answer) if isinstance(answer, str) else sum(len(message["content"]) for message in answer)
