"""Evaluates an embedder on scored pairs, query-positive rows or a BEIR folder."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.stats import rankdata

from regraft.io.shapes import Examples
from regraft.io.store import chunks, text_hash
from regraft.metrics import portrait
from regraft.metrics.correlation import correlations
from regraft.metrics.portrait import Evaluation
from regraft.progress import track
from regraft.retrieval.cache import cached_documents
from regraft.retrieval.collection import Collection, collect
from regraft.retrieval.embedder import Embedder, Role
from regraft.retrieval.ranking import first_relevant, ranking_metrics
from regraft.retrieval.search import Vectors, corpus_vectors, search
from regraft.retrieval.shapes import SCORED_PAIRS
from regraft.training.task import Metrics

Embed = Callable[[list[str], Role], Vectors]

DEPTH = 100


def is_scored(data: Examples | Collection) -> bool:
    return isinstance(data, Examples) and data.shape is SCORED_PAIRS


def measure(
    model: Embedder, data: Examples | Collection, dimensions: int | None, layers: int | None, cache: bool
) -> Metrics:
    """With `cache`, a BEIR corpus's vectors are kept on disk, for mining or reranking with the same model."""
    embed = partial(model.embed, dimensions=dimensions, layers=layers)
    documents = partial(embed, role="document")
    if isinstance(data, Examples):
        return _similarity(embed, data) if is_scored(data) else _retrieval(embed, documents, collect(data), data)
    cached = cached_documents(model, dimensions, layers) if cache else documents
    return _retrieval(embed, cached, data, None)


def _similarity(embed: Embed, data: Examples) -> Metrics:
    predicted, gold = [], []
    with track("Evaluating", len(data)) as advance:
        for pairs in chunks(data.rows):
            texts = [pair.text1 for pair in pairs] + [pair.text2 for pair in pairs]
            first, second = np.split(embed(texts, "query"), 2)
            predicted += (first * second).sum(1).tolist()
            gold += [pair.score for pair in pairs]
            advance(len(pairs), "")
    picture = portrait.scatter(
        "Similarity against the gold score", "gold score", "cosine", zip(gold, predicted, strict=True)
    )
    worst = portrait.worst(
        np.abs(rankdata(predicted) - rankdata(gold)), lambda i: data.rows[i]._asdict() | {"cosine": predicted[i]}
    )
    return Evaluation({**correlations(predicted, gold), "count": len(data)}, [picture], worst)


def _retrieval(
    embed: Embed, documents: Callable[[list[str]], Vectors], collection: Collection, rows: Examples | None
) -> Metrics:
    queries = embed([query.text for query in collection.queries], "query")
    # Each row's own documents are scored as the corpus goes by, so that none is embedded twice.
    askers: dict[int, list[int]] = {}
    for number, row in enumerate(rows.rows if rows else ()):
        for text in (*row.positives, *row.negatives) if row.negatives else ():
            askers.setdefault(text_hash(text), []).append(number)
    scores: dict[tuple[int, int], float] = {}

    def embed_documents(texts: list[str]) -> Vectors:
        vectors = documents(texts)
        for key, vector in zip(map(text_hash, texts), vectors, strict=True):
            scores.update({(number, key): float(queries[number] @ vector) for number in askers.get(key, ())})
        return vectors

    hits = search(queries, corpus_vectors(collection.corpus, embed_documents), DEPTH)
    gains = (query.gains for query in collection.queries)
    metrics: Metrics = {**ranking_metrics(zip(hits.places.tolist(), gains, strict=True))}
    wins = [
        scores[number, text_hash(positive)] > max(scores[number, text_hash(text)] for text in row.negatives)
        for number, row in enumerate(rows.rows if rows else ())
        if row.negatives
        for positive in row.positives
    ]
    metrics |= ({"accuracy": sum(wins) / len(wins)} if wins else {}) | {"count": len(collection)}
    ranks = [
        first_relevant(found, query.gains)
        for found, query in zip(hits.places.tolist(), collection.queries, strict=True)
    ]

    def describe(i: int) -> dict[str, object]:
        text, gains = collection.queries[i]
        wanted, first = (
            collection.corpus[place].text for place in (max(gains, key=gains.__getitem__), int(hits.places[i, 0]))
        )
        return {"query": text, "rank": ranks[i], "relevant": wanted, "found first": first}

    return Evaluation(metrics, [portrait.rank_histogram(ranks)], portrait.worst(ranks, describe))
