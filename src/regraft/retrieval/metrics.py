"""Retrieval metrics for one query, as trec_eval defines them. `gains` maps a document to its relevance."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product

from regraft.core.media import Content
from regraft.evaluation.plots import histogram
from regraft.evaluation.result import Evaluation, evaluation_of_means
from regraft.retrieval.collection import Collection
from regraft.retrieval.label_finder import Label
from regraft.retrieval.search import Retriever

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
    ranks = [min(_relevant_ranks(ranked, gains), default=max(len(ranked), DEPTH) + 1) for ranked, gains in judged]
    plot = histogram("Where the first relevant document comes", "rank (20 for any later)", (min(r, 20) for r in ranks))
    evaluation = evaluation_of_means(rows, inputs, ranks, plot)
    return replace(evaluation, results=lambda i: {"rank": ranks[i], "first": best(i), **rows[i]})


def rank_labels(ranked: Sequence[int], labels: Sequence[Label]) -> tuple[list[int], Gains]:
    """A ranking and its gains, in which each label is one document, numbered from -1 down.

    A label stands where its first passage does. Its later ones take no rank, or shorter passages would push the other
    labels down. Labels that one passage holds take a rank each.
    """
    held_by: dict[int, list[int]] = {}
    retrieved = set(ranked)
    for number, label in enumerate(labels, 1):
        for passage in retrieved.intersection(label.passages):
            held_by.setdefault(passage, []).append(-number)
    units = dict.fromkeys(unit for passage in ranked for unit in held_by.get(passage, [passage]))
    return list(units), dict.fromkeys(range(-len(labels), 0), 1.0)


def search_to_depth(retriever: Retriever, data: Collection, depth: int) -> list[list[int]]:
    """Each query's ranking, which is `depth` long even without its labels' later passages, if that could find more."""
    rankings = retriever.rankings([query.text for query in data.queries], depth)
    short = []
    for i, labels in enumerate(data.labels_by_query() if data.labels else ()):
        ranked, gains = rank_labels(rankings[i], labels)
        if len(ranked) < len(rankings[i]) and gains.keys() - ranked:
            short.append(i)
    if short:
        k = depth + max(len(data[i].gains) for i in short)
        for i, ranking in zip(short, retriever.rankings([data[i].text for i in short], k), strict=True):
            rankings[i] = ranking
    return rankings


def _judge(data: Collection, rankings: Sequence[list[int]]) -> Rankings:
    if data.labels:
        return list(map(rank_labels, rankings, data.labels_by_query()))
    return [(ranking, query.gains) for ranking, query in zip(rankings, data.queries, strict=False)]


def evaluate_searches(
    data: Collection, rankings: list[list[int]], cutoffs: Sequence[int], before_reranking: Sequence[list[int]] = ()
) -> Evaluation:
    """Evaluate the rankings, each of which is one query's corpus indices, best first."""
    judged = _judge(data, rankings)
    rows = [ranking_metrics(ranking, gains, cutoffs=cutoffs) for ranking, gains in judged]
    for row, (ranking, gains) in zip(rows, _judge(data, before_reranking), strict=False):
        metrics = ranking_metrics(ranking, gains, cutoffs=cutoffs)
        row |= {f"retriever/{name}": value for name, value in metrics.items()}

    def inputs(i: int) -> dict[str, Content]:
        text, gains = data.queries[i]
        return {"query": text, "relevant": data.corpus[max(gains, key=gains.__getitem__)].text}

    return evaluate_rankings(rows, judged, inputs, lambda i: data.corpus[rankings[i][0]].text if rankings[i] else "")
