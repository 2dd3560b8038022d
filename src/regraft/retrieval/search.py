"""Exact search, over a corpus that is seen one chunk at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.core.progress import track
from regraft.data.store import Store, chunks
from regraft.engine.devices import to_device
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.vector_cache import VectorCache

DOCUMENTS_AT_ONCE, QUERIES_AT_ONCE = 512, 1 << 14
Floats = NDArray[np.float32]
Scores = Callable[[], Iterator[Tensor]]  # Each call goes through the corpus: [queries, one chunk's documents].


class Hits(NamedTuple):
    scores: Floats  # [queries, k], best first
    indices: NDArray[np.int64]  # [queries, k], in the corpus


class Retriever(ABC):
    corpus: Store[Any]  # Each has a `text`.
    logit_scale: float  # What its scores are multiplied by, where they are taught.

    @abstractmethod
    def scores(self, queries: Sequence[str]) -> Scores: ...

    def search(self, queries: Sequence[str], k: int) -> Hits:
        found = [top(self.scores(own), k) for own in chunks(queries, QUERIES_AT_ONCE)]
        return Hits(*map(np.concatenate, zip(*found, strict=True)))


class EmbeddingRetriever(Retriever):
    """By an embedder of any family. Unless it is `cached`, each pass embeds the corpus anew."""

    def __init__(self, model: Embedder, corpus: Store[Any], cached: bool = True, **cut: Any) -> None:
        self.model, self.corpus, self.cut, self.logit_scale = model, corpus, cut, model.logit_scale
        self._cache = VectorCache(model, **cut) if cached else None
        self._keys: list[bytes] = []  # Of each chunk that was seen, so that no later pass tokenizes it.

    def scores(self, queries: Sequence[str]) -> Scores:
        vectors = self.model.embed(queries, "query", **self.cut)
        return lambda: (self.model.scores(vectors, documents) for documents in self._vectors())

    def search(self, queries: Sequence[str], k: int) -> Hits:
        return super().search(queries, k) if self._cache else top(self.scores(queries), k)

    def _vectors(self) -> Iterator[Any]:
        if self._cache and len(self._keys) * DOCUMENTS_AT_ONCE >= len(self.corpus):
            yield from map(self._cache.stored, self._keys)
            return
        self._keys = []
        with track("Embedding the corpus", len(self.corpus)) as advance:
            for texts in chunks((document.text for document in self.corpus), DOCUMENTS_AT_ONCE):
                if self._cache:
                    keys, vectors = self._cache.embed(texts, "document")
                    self._keys.append(keys)
                yield vectors if self._cache else self.model.embed(texts, "document", **self.cut)
                advance(len(texts), "")


class HybridRetriever(Retriever):
    """Each retriever's scores for a query are scaled to run from 0 to 1 over the corpus, and are added."""

    logit_scale = 10.0

    def __init__(self, neural: Retriever, lexical: Retriever, weight: float = 1.0) -> None:
        self.parts, self.weight, self.corpus = (neural, lexical), weight, neural.corpus

    def scores(self, queries: Sequence[str]) -> Scores:
        own, words = (scaled(part.scores(queries)) for part in self.parts)
        return added([own, lambda: (self.weight * part for part in words())])


def added(parts: Sequence[Scores]) -> Scores:
    def summed() -> Iterator[Tensor]:
        for first, *others in zip(*(own() for own in parts), strict=True):
            yield reduce(torch.add, (to_device(own, first.device) for own in others), first)

    return summed


def scaled(scores: Scores) -> Scores:
    ranges = (own.aminmax(dim=1, keepdim=True) for own in scores())
    low, high = next(ranges)
    for lowest, highest in ranges:
        low, high = torch.minimum(low, lowest), torch.maximum(high, highest)
    return lambda: ((own - low) / (high - low).clamp(min=1e-12) for own in scores())


def top(scores: Scores, k: int, ceilings: Floats | None = None) -> Hits:
    """Each query's `k` best documents, or all of a smaller corpus. The earlier wins a tie.

    A document that scores above its query's ceiling is given minus infinity.
    """
    best, places, offset = None, None, 0
    for own in scores():
        candidates = torch.arange(offset, offset := offset + own.shape[1], device=own.device).expand_as(own)
        if ceilings is not None:
            own = own.masked_fill(own > to_device(ceilings, own.device)[:, None], -np.inf)
        if best is not None and places is not None:
            own, candidates = torch.cat([best, own], 1), torch.cat([places, candidates], 1)
        kept = own.argsort(dim=1, descending=True, stable=True)[:, :k]
        best, places = own.gather(1, kept), candidates.gather(1, kept)
    assert best is not None and places is not None
    return Hits(best.cpu().numpy(), places.cpu().numpy())


class ScoreRecorder:
    """The scores at some places for each query. They are known once a pass has gone through `scores`."""

    def __init__(self, scores: Scores, places: Sequence[Sequence[int]]) -> None:
        self._scores, self._sizes = scores, list(map(len, places))
        self._queries = np.repeat(np.arange(len(places)), self._sizes)
        self._places = np.array([place for own in places for place in own], np.int64)
        self._found = np.full(len(self._places), np.nan, np.float32)

    def scores(self) -> Iterator[Tensor]:
        offset, order = 0, self._places.argsort()
        ordered = self._places[order]
        for own in self._scores():
            inside = order[slice(*ordered.searchsorted([offset, offset + own.shape[1]]))]
            rows, columns = (
                to_device(index, own.device) for index in (self._queries[inside], self._places[inside] - offset)
            )
            self._found[inside], offset = own[rows, columns].cpu().numpy(), offset + own.shape[1]
            yield own

    @property
    def found(self) -> list[Floats]:
        return np.split(self._found, np.cumsum(self._sizes)[:-1])


def scores_at(scores: Scores, places: Sequence[Sequence[int]]) -> list[Floats]:
    picked = ScoreRecorder(scores, places)
    for _ in picked.scores():
        pass
    return picked.found
