"""Evaluates an embedder on scored pairs, query-positive rows or a BEIR folder."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeGuard

import numpy as np

from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import SCORED_PAIRS
from regraft.data.store import Store, text_hash, tracked_chunks
from regraft.evaluation import plots
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.evaluation.statistics import Counts, Values, divide, pearson, spearman
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.bm25 import Bm25Retriever
from regraft.retrieval.collection import Collection, make_collection
from regraft.retrieval.metrics import DEPTH, evaluate_searches, search_to_depth
from regraft.retrieval.search import EmbeddingRetriever, Retriever, ScoreRecorder, top_hits


def is_scored(data: Examples | Collection) -> TypeGuard[Examples]:
    return isinstance(data, Examples) and data.shape is SCORED_PAIRS


def evaluate_retriever(
    make_retriever: Callable[[Store[Any]], Retriever], data: Examples | Collection, cutoffs: Sequence[int] = ()
) -> Evaluation:
    """Evaluate by searching all the rows' documents. `accuracy` is how often a positive beats its row's negatives."""
    collection = data if isinstance(data, Collection) else make_collection(data)
    retriever, k = make_retriever(collection.corpus), max([DEPTH, *cutoffs])
    if isinstance(data, Collection):
        return evaluate_searches(data, search_to_depth(retriever, data, k), cutoffs)
    queries = [query.text for query in collection.queries]
    index_of = {text_hash(document.text): index for index, document in enumerate(collection.corpus)}
    row_documents = [[index_of[text_hash(text)] for text in (*row.positives, *row.negatives)] for row in data]
    recorder = ScoreRecorder(retriever.scores(queries), row_documents)  # It saves embedding documents twice.
    searches = evaluate_searches(collection, top_hits(recorder.scores, k).indices.tolist(), cutoffs)
    wins, totals = np.zeros((2, len(data)))
    for i, (row, scores) in enumerate(zip(data, recorder.recorded, strict=True)):
        if row.negatives:
            totals[i] = count = len(row.positives)
            wins[i] = (scores[:count] > scores[count:].max()).sum()

    def measure(counts: Counts) -> dict[str, Values]:
        return searches.measure(counts) | {"accuracy": divide(counts @ wins, counts @ totals)}

    return replace(searches, measure=measure) if totals.any() else searches


def evaluator_with_bm25(data: Examples | Collection) -> Evaluator:
    """A run's evaluator, with BM25 as a baseline for texts. No vectors are cached, since the weights keep changing."""
    bm25_metrics = cache(lambda: evaluate_retriever(Bm25Retriever, data).metrics)
    if isinstance(data, Collection):
        has_media = data.corpus.media_kinds or not all(isinstance(query.text, str) for query in data.queries)
    else:
        has_media = data.rows.media_kinds

    def evaluate(model: Embedder) -> Evaluation:
        evaluation = evaluate_retriever(partial(EmbeddingRetriever, model, cached=False), data)
        return evaluation if has_media else replace(evaluation, baselines={"BM25": bm25_metrics()})

    return evaluate


def evaluate_scored_pairs(model: Embedder, data: Examples, **embed_options: Any) -> Evaluation:
    from scipy.stats import rankdata  # It takes a second to import.

    name, similarities = str(model.settings.similarity), list[float]()
    for pairs in tracked_chunks("Evaluating", data, len(data)):
        texts = [pair.text1 for pair in pairs] + [pair.text2 for pair in pairs]
        vectors = model.embed(texts, "query", **embed_options)
        similarities += model.paired(vectors[: len(pairs)], vectors[len(pairs) :]).tolist()
    predicted, gold = np.array(similarities), np.array([pair.score for pair in data])
    plot = plots.scatter("Similarity against the gold score", "gold", name, zip(gold, similarities, strict=True))
    errors = np.abs(rankdata(predicted) - rankdata(gold)).tolist()

    def measure(counts: Counts) -> dict[str, Values]:
        return {"spearman": spearman(counts, predicted, gold), "pearson": pearson(counts, predicted, gold)}

    results = [{name: similarity} for similarity in similarities]
    return Evaluation(len(data), measure, lambda i: data[i]._asdict(), results.__getitem__, errors, [plot])
