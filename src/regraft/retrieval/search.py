"""Retrievers, and exact top-k search over a corpus that is scored one chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.core.media import Content
from regraft.data.store import Store, chunks, tracked_chunks
from regraft.engine.devices import to_device
from regraft.models.embedders.embedder import COSINE_SCALE, Embedder
from regraft.models.model import Floats
from regraft.retrieval.vector_cache import VectorCache

DOCUMENTS_AT_ONCE, QUERIES_AT_ONCE = 512, 1 << 14
BM25_BONUS = 0.3  # The most that BM25 adds to a cosine.
# Each call makes one pass over the corpus, and yields [queries, documents of a chunk] for each chunk.
Scores = Callable[[], Iterator[Tensor]]


class Hits(NamedTuple):
    scores: Floats  # [queries, k], best first
    indices: NDArray[np.int64]  # [queries, k], into the corpus


class Retriever(ABC):
    corpus: Store[Any]  # Each document has a `text`.
    logit_scale: float  # Turns its scores into logits, when it is a teacher.

    @abstractmethod
    def scores(self, queries: Sequence[Content]) -> Scores: ...

    def search(self, queries: Sequence[Content], k: int) -> Hits:
        hits = [top_hits(self.scores(batch), k) for batch in chunks(queries, QUERIES_AT_ONCE)]
        return Hits(*map(np.concatenate, zip(*hits, strict=True)))

    def rankings(self, queries: Sequence[Content], k: int) -> list[list[int]]:
        """Each query's best documents, at most `k`."""
        return list(self.search(queries, k).indices.tolist())


class EmbeddingRetriever(Retriever):
    """Scores with an embedder of any family. Unless it is `cached`, each pass embeds the corpus again."""

    def __init__(
        self,
        model: Embedder,
        corpus: Store[Any],
        cached: bool = True,
        stored: Callable[[Sequence[Content]], Any] | None = None,
        **embed_options: Any,
    ) -> None:
        """`stored` gives documents' vectors from an index, in place of the cache."""
        self.model, self.corpus, self.logit_scale = model, corpus, model.logit_scale
        self._embed: Callable[..., Any] = partial(model.embed, **embed_options)
        self._embed_documents = stored or partial(self._embed, role="document")
        self._cache = VectorCache(model, **embed_options) if cached and not stored else None
        self._chunk_keys: list[bytes] = []  # With these, later passes need not tokenize the corpus.

    def scores(self, queries: Sequence[Content]) -> Scores:
        query_vectors = self._embed(queries, "query")
        return lambda: (self.model.scores(query_vectors, vectors) for vectors in self._document_vectors())

    def search(self, queries: Sequence[Content], k: int) -> Hits:
        """Find the top `k` documents. Without a cache all queries share one pass, so the corpus is embedded once."""
        return super().search(queries, k) if self._cache else top_hits(self.scores(queries), k)

    def _document_vectors(self) -> Iterator[Any]:
        if self._cache and len(self._chunk_keys) * DOCUMENTS_AT_ONCE >= len(self.corpus):
            yield from map(self._cache.load, self._chunk_keys)
            return
        self._chunk_keys = []
        for documents in tracked_chunks("Embedding the corpus", self.corpus, len(self.corpus), DOCUMENTS_AT_ONCE):
            texts = [document.text for document in documents]
            if self._cache:
                keys, vectors = self._cache.embed(texts, "document")
                self._chunk_keys.append(keys)
            else:
                vectors = self._embed_documents(texts)
            yield vectors


class HybridRetriever(Retriever):
    """Adds an embedder's and BM25's scores, each min-max scaled over the corpus for each query."""

    logit_scale = 10.0

    def __init__(self, embedding: Retriever, bm25: Retriever, weight: float) -> None:
        self.retrievers, self.weight, self.corpus = (embedding, bm25), weight, embedding.corpus

    def scores(self, queries: Sequence[Content]) -> Scores:
        embedding_scores, bm25_scores = (retriever.scores(queries) for retriever in self.retrievers)
        return hybrid_scores(embedding_scores, bm25_scores, self.weight)


class HybridTeacher(HybridRetriever):
    """The hybrid that an embedder learns from: the embedder's unscaled scores, plus a bonus for BM25's.

    Min-max scaling, as in search, would distort the student's scores. BM25's best match for a synthetic query is
    the source document, by far, so the bonus is scaled to be full from the second best up.
    """

    def __init__(self, embedding: Retriever, bm25: Retriever, weight: float) -> None:
        super().__init__(embedding, bm25, weight)
        self.logit_scale = embedding.logit_scale

    def scores(self, queries: Sequence[Content]) -> Scores:
        embedding_scores, bm25_scores = (retriever.scores(queries) for retriever in self.retrievers)
        second_best = torch.from_numpy(top_hits(bm25_scores, 2).scores[:, -1:]).clamp(min=1e-6)
        bonus: Any = self.weight * BM25_BONUS
        if self.logit_scale != COSINE_SCALE:  # Other similarities have no fixed range, so go by the best score.
            bonus = bonus * torch.from_numpy(top_hits(embedding_scores, 1).scores).abs()
        return lambda: _add(embedding_scores(), (bonus * (chunk / second_best).clamp(max=1) for chunk in bm25_scores()))


def hybrid_scores(embedding_scores: Scores, bm25_scores: Scores, bm25_weight: float) -> Scores:
    embedding_scores, bm25_scores = _min_max_scale(embedding_scores), _min_max_scale(bm25_scores)
    return lambda: _add(embedding_scores(), (bm25_weight * chunk for chunk in bm25_scores()))


def _add(first: Iterator[Tensor], second: Iterator[Tensor]) -> Iterator[Tensor]:
    return (a + to_device(b, a.device) for a, b in zip(first, second, strict=True))


def _min_max_scale(scores: Scores) -> Scores:
    ranges = (chunk.aminmax(dim=1, keepdim=True) for chunk in scores())
    low, high = next(ranges)
    for chunk_low, chunk_high in ranges:
        low, high = torch.minimum(low, chunk_low), torch.maximum(high, chunk_high)
    return lambda: ((chunk - low) / (high - low).clamp(min=1e-12) for chunk in scores())


def top_hits(scores: Scores, k: int, ceilings: Floats | None = None) -> Hits:
    """Each query's `k` best documents, or all of a smaller corpus. The earlier document wins a tie.

    A document that scores above its query's ceiling gets a score of -inf.
    """
    best_scores, best_indices, offset = None, None, 0
    for chunk in scores():
        indices = torch.arange(offset, offset + chunk.shape[1], device=chunk.device).expand_as(chunk)
        offset += chunk.shape[1]
        if ceilings is not None:
            chunk = chunk.masked_fill(chunk > to_device(ceilings, chunk.device)[:, None], -np.inf)
        if best_scores is not None and best_indices is not None:
            chunk, indices = torch.cat([best_scores, chunk], 1), torch.cat([best_indices, indices], 1)
        order = chunk.argsort(dim=1, descending=True, stable=True)[:, :k]
        best_scores, best_indices = chunk.gather(1, order), indices.gather(1, order)
    assert best_scores is not None and best_indices is not None
    return Hits(best_scores.cpu().numpy(), best_indices.cpu().numpy())


class ScoreRecorder:
    """Passes scores through, and records those of some documents for each query in `recorded`."""

    def __init__(self, scores: Scores, indices: Sequence[Sequence[int]]) -> None:
        sizes = list(map(len, indices))
        self._scores, self._rows = scores, np.repeat(np.arange(len(indices)), sizes)
        self._columns = np.fromiter(chain.from_iterable(indices), np.int64)
        self._values = np.full(len(self._columns), np.nan, np.float32)
        self.recorded: list[Floats] = np.split(self._values, np.cumsum(sizes)[:-1])  # Views, which a pass fills.

    def scores(self) -> Iterator[Tensor]:
        offset, order = 0, self._columns.argsort()
        sorted_columns = self._columns[order]
        for chunk in self._scores():
            inside = order[slice(*sorted_columns.searchsorted([offset, offset + chunk.shape[1]]))]
            rows = to_device(self._rows[inside], chunk.device)
            self._values[inside] = chunk[rows, to_device(self._columns[inside] - offset, chunk.device)].cpu().numpy()
            offset += chunk.shape[1]
            yield chunk
