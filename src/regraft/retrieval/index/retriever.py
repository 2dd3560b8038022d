"""An index as the retriever of `eval` and `mine`, which have its passages as their corpus."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from regraft.core.errors import DataError, SettingsError
from regraft.core.media import Content
from regraft.data.media.contents import is_empty
from regraft.data.store import Store, indices_by_key, text_hash
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.bm25 import BM25_SOURCE, Bm25Model
from regraft.retrieval.index.index import Index
from regraft.retrieval.index.manifest import Manifest, is_index
from regraft.retrieval.index.table import StoredVectors, scan
from regraft.retrieval.pipeline import RetrieverOptions, make_retriever
from regraft.retrieval.search import Retriever, Scores


def index_of(model: Embedder | Bm25Model, corpus: Any) -> Index | None:
    """The index that `corpus` names, if this is its own model."""
    if not is_index(corpus):
        return None
    folder, source = Path(corpus).expanduser().resolve(), model.source if isinstance(model, Embedder) else BM25_SOURCE
    return Index(folder, lambda name: model) if source.name == Manifest.read(folder).model_in(folder) else None


def exact_retriever(model: Embedder | Bm25Model, corpus: Store[Any], options: Any) -> Retriever:
    """A retriever that scores every document, with the vectors that `options.corpus` has, if that is an index."""
    if isinstance(model, Embedder) and (index := index_of(model, options.corpus)):
        return make_retriever(model, corpus, options, stored=StoredVectors(index.snapshot.table, model))
    return make_retriever(model, corpus, options)


def retriever_as_served(model: Embedder | Bm25Model, corpus: Store[Any], options: Any, **embed: Any) -> Retriever:
    """If `options.corpus` is this model's index, a retriever that ranks as a search of that does."""
    if (index := index_of(model, options.corpus)) is None:
        return make_retriever(model, corpus, options, **embed)
    if options.language or embed.get("dimensions") or embed.get("layers"):
        raise SettingsError("language, dimensions and layers have no effect on an index that is built.")
    return IndexRetriever(index, corpus, options)


class IndexRetriever(Retriever):
    def __init__(self, index: Index, corpus: Store[Any], options: RetrieverOptions) -> None:
        self.index, self.corpus, self.options = index, corpus, options
        self._positions = indices_by_key(text_hash(document.text) for document in corpus)
        indexed = set(scan(index.snapshot.table, ["content_hash"]).to_arrow()["content_hash"].to_pylist())
        texts = (corpus[positions[0]].text for key, positions in self._positions.items() if key not in indexed)
        if missing := [text for text in texts if not is_empty(text)]:
            raise DataError(
                f"{len(missing):,} documents of the data are not in the index {index.folder}, so it could never find "
                f"them. The first is {str(missing[0])!r:.100}."
            )
        self._num_repeats = len(index) - len(indexed)

    def scores(self, queries: Sequence[Content]) -> Scores:
        return exact_retriever(self.index.snapshot.model, self.corpus, self.options).scores(queries)

    def rankings(self, queries: Sequence[Content], k: int) -> list[list[int]]:
        """A text that the index has several times counts once."""
        found = self.index.retrieve(queries, k + min(self._num_repeats, 4 * k), self.options)
        positions = ((i for hit in hits for i in self._positions.get(text_hash(hit.content), ())) for hits in found)
        return [list(dict.fromkeys(ranking))[:k] for ranking in positions]
