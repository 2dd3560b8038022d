"""What `search`, `eval` and `mine` share: the choice of a retriever, and a reranker after it."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
from pydantic import Field, PositiveFloat

from regraft.core.errors import SettingsError
from regraft.core.progress import track
from regraft.core.run_files import is_run
from regraft.data.store import Store, chunks
from regraft.models.by_name import locate, open_frozen
from regraft.models.embedders.embedder import Embedder
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.model import Floats
from regraft.models.options import DataOptions
from regraft.models.reranker import Reranker
from regraft.retrieval.bm25 import Bm25Retriever
from regraft.retrieval.search import EmbeddingRetriever, HybridRetriever, Retriever

BM25_SOURCE = Source("bm25")


class RetrieverOptions(DataOptions):
    hybrid: bool | None = Field(None, description="Add BM25's scores to the embedder's, each scaled from 0 to 1.")
    bm25_weight: PositiveFloat | None = Field(None, description="What BM25 counts for in a hybrid. Default: 1.")
    language: str | None = Field(None, description="Of BM25's stems and stop words, or `none`. Default: `english`.")


class Bm25Model:
    """Takes the embedder's place in a command when the model's name is `bm25`."""

    num_truncated = 0

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def warn_of_truncation(self, since: int = 0) -> None:
        """BM25 truncates nothing."""


def names_bm25(name: object) -> bool:
    """Whether `name` means BM25. A local model or run called `bm25` wins, as it does over a model on the hub."""
    if not (isinstance(name, str) and name.lower() == BM25_SOURCE.name):
        return False
    return not (is_run(Path(name)) or any(Path(name).glob("*config.json")))


def check_retriever(options: RetrieverOptions, is_bm25: bool, baseline_is_bm25: bool = False) -> None:
    if options.hybrid and is_bm25:
        raise SettingsError("hybrid=true adds BM25 to an embedder. Name one in the place of bm25.")
    if options.bm25_weight and not options.hybrid:
        raise SettingsError("bm25_weight has no effect without hybrid=true.")
    if options.language and not (options.hybrid or is_bm25 or baseline_is_bm25):
        raise SettingsError("language is for BM25, so it has no effect without hybrid=true.")


def make_retriever(
    model: Embedder | Bm25Model, corpus: Store[Any], options: RetrieverOptions, **embed_options: Any
) -> Retriever:
    if isinstance(model, Bm25Model):
        return Bm25Retriever(corpus, options.language or "english")
    if not options.hybrid:
        return EmbeddingRetriever(model, corpus, **embed_options)
    bm25 = Bm25Retriever(corpus, options.language or "english")
    return HybridRetriever(EmbeddingRetriever(model, corpus, **embed_options), bm25, options.bm25_weight or 1.0)


def open_reranker(name: Any, retriever: Embedder | Bm25Model) -> Reranker:
    """Load a reranker on the retriever's device. `name` may also be a loaded reranker."""
    if isinstance(name, Reranker):
        return name
    if not isinstance(name, str | Path):
        raise SettingsError(f"reranker must be a reranker or the name of one, not {type(name).__name__}.")
    return open_frozen(Reranker, locate(name), placement_of(retriever), "reranker")


def placement_of(model: Embedder | Bm25Model) -> Placement:
    return model.placement if isinstance(model, Bm25Model) else model.backbone.placement


def rerank_scores(model: Reranker, queries: Iterable[tuple[str, Sequence[str]]], count: int) -> Iterator[Floats]:
    """For each query, the scores of its documents."""
    with track("Reranking", count) as advance:
        for chunk in chunks(queries, 16):
            scores = model.score([(query, document) for query, documents in chunk for document in documents])
            yield from np.split(scores, np.cumsum([len(documents) for _, documents in chunk])[:-1])
            advance(len(chunk), "")


def best_first(scores: Floats) -> list[int]:
    """The indices that sort `scores` in descending order. The earlier wins a tie."""
    return cast(list[int], np.argsort(-scores, kind="stable").tolist())
