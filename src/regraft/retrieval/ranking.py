"""Retrieval metrics for one query, as trec_eval defines them. `gains` maps a document to its relevance."""

import math
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean


def ndcg(ranked: Sequence[int], gains: Mapping[int, float], depth: int) -> float:
    def discounted(values: Sequence[float]) -> float:
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(values[:depth]))

    return discounted([gains.get(document, 0) for document in ranked]) / discounted(sorted(gains.values())[::-1])


def reciprocal_rank(ranked: Sequence[int], gains: Mapping[int, float], depth: int) -> float:
    return next((1 / rank for rank, document in enumerate(ranked[:depth], 1) if gains.get(document, 0) > 0), 0.0)


def recall(ranked: Sequence[int], gains: Mapping[int, float], depth: int) -> float:
    relevant = {document for document, gain in gains.items() if gain > 0}
    return len(relevant.intersection(ranked[:depth])) / len(relevant)


def ranking_metrics(queries: Iterable[tuple[Sequence[int], Mapping[int, float]]]) -> dict[str, float]:
    """Means over queries, each given as its ranked documents and their gains."""
    rows = [(ndcg(r, g, 10), reciprocal_rank(r, g, 10), recall(r, g, 10), recall(r, g, 100)) for r, g in queries]
    names = ("ndcg@10", "mrr@10", "recall@10", "recall@100")
    return {name: fmean(values) for name, values in zip(names, zip(*rows, strict=True), strict=True)}


def first_relevant(ranked: Sequence[int], gains: Mapping[int, float]) -> int:
    """Its rank, from 1. One past the end if there is none."""
    return next((rank for rank, document in enumerate(ranked, 1) if gains.get(document, 0) > 0), len(ranked) + 1)
