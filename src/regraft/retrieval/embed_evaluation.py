"""Evaluates an embedder on scored pairs, query-positive rows or a BEIR folder."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.stats import rankdata

from regraft.evaluation import pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, pearson, spearman
from regraft.io.shapes import Examples
from regraft.io.store import chunks, text_hash
from regraft.progress import track
from regraft.retrieval.cache import cached_documents
from regraft.retrieval.collection import Collection, collect
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.ranking import DEPTH, evaluate_searches
from regraft.retrieval.search import Embed, Vectors, corpus_vectors, search
from regraft.retrieval.shapes import SCORED_PAIRS


def is_scored(data: Examples | Collection) -> bool:
    return isinstance(data, Examples) and data.shape is SCORED_PAIRS


def evaluate_embedder(model: Embedder, data: Examples | Collection, cache: bool = False, **cut: Any) -> Evaluation:
    """`cut` is `dimensions` and `layers`. With `cache`, a BEIR corpus's vectors are kept on disk for later commands."""
    queries, documents = partial(model.embed, role="query", **cut), partial(model.embed, role="document", **cut)
    if isinstance(data, Examples):
        return _similarity(model, queries, data) if is_scored(data) else _among_rows(model, queries, documents, data)
    corpus = corpus_vectors(data.corpus, cached_documents(model, **cut) if cache else documents)
    vectors = model.embed([query.text for query in data.queries], "query", **cut)
    hits = search(vectors, corpus, DEPTH, None, model.comparison, model.device)
    return evaluate_searches(data, hits.places.tolist())


def _similarity(model: Embedder, embed: Embed, data: Examples) -> Evaluation:
    name, cosines = str(model.settings.similarity), list[float]()
    with track("Evaluating", len(data)) as advance:
        for pairs in chunks(data):
            first, second = np.split(embed([pair.text1 for pair in pairs] + [pair.text2 for pair in pairs]), 2)
            cosines += model.paired(first, second).tolist()
            advance(len(pairs), "")
    predicted, gold = np.array(cosines), np.array([pair.score for pair in data])
    picture = pictures.scatter("Similarity against the gold score", "gold", name, zip(gold, cosines, strict=True))
    faults = np.abs(rankdata(predicted) - rankdata(gold)).tolist()

    def measure(counts: Counts) -> dict[str, Values]:
        return {"spearman": spearman(counts, predicted, gold), "pearson": pearson(counts, predicted, gold)}

    results = [{name: cosine} for cosine in cosines]
    return Evaluation(len(data), measure, lambda i: data[i]._asdict(), results.__getitem__, faults, [picture])


def _among_rows(model: Embedder, embed_queries: Embed, embed_documents: Embed, rows: Examples) -> Evaluation:
    """Each query against all the rows' documents. `accuracy` is how often a positive beats its row's negatives."""
    collection, scores = collect(rows), dict[tuple[int, int], float]()
    queries = embed_queries([query.text for query in collection.queries])
    askers: dict[int, list[int]] = {}
    for number, row in enumerate(rows):
        for text in (*row.positives, *row.negatives) if row.negatives else ():
            askers.setdefault(text_hash(text), []).append(number)

    def embed_and_score(texts: list[str]) -> Vectors:
        """Each row's own documents are scored as the corpus goes by, so that none is embedded twice."""
        vectors = embed_documents(texts)
        for key, vector in zip(map(text_hash, texts), vectors, strict=True):
            numbers = askers.get(key, [])
            scores.update(
                zip(((own, key) for own in numbers), model.paired(queries[numbers], vector).tolist(), strict=True)
            )
        return vectors

    hits = search(
        queries, corpus_vectors(collection.corpus, embed_and_score), DEPTH, None, model.comparison, model.device
    )
    searches, (wins, contests) = evaluate_searches(collection, hits.places.tolist()), np.zeros((2, len(rows)))
    for number, row in enumerate(rows):
        if row.negatives:
            rival = max(scores[number, text_hash(text)] for text in row.negatives)
            wins[number] = sum(scores[number, text_hash(text)] > rival for text in row.positives)
            contests[number] = len(row.positives)

    def measure(counts: Counts) -> dict[str, Values]:
        return searches.measure(counts) | {"accuracy": divide(counts @ wins, counts @ contests)}

    return replace(searches, measure=measure) if contests.any() else searches
