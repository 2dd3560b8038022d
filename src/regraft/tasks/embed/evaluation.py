"""Evaluates an embedder on scored pairs, query-positive rows or a BEIR folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from regraft.core.progress import track
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import SCORED_PAIRS
from regraft.data.store import Store, chunks, text_hash
from regraft.evaluation import plots as pictures
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.evaluation.statistics import Counts, Values, divide, pearson, spearman
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.bm25 import Bm25Retriever
from regraft.retrieval.collection import Collection, make_collection
from regraft.retrieval.metrics import DEPTH, evaluate_searches
from regraft.retrieval.search import EmbeddingRetriever, Retriever, ScoreRecorder, top


def is_scored(data: Examples | Collection) -> bool:
    return isinstance(data, Examples) and data.shape is SCORED_PAIRS


def evaluate_embedder(model: Embedder, data: Examples | Collection, **cut: Any) -> Evaluation:
    """With no cache. `cut` is `dimensions` and `layers`."""
    if isinstance(data, Examples) and is_scored(data):
        return _similarity(model, partial(model.embed, role="query", **cut), data)
    return evaluate_retriever(lambda corpus: EmbeddingRetriever(model, corpus, False, **cut), data)


def evaluate_retriever(
    make_retriever: Callable[[Store[Any]], Retriever], data: Examples | Collection, cutoffs: Sequence[int] = ()
) -> Evaluation:
    if isinstance(data, Examples):
        return _among_rows(make_retriever, data, cutoffs)
    hits = make_retriever(data.corpus).search([query.text for query in data.queries], max([DEPTH, *cutoffs]))
    return evaluate_searches(data, hits.indices.tolist(), None, cutoffs)


def beside_bm25(data: Examples | Collection) -> Evaluator:
    """For a run. BM25's figures are found once, and are for its report."""
    lexical = cache(lambda: evaluate_retriever(Bm25Retriever, data).metrics)
    return lambda model: replace(evaluate_embedder(model, data), baselines={"BM25": lexical()})


def _similarity(model: Embedder, embed: Callable[[list[str]], Any], data: Examples) -> Evaluation:
    name, cosines = str(model.settings.similarity), list[float]()
    with track("Evaluating", len(data)) as advance:
        for pairs in chunks(data):
            vectors = embed([pair.text1 for pair in pairs] + [pair.text2 for pair in pairs])
            cosines += model.paired(vectors[: len(pairs)], vectors[len(pairs) :]).tolist()
            advance(len(pairs), "")
    predicted, gold = np.array(cosines), np.array([pair.score for pair in data])
    picture = pictures.scatter("Similarity against the gold score", "gold", name, zip(gold, cosines, strict=True))
    from scipy.stats import rankdata  # It takes a second to import.

    faults = np.abs(rankdata(predicted) - rankdata(gold)).tolist()

    def measure(counts: Counts) -> dict[str, Values]:
        return {"spearman": spearman(counts, predicted, gold), "pearson": pearson(counts, predicted, gold)}

    results = [{name: cosine} for cosine in cosines]
    return Evaluation(len(data), measure, lambda i: data[i]._asdict(), results.__getitem__, faults, [picture])


def _among_rows(
    make_retriever: Callable[[Store[Any]], Retriever], rows: Examples, cutoffs: Sequence[int]
) -> Evaluation:
    """Each query against all the rows' documents. `accuracy` is how often a positive beats its row's negatives."""
    collection = make_collection(rows)
    places = {text_hash(document.text): place for place, document in enumerate(collection.corpus)}
    own = [[places[text_hash(text)] for text in (*row.positives, *row.negatives)] for row in rows]
    # Each row's own documents are scored as the corpus goes by, so that none is embedded twice.
    picked = ScoreRecorder(make_retriever(collection.corpus).scores([query.text for query in collection.queries]), own)
    hits = top(picked.scores, max([DEPTH, *cutoffs]))
    searches = evaluate_searches(collection, hits.indices.tolist(), None, cutoffs)
    wins, contests = np.zeros((2, len(rows)))
    for number, (row, scores) in enumerate(zip(rows, picked.found, strict=True)):
        if row.negatives:
            contests[number] = count = len(row.positives)
            wins[number] = (scores[:count] > scores[count:].max()).sum()

    def measure(counts: Counts) -> dict[str, Values]:
        return searches.measure(counts) | {"accuracy": divide(counts @ wins, counts @ contests)}

    return replace(searches, measure=measure) if contests.any() else searches
