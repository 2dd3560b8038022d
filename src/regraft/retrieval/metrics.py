"""Retrieval metrics for one query, as trec_eval defines them. `gains` maps a document to its relevance."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product

from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import means
from regraft.retrieval.collection import Collection

DEPTH = 100
Gains = Mapping[int, float]


def ndcg(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    def dcg(ranked_gains: Sequence[float]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(ranked_gains[:depth], 1))

    return dcg([gains.get(document, 0) for document in ranked]) / dcg(sorted(gains.values(), reverse=True))


def reciprocal_rank(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    return next((1 / rank for rank, document in enumerate(ranked[:depth], 1) if gains.get(document, 0) > 0), 0.0)


def recall(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    relevant = {document for document, gain in gains.items() if gain > 0}
    return len(relevant.intersection(ranked[:depth])) / len(relevant)


def precision(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    return sum(gains.get(document, 0) > 0 for document in ranked[:depth]) / depth


def average_precision(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    ranks = [rank for rank, document in enumerate(ranked[:depth], 1) if gains.get(document, 0) > 0]
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / sum(gain > 0 for gain in gains.values())


METRICS = {"ndcg": ndcg, "mrr": reciprocal_rank, "recall": recall, "precision": precision, "map": average_precision}


def ranking_metrics(
    ranked: Sequence[int], gains: Gains, recall_at: Sequence[int] = (10, DEPTH), cutoffs: Sequence[int] = ()
) -> dict[str, float]:
    """The default metrics, and every metric at each of `cutoffs`."""
    wanted = [("ndcg", 10), ("mrr", 10), *product(["recall"], recall_at), *product(METRICS, cutoffs)]
    return {f"{name}@{depth}": METRICS[name](ranked, gains, depth) for name, depth in wanted}


def first_relevant_rank(ranked: Sequence[int], gains: Gains) -> int:
    """Counted from 1. One past the end if no document is relevant."""
    return next((rank for rank, document in enumerate(ranked, 1) if gains.get(document, 0) > 0), len(ranked) + 1)


def evaluate_rankings(
    rows: list[dict[str, float]], ranks: list[int], inputs: Callable[[int], dict[str, str]], best: Callable[[int], str]
) -> Evaluation:
    """From each query's metrics, the rank of its first relevant document, and the text that was ranked best."""
    title, axis = "Where the first relevant document comes", "rank (20 for any later)"
    return Evaluation(
        len(rows),
        means({name: [row[name] for row in rows] for name in rows[0]}),
        inputs,
        lambda i: {"rank": ranks[i], "first": best(i), **rows[i]},
        ranks,
        [histogram(title, axis, (min(rank, 20) for rank in ranks))],
    )


def evaluate_searches(
    data: Collection, rankings: list[list[int]], cutoffs: Sequence[int], before_reranking: Sequence[list[int]] = ()
) -> Evaluation:
    """A ranking is one query's corpus indices, best first."""
    judged = [(ranking, query.gains) for ranking, query in zip(rankings, data.queries, strict=True)]
    rows = [ranking_metrics(ranking, gains, cutoffs=cutoffs) for ranking, gains in judged]
    for row, ranking, query in zip(rows, before_reranking, data.queries, strict=False):
        metrics = ranking_metrics(ranking, query.gains, cutoffs=cutoffs)
        row |= {f"retriever/{name}": value for name, value in metrics.items()}

    def inputs(i: int) -> dict[str, str]:
        text, gains = data.queries[i]
        return {"query": text, "relevant": data.corpus[max(gains, key=gains.__getitem__)].text}

    ranks = [first_relevant_rank(ranking, gains) for ranking, gains in judged]
    return evaluate_rankings(rows, ranks, inputs, lambda i: data.corpus[rankings[i][0]].text)
