"""Evaluates a reranker on each query's own candidates, or on what a retriever finds in a corpus."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import QUERY_ROWS
from regraft.data.store import Store
from regraft.evaluation.result import Evaluation
from regraft.models.reranker import Reranker
from regraft.retrieval.collection import Collection
from regraft.retrieval.metrics import DEPTH, evaluate_rankings, evaluate_searches, first_relevant, ranking_metrics
from regraft.retrieval.pipeline import best_first, rerank_scores
from regraft.retrieval.search import Retriever


class Slate(NamedTuple):
    """A query with its candidates, and the relevance of each."""

    query: str
    documents: list[str]
    gains: list[float]


def slates(data: Examples, negatives: int | None = None, quiet: bool = False) -> Store[Slate]:
    """The queries that have candidates to put in order, each with at most so many irrelevant ones."""

    def all_slates() -> Iterator[Slate]:
        if data.shape is QUERY_ROWS:
            for row in data.rows:
                others = [text for text in row.negatives if text not in row.positives]
                yield Slate(row.query, row.positives + others, [1.0] * len(row.positives) + [0.0] * len(others))
            return
        places: dict[str, list[int]] = {}
        for place, pair in enumerate(data.rows):
            places.setdefault(pair.text1, []).append(place)
        floor = min(pair.score for pair in data.rows)
        for query, members in places.items():
            pairs = sorted((data.rows[place] for place in members), key=lambda pair: -pair.score)
            yield Slate(query, [pair.text2 for pair in pairs], [pair.score - floor for pair in pairs])

    total = 0

    def usable() -> Iterator[Slate]:
        nonlocal total
        for query, documents, gains in all_slates():
            total += 1
            end = None if negatives is None else sum(gain > 0 for gain in gains) + negatives
            if len(set(gains[:end])) > 1:
                yield Slate(query, documents[:end], gains[:end])

    kept = Store(usable(), Slate)
    if not kept:
        raise DataError("No query has both a better and a worse document. Add negatives with `regraft mine`.")
    if len(kept) < total and not quiet:
        log.warning("Left out %d queries that lack a better and a worse document.", total - len(kept))
    return kept


def evaluate_slates(model: Reranker, queries: Store[Slate], cutoffs: Sequence[int] = ()) -> Evaluation:
    # Reversed, so that a tie goes to the worse document and a constant model does not look perfect.
    orders = list(
        map(best_first, rerank_scores(model, ((own.query, own.documents[::-1]) for own in queries), len(queries)))
    )
    judged = [(order, dict(enumerate(slate.gains[::-1]))) for order, slate in zip(orders, queries, strict=True)]
    return evaluate_rankings(
        [ranking_metrics(*own, recall_at=(), cutoffs=cutoffs) for own in judged],
        [first_relevant(*own) for own in judged],
        lambda i: {"query": queries[i].query, "relevant": queries[i].documents[0]},
        lambda i: queries[i].documents[::-1][orders[i][0]],
    )


def evaluate_pipeline(
    model: Reranker, retriever: Retriever, data: Collection, top_k: int, cutoffs: Sequence[int]
) -> Evaluation:
    """The retriever's figures, and those after its first `top_k` documents are put in the reranker's order."""
    found = retriever.search([query.text for query in data.queries], max(top_k, DEPTH, *cutoffs)).indices.tolist()
    tops = (
        (query.text, [data.corpus[p].text for p in places[:top_k]])
        for query, places in zip(data.queries, found, strict=True)
    )
    orders = map(best_first, rerank_scores(model, tops, len(data)))
    reranked = [[places[i] for i in order] + places[top_k:] for order, places in zip(orders, found, strict=True)]
    return evaluate_searches(data, reranked, found, cutoffs)
