"""The BM25 retriever, and `bm25` as a model's name. The formula is Lucene's, with the constants of `bm25s`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from scipy import sparse
from torch import Tensor

from regraft.core.errors import DataError
from regraft.core.media import Content
from regraft.core.progress import log
from regraft.core.run_files import is_run
from regraft.data.store import Store
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.retrieval import search
from regraft.retrieval.search import Retriever, Scores
from regraft.retrieval.terms import check_language, document_terms, query_terms

BM25_SOURCE = Source("bm25")
K1, B = 1.5, 0.75


class TermCounts(NamedTuple):
    vocabulary: list[str]
    counts: sparse.csr_array  # [documents, vocabulary]
    lengths: NDArray[np.intp]  # [documents]

    @classmethod
    def of(cls, documents: pa.Array, only: Sequence[str] | None = None) -> "TermCounts":
        """Count all the terms, or `only` these, in documents each of which is its terms joined by spaces."""
        lists = pc.split_pattern(documents.cast(pa.large_string()), " ")
        terms, rows = lists.flatten(), lists.value_parent_indices()
        is_term = pc.not_equal(terms, "")  # A document with no terms splits into one empty string.
        lengths = np.bincount(rows.filter(is_term).to_numpy(), minlength=len(documents))
        is_counted = is_term if only is None else pc.is_in(terms, pa.array(only, pa.large_string()))
        encoded = terms.filter(is_counted).dictionary_encode()
        entries = np.ones(len(encoded), np.float32), (rows.filter(is_counted).to_numpy(), encoded.indices.to_numpy())
        counts = sparse.csr_array(entries, (len(documents), len(encoded.dictionary)))
        return cls(encoded.dictionary.to_pylist(), counts, lengths)

    @property
    def document_frequencies(self) -> NDArray[np.intp]:
        return np.bincount(self.counts.indices, minlength=len(self.vocabulary))


class Bm25:
    """The weight of each term in each of some documents."""

    def __init__(self, terms: TermCounts, frequencies: NDArray[Any], corpus_size: int, mean_length: float) -> None:
        """The last three describe the corpus, of which these documents may be a part."""
        self._term_ids = {term: index for index, term in enumerate(terms.vocabulary)}
        idf = np.log1p((corpus_size - frequencies + 0.5) / (frequencies + 0.5))
        self.weights = counts = terms.counts.copy()  # [documents, terms]
        lengths = np.repeat(terms.lengths, np.diff(counts.indptr))  # For each entry, that of its document.
        self.weights.data *= idf[counts.indices] / (counts.data + K1 * (1 - B + B * lengths / (mean_length or 1)))

    @classmethod
    def of_corpus(cls, documents: pa.Array) -> "Bm25":
        terms = TermCounts.of(documents)
        return cls(terms, terms.document_frequencies, len(documents), float(terms.lengths.mean()))

    def query_counts(self, queries: Sequence[Sequence[str]]) -> sparse.csr_array:
        """[terms, queries], from each query's terms. The scores are `weights @ query_counts`."""
        known = [[self._term_ids[term] for term in terms if term in self._term_ids] for terms in queries]
        rows = np.array([term_id for term_ids in known for term_id in term_ids], int)
        columns = np.repeat(np.arange(len(queries)), list(map(len, known)))
        return sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), (len(self._term_ids), len(queries)))


def text_for_bm25(content: Content) -> str:
    if not isinstance(content, str):
        raise DataError(f"BM25 reads only text, and would never find {content!s:.200}. Search without bm25 or hybrid.")
    return content


class Bm25Retriever(Retriever):
    logit_scale = 1.0

    def __init__(self, corpus: Store[Any], language: str | None = None) -> None:
        check_language(language)
        self.corpus, self._languages = corpus, Counter[str]()

        def joined_terms() -> Iterator[str]:
            for document in corpus:
                detected, terms = document_terms(text_for_bm25(document.text), language)
                self._languages[detected] += 1
                yield " ".join(terms)

        self._bm25 = Bm25.of_corpus(pa.array(joined_terms(), pa.large_string(), size=len(corpus)))

    def scores(self, queries: Sequence[Content]) -> Scores:
        counts = self._bm25.query_counts([query_terms(text_for_bm25(query), self._languages) for query in queries])
        if empty := int((counts.sum(0) == 0).sum()):
            log.warning("%d queries have no word that BM25 finds in the corpus, so it scores all documents 0.", empty)

        def score_chunks() -> Iterator[Tensor]:
            for start in range(0, len(self.corpus), search.DOCUMENTS_AT_ONCE):
                weights = self._bm25.weights[start : start + search.DOCUMENTS_AT_ONCE]
                yield torch.from_numpy((weights @ counts).toarray().T)

        return score_chunks


class Bm25Model:
    """Takes the embedder's place in a command when the model's name is `bm25`."""

    num_truncated = 0

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def warn_of_truncation(self, since: int = 0) -> None:
        """BM25 truncates nothing."""


def is_bm25_name(name: object) -> bool:
    """Whether `name` means BM25. A local model or run called `bm25` wins, as it does over a model on the hub."""
    if not (isinstance(name, str) and name.lower() == BM25_SOURCE.name):
        return False
    return not (is_run(Path(name)) or any(Path(name).glob("*config.json")))
