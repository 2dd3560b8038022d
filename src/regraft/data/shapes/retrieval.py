"""The shapes that hold texts to compare: scored pairs, and queries with their documents."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import DataError
from regraft.data import cells
from regraft.data.shapes.reader import Examples, Shape
from regraft.data.store import indices_by_key, text_hash

Names = dict[str, tuple[str, ...]]
QUERY_NAMES = ("query", "question", "anchor", "text")


class ScoredPair(NamedTuple):
    text1: str
    text2: str
    score: float


class QueryRow(NamedTuple):
    query: str
    positives: list[str]
    negatives: list[str]
    teacher_scores: Sequence[float] = ()  # The positives' scores, and then the negatives'.
    neighborhood: str | None = None  # Rows with the same one share many documents, and are batched together.


class TextRow(NamedTuple):
    text: str


def _scored_pair(row: Mapping[str, Any]) -> ScoredPair:
    first, second = cells.text(row["text1"], "text1"), cells.text(row["text2"], "text2")
    return ScoredPair(first, second, cells.number(row["score"], "score"))


def _pair(row: Mapping[str, Any]) -> tuple[str, str]:
    return cells.text(row["query"], "query"), cells.text(row["document"], "document", may_be_empty=True)


def _labelled_pair(row: Mapping[str, Any]) -> ScoredPair:
    return ScoredPair(*_pair(row), cells.number(row["score"], "label"))


def _split_scores(cell: Any) -> list[Any]:
    """A cell may hold a list of numbers as text, written by JSON or by NumPy."""
    if isinstance(cell, str) and cell.startswith("["):
        return cell.strip("[] ").replace(",", " ").split()
    return cells.ensure_list(cell)


def _query_row(row: Mapping[str, Any]) -> tuple[Any, ...]:
    query, positives = cells.text(row["query"], "query"), cells.texts(row["positive"], "positive")
    if not positives:
        raise cells.BadRow("positive is missing or empty")
    negatives = [text for cell in row["negative"] for text in cells.texts(cell, "negative")]
    score_lists = (_split_scores(cell) for cell in row["teacher_scores"] if not cells.is_blank(cell))
    scores = [cells.number(score, "a teacher's score") for cell in score_lists for score in cell]
    if not scores:
        return query, positives, negatives  # Unset fields are not stored, and so not fingerprinted.
    if len(positives) == 1 and len(scores) == len(negatives):  # They are the positive's margins over the negatives.
        scores = [0.0, *(-score for score in scores)]
    if len(scores) != len(positives) + len(negatives):
        raise cells.BadRow(f"there are {len(scores)} teacher's scores for {len(positives) + len(negatives)} documents")
    neighborhood = None if cells.is_blank(row["neighborhood"]) else cells.label_of(row["neighborhood"])
    return QueryRow(query, positives, negatives, scores, neighborhood)


SCORED_NAMES: Names = {f"text{n}": (f"text{n}", f"text_{n}", f"sentence{n}", f"sentence_{n}") for n in (1, 2)}
PAIR_NAMES: Names = {"query": ("query", "question"), "document": ("document", "passage")}
POSITIVE_NAMES: Names = {"query": QUERY_NAMES, "positive": ("positive", "positives", "pos", "pos_doc")}
SCORE = {"score": ("score", "label")}
NEGATIVE = {"negative": ("negative", "neg", "neg_doc", "hard_negative", "hard_neg")}
NEGATIVE_LIKE = r"(.*_)?neg(ative)?s?(_?\d+|_(doc|text|passage|ctx|context|sentence|answer)s?)?|contradiction|rejected"
GRADE_LIKE = r"label|score|relevance|similarity|(is_)?(duplicate|relevant|match|paraphrase)"
PAIR_HINTS = {NEGATIVE_LIKE: "Give the rows as `query`, `positive` and `negative`, by data.columns."}
QUERY_HINTS = {
    NEGATIVE_LIKE: "Set data.columns.negative={}, or a list of all such columns.",
    GRADE_LIKE: "To train on it, name the texts by data.columns.text1 and data.columns.text2. "
    "If it lists a teacher's scores for the row's documents, set data.columns.teacher_scores={}.",
    "prompt|instruction": "Join it to each query, or give one for all as model.prompts.query.",
}

SCORED_PAIRS = Shape(
    "scored pairs", ScoredPair, _scored_pair, SCORED_NAMES | SCORE, numbers=("score",), unused_column_hints=PAIR_HINTS
)
LABELLED_PAIRS = replace(SCORED_PAIRS, name="labelled pairs", parse=_labelled_pair, required=PAIR_NAMES | SCORE)
QUERY_ROWS = Shape(
    "queries with positives",
    QueryRow,
    _query_row,
    POSITIVE_NAMES,
    NEGATIVE | {"teacher_scores": ("teacher_scores",), "neighborhood": ("neighborhood",)},
    numbered=("negative", "teacher_scores"),
    unused_column_hints=QUERY_HINTS,
)
PAIRS = Shape("pairs", tuple, _pair, PAIR_NAMES, passes_media=True)
TEXTS = Shape(
    "texts",
    TextRow,
    lambda row: TextRow(cells.text(row["text"], "text", may_be_empty=True)),
    {"text": ("text",)},
    last_resort=True,
    takes_documents=True,
    passes_media=True,
)


def has_teacher_scores(data: Examples) -> bool:
    if data.shape is not QUERY_ROWS or "teacher_scores" not in data.column_usage.used.values():
        return False
    if missing := sum(not row.teacher_scores for row in data):
        raise DataError(f"{missing} rows have no teacher's scores. To train without any, name them in data.unused.")
    return True


class PositiveIndex:
    """Indexes a data set's (query, positive) pairs: each one's row and slot, and all the positives of a query."""

    def __init__(self, rows: Iterable[QueryRow]) -> None:
        entry = np.dtype([("row", "u4"), ("slot", "u4"), ("query", "u8"), ("positive", "u8")])
        entries = (
            (number, slot, text_hash(row.query), text_hash(positive))
            for number, row in enumerate(rows)
            for slot, positive in enumerate(row.positives)
        )
        pairs = np.fromiter(entries, entry)
        self.rows, self.slots = pairs["row"].copy(), pairs["slot"].copy()
        order = np.argsort(pairs["query"])
        self._queries, self._positives = pairs["query"][order], pairs["positive"][order]

    def __len__(self) -> int:
        return len(self.rows)

    def known(self, queries: list[str], candidates: list[str]) -> NDArray[np.bool_]:
        """[queries, candidates]: whether the data set gives the candidate as a positive of the query."""
        columns = indices_by_key(map(text_hash, candidates))
        hashes = np.array([text_hash(query) for query in queries], np.uint64)
        starts, ends = self._queries.searchsorted(hashes, "left"), self._queries.searchsorted(hashes, "right")
        known = np.zeros((len(queries), len(candidates)), bool)
        for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
            for positive in columns.keys() & self._positives[start:end].tolist():
                known[row, columns[positive]] = True
        return known
