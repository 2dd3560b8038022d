"""What `search`, `eval` and `mine` share: the choice of a retriever, and a reranker after it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import Field, PositiveFloat

from regraft.core.errors import SettingsError
from regraft.core.media import Content
from regraft.data.store import Store, tracked_chunks
from regraft.models.by_name import locate, open_frozen
from regraft.models.embedders.embedder import Embedder
from regraft.models.model import Floats
from regraft.models.options import DataOptions
from regraft.models.reranker import Reranker
from regraft.retrieval.bm25 import Bm25Model, Bm25Retriever
from regraft.retrieval.search import EmbeddingRetriever, HybridRetriever, Retriever


class RetrieverOptions(DataOptions):
    hybrid: bool | None = Field(None, description="Add BM25's scores to the embedder's, each scaled from 0 to 1.")
    bm25_weight: PositiveFloat | None = Field(None, description="What BM25 counts for in a hybrid. Default: 1.")
    language: str | None = Field(
        None, description="Of BM25's stems and stop words, such as `german`, or `none`. Default: each passage's own."
    )

    def check_retriever(self, is_bm25: bool, baseline_is_bm25: bool = False) -> None:
        if self.hybrid and is_bm25:
            raise SettingsError("hybrid=true adds BM25 to an embedder. Name one in the place of bm25.")
        if self.bm25_weight and not self.hybrid:
            raise SettingsError("bm25_weight has no effect without hybrid=true.")
        if self.language and not (self.hybrid or is_bm25 or baseline_is_bm25):
            raise SettingsError("language is for BM25, so it has no effect without hybrid=true.")


def make_retriever(
    model: Embedder | Bm25Model, corpus: Store[Any], options: RetrieverOptions, **embed_options: Any
) -> Retriever:
    if isinstance(model, Bm25Model):
        return Bm25Retriever(corpus, options.language)
    if not options.hybrid:
        return EmbeddingRetriever(model, corpus, **embed_options)
    bm25 = Bm25Retriever(corpus, options.language)
    return HybridRetriever(EmbeddingRetriever(model, corpus, **embed_options), bm25, options.bm25_weight or 1.0)


def open_reranker(name: Any, retriever: Embedder | Bm25Model) -> Reranker | None:
    """Load a reranker on the retriever's device. `name` may also be a loaded reranker, or None."""
    if name is None or isinstance(name, Reranker):
        return name
    if not isinstance(name, str | Path):
        raise SettingsError(f"reranker must be a reranker or the name of one, not {type(name).__name__}.")
    return open_frozen(Reranker, locate(name), retriever.placement, "reranker")


def rerank_scores(
    model: Reranker, queries: Iterable[tuple[Content, Sequence[Content]]], count: int
) -> Iterator[Floats]:
    """For each query, the scores of its documents."""
    for chunk in tracked_chunks("Reranking", queries, count, 16):
        scores = model.score([(query, document) for query, documents in chunk for document in documents])
        yield from np.split(scores, np.cumsum([len(documents) for _, documents in chunk])[:-1])


def best_first(scores: Floats) -> list[int]:
    """The indices that sort `scores` in descending order. The earlier wins a tie."""
    return cast(list[int], np.argsort(-scores, kind="stable").tolist())
