"""Evaluates a reranker on each query's own candidates, or on what a retriever finds in a corpus."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from regraft.core.errors import DataError
from regraft.core.media import Content
from regraft.core.progress import log
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import QUERY_ROWS
from regraft.data.store import Store, indices_by_key
from regraft.evaluation.result import Evaluation
from regraft.models.reranker import Reranker
from regraft.retrieval.collection import Collection
from regraft.retrieval.metrics import DEPTH, evaluate_rankings, evaluate_searches, ranking_metrics, search_to_depth
from regraft.retrieval.pipeline import best_first, rerank_scores
from regraft.retrieval.search import Retriever


class Slate(NamedTuple):
    """A query with its candidates, and the relevance of each."""

    query: Content
    documents: list[Content]
    gains: list[float]

    @property
    def pairs(self) -> list[tuple[Content, Content]]:
        return [(self.query, document) for document in self.documents]


def make_slates(data: Examples, max_negatives: int | None = None, quiet: bool = False) -> Store[Slate]:
    """A slate, best document first, for each query that has documents of different relevance."""

    def rankable() -> Iterator[Slate]:
        dropped = 0
        for query, documents, gains in _all_slates(data):
            end = None if max_negatives is None else sum(gain > 0 for gain in gains) + max_negatives
            if len(set(gains[:end])) > 1:
                yield Slate(query, documents[:end], gains[:end])
            else:
                dropped += 1
        if dropped and not quiet:
            log.warning("Left out %d queries that lack a better and a worse document.", dropped)

    if not (slates := Store(rankable(), Slate)):
        raise DataError("No query has both a better and a worse document. Add negatives with `regraft mine`.")
    return slates


def _all_slates(data: Examples) -> Iterator[Slate]:
    if data.shape is QUERY_ROWS:
        for row in data:
            negatives = [text for text in row.negatives if text not in row.positives]
            yield Slate(row.query, row.positives + negatives, [1.0] * len(row.positives) + [0.0] * len(negatives))
        return
    lowest = min(pair.score for pair in data)
    for query, indices in indices_by_key(pair.text1 for pair in data).items():
        pairs = sorted((data[index] for index in indices), key=lambda pair: -pair.score)
        yield Slate(query, [pair.text2 for pair in pairs], [pair.score - lowest for pair in pairs])


def evaluate_slates(model: Reranker, slates: Store[Slate], cutoffs: Sequence[int] = ()) -> Evaluation:
    # Reversed, so that a tie goes to the worse document and a constant model does not look perfect.
    scores = rerank_scores(model, ((slate.query, slate.documents[::-1]) for slate in slates), len(slates))
    rankings = list(map(best_first, scores))
    judged = [(ranking, dict(enumerate(slate.gains[::-1]))) for ranking, slate in zip(rankings, slates, strict=True)]
    return evaluate_rankings(
        [ranking_metrics(ranking, gains, recall_at=(), cutoffs=cutoffs) for ranking, gains in judged],
        judged,
        lambda i: {"query": slates[i].query, "relevant": slates[i].documents[0]},
        lambda i: slates[i].documents[::-1][rankings[i][0]],
    )


def evaluate_pipeline(
    model: Reranker, retriever: Retriever, data: Collection, top_k: int, cutoffs: Sequence[int]
) -> Evaluation:
    """The retriever's metrics, and those after its first `top_k` documents are reranked."""
    queries = [query.text for query in data.queries]
    rankings = search_to_depth(retriever, data, max(top_k, DEPTH, *cutoffs))
    candidates = ([data.corpus[index].text for index in ranking[:top_k]] for ranking in rankings)
    orders = map(best_first, rerank_scores(model, zip(queries, candidates, strict=True), len(data)))
    reranked = [[ranking[i] for i in order] + ranking[top_k:] for order, ranking in zip(orders, rankings, strict=True)]
    return evaluate_searches(data, reranked, cutoffs, rankings)
