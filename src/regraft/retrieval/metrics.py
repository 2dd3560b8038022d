"""Retrieval metrics for one query, as trec_eval defines them. `gains` maps a document to its relevance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from regraft.core.media import Content
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, evaluation_of_means
from regraft.retrieval.collection import Collection

DEPTH = 100
Gains = Mapping[int, float]
Rankings = Sequence[tuple[Sequence[int], Gains]]  # Each query's ranking and gains.


def _relevant_ranks(ranked: Sequence[int], gains: Gains) -> list[int]:
    """The ranks of the relevant documents, counted from 1."""
    return [rank for rank, document in enumerate(ranked, 1) if gains.get(document, 0) > 0]


def ndcg(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    def dcg(ranked_gains: Sequence[float]) -> float:
        return sum(gain / math.log2(rank + 1) for rank, gain in enumerate(ranked_gains[:depth], 1))

    return dcg([gains.get(document, 0) for document in ranked]) / dcg(sorted(gains.values(), reverse=True))


def reciprocal_rank(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    return 1 / min(_relevant_ranks(ranked[:depth], gains), default=math.inf)


def recall(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    return len(_relevant_ranks(ranked[:depth], gains)) / sum(gain > 0 for gain in gains.values())


def precision(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    return len(_relevant_ranks(ranked[:depth], gains)) / depth


def average_precision(ranked: Sequence[int], gains: Gains, depth: int) -> float:
    ranks = _relevant_ranks(ranked[:depth], gains)
    return sum(hits / rank for hits, rank in enumerate(ranks, 1)) / sum(gain > 0 for gain in gains.values())


METRICS = {"ndcg": ndcg, "mrr": reciprocal_rank, "recall": recall, "precision": precision, "map": average_precision}


def ranking_metrics(
    ranked: Sequence[int], gains: Gains, recall_at: Sequence[int] = (10, DEPTH), cutoffs: Sequence[int] = ()
) -> dict[str, float]:
    """The default metrics, and every metric at each of `cutoffs`."""
    wanted = [("ndcg", 10), ("mrr", 10), *product(["recall"], recall_at), *product(METRICS, cutoffs)]
    return {f"{name}@{depth}": METRICS[name](ranked, gains, depth) for name, depth in wanted}


def evaluate_rankings(
    rows: list[dict[str, float]],
    judged: Rankings,
    inputs: Callable[[int], dict[str, Content]],
    best: Callable[[int], Content],
) -> Evaluation:
    """Build an evaluation from each query's metrics. `inputs` and `best` give its inputs and top-ranked text."""
    ranks = [min(_relevant_ranks(ranked, gains), default=len(ranked) + 1) for ranked, gains in judged]
    plot = histogram("Where the first relevant document comes", "rank (20 for any later)", (min(r, 20) for r in ranks))
    evaluation = evaluation_of_means(rows, inputs, ranks, plot)
    return replace(evaluation, results=lambda i: {"rank": ranks[i], "first": best(i), **rows[i]})


def evaluate_searches(
    data: Collection, rankings: list[list[int]], cutoffs: Sequence[int], before_reranking: Sequence[list[int]] = ()
) -> Evaluation:
    """Evaluate the rankings, each of which is one query's corpus indices, best first."""
    judged = [(ranking, query.gains) for ranking, query in zip(rankings, data.queries, strict=True)]
    rows = [ranking_metrics(ranking, gains, cutoffs=cutoffs) for ranking, gains in judged]
    for row, ranking, query in zip(rows, before_reranking, data.queries, strict=False):
        metrics = ranking_metrics(ranking, query.gains, cutoffs=cutoffs)
        row |= {f"retriever/{name}": value for name, value in metrics.items()}

    def inputs(i: int) -> dict[str, Content]:
        text, gains = data.queries[i]
        return {"query": text, "relevant": data.corpus[max(gains, key=gains.__getitem__)].text}

    return evaluate_rankings(rows, judged, inputs, lambda i: data.corpus[rankings[i][0]].text)
