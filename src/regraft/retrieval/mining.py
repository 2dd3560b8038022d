"""Hard negatives: the documents that rank highest for a query while still clearly below its positives."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field, PositiveInt

from regraft.io.shapes import Examples
from regraft.io.store import chunks
from regraft.retrieval.cache import cached_documents
from regraft.retrieval.collection import Collection
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.search import corpus_vectors, search
from regraft.tasks import DataOptions

QUERIES_IN_MEMORY = 1 << 16


class MineOptions(DataOptions):
    corpus: Any = Field(None, description="Documents to search, besides those of the data: a table of `text`.")
    negatives: PositiveInt = Field(5, description="The most to keep for a row.")
    relative_margin: float | None = Field(
        None, description="Drop what scores within this share of the lowest positive, or above it. Default: 0.05."
    )
    margin: float | None = Field(None, description="The same as a difference of similarities, in its place.")


def mine(
    model: Embedder, rows: Examples, collection: Collection, negatives: int, margin: float, relative: bool
) -> Iterator[dict[str, Any]]:
    """A row for each of `rows`, whose queries are those of `collection`. It may get fewer than `negatives`."""
    corpus = collection.corpus
    embed = cached_documents(model)
    for block in chunks(zip(rows.rows, collection.queries, strict=True), QUERIES_IN_MEMORY):
        queries = model.embed([query.text for _, query in block], "query")
        lowest = np.full(len(block), np.inf, np.float32)
        for part in chunks((number, place) for number, (_, query) in enumerate(block) for place in query.gains):
            numbers = [number for number, _ in part]
            np.minimum.at(lowest, numbers, model.paired(queries[numbers], embed([corpus[p].text for _, p in part])))
        ceilings = lowest - (margin * np.abs(lowest) if relative else margin)
        # A margin of zero or less lets positives through, so fetch enough to drop them afterwards.
        depth = negatives + max(len(query.gains) for _, query in block)
        hits = search(
            queries, corpus_vectors(corpus, embed), depth, ceilings.astype(np.float32), model.comparison, model.device
        )
        for (row, query), scores, places in zip(block, hits.scores.tolist(), hits.places.tolist(), strict=True):
            kept = [p for p, score in zip(places, scores, strict=True) if score > -np.inf and p not in query.gains]
            found = [corpus[place].text for place in kept[:negatives]]
            yield {"query": row.query, "positive": row.positives, "negative": found}
