"""The BM25 retriever, which is `bm25s` with Snowball stemming, and `bm25` as a model's name."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.core.errors import DataError, SettingsError, import_cleanly
from regraft.core.media import Content
from regraft.core.progress import log
from regraft.core.run_files import is_run
from regraft.data.store import Store
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.retrieval import search
from regraft.retrieval.search import Retriever, Scores

BM25_SOURCE = Source("bm25")
# Chinese and Japanese have no spaces, so each of their characters is a word.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
# `\w` does not match combining marks, such as the vowels of Indian scripts.
MARKS = "".join(char for char in map(chr, range(0x3000)) if unicodedata.category(char).startswith("M"))
WORD = rf"[{IDEOGRAPHS}]|(?:[^\W{IDEOGRAPHS}]|[{MARKS}]){{2,}}"


def _words_of(content: Content) -> str:
    if not isinstance(content, str):
        raise DataError(f"BM25 reads only text, and would never find {content!s:.200}. Search without bm25 or hybrid.")
    return unicodedata.normalize("NFC", content)


class Bm25Retriever(Retriever):
    logit_scale = 1.0

    def __init__(self, corpus: Store[Any], language: str = "english") -> None:
        bm25s, stemming = import_cleanly("bm25s"), import_cleanly("Stemmer")
        if language not in (languages := ["none", *stemming.algorithms()]):
            raise SettingsError(f"language must be one of: {', '.join(languages)}.")
        self.corpus = corpus
        self._tokenize = partial(
            bm25s.tokenize,
            token_pattern=WORD,
            stopwords=getattr(bm25s.stopwords, f"STOPWORDS_{language.upper().replace('ENGLISH', 'EN')}", ()),
            stemmer=None if language == "none" else stemming.Stemmer(language),
            show_progress=False,
        )
        tokenized = self._tokenize(_words_of(document.text) for document in corpus)
        # Sorted, because bm25s numbers the terms differently in each process, which would change how sums round.
        self._term_ids = {term: index for index, term in enumerate(sorted(tokenized.vocab))}
        self._weights = sparse.csr_array((len(corpus), len(self._term_ids)), dtype=np.float32)  # [documents, terms]
        if any(tokenized.ids):
            columns = [tokenized.vocab[term] for term in self._term_ids]
            index = bm25s.BM25()
            index.index(tokenized, show_progress=False)
            data, indices, indptr = (index.scores[name] for name in ("data", "indices", "indptr"))
            weights = sparse.csc_array((data, indices, indptr), (len(corpus), len(indptr) - 1))
            self._weights = weights[:, columns].tocsr()

    def scores(self, queries: Sequence[Content]) -> Scores:
        counts = sparse.lil_array((len(self._term_ids), len(queries)), dtype=np.float32)
        for column, terms in enumerate(self._tokenize(list(map(_words_of, queries)), return_ids=False)):
            for term in terms:
                if term and term in self._term_ids:
                    counts[self._term_ids[term], column] += 1
        counts = counts.tocsr()
        if empty := int((counts.sum(0) == 0).sum()):
            log.warning("%d queries have no word that BM25 finds in the corpus, so it scores all documents 0.", empty)

        def score_chunks() -> Iterator[Tensor]:
            for start in range(0, len(self.corpus), search.DOCUMENTS_AT_ONCE):
                yield torch.from_numpy((self._weights[start : start + search.DOCUMENTS_AT_ONCE] @ counts).toarray().T)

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
