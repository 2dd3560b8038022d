"""BM25, by `bm25s`, with Snowball's stems."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from regraft.core.errors import SettingsError, import_cleanly
from regraft.core.progress import log
from regraft.data.store import Store
from regraft.retrieval import search
from regraft.retrieval.search import Retriever, Scores

NAME = "bm25"
# Chinese and Japanese have no spaces, so each of their characters is a word.
IDEOGRAPHS = "\u3040-\u30ff\u3400-\u9fff"
# To `re`, the vowels of Indian scripts are no part of a word.
MARKS = "".join(own for own in map(chr, range(0x3000)) if unicodedata.category(own).startswith("M"))
WORD = rf"[{IDEOGRAPHS}]|(?:[^\W{IDEOGRAPHS}]|[{MARKS}]){{2,}}"
composed = partial(unicodedata.normalize, "NFC")


class Bm25Retriever(Retriever):
    logit_scale = 1.0

    def __init__(self, corpus: Store[Any], language: str = "english") -> None:
        bm25s, stemming = import_cleanly("bm25s"), import_cleanly("Stemmer")
        if language not in (known := ["none", *stemming.algorithms()]):
            raise SettingsError(f"language must be one of: {', '.join(known)}.")
        self.corpus, self._tokenize = corpus, bm25s.tokenize
        self._options = {
            "token_pattern": WORD,
            "stopwords": getattr(bm25s.stopwords, f"STOPWORDS_{language.upper().replace('ENGLISH', 'EN')}", ()),
            "stemmer": None if language == "none" else stemming.Stemmer(language),
            "show_progress": False,
        }
        words = self._tokenize((composed(document.text) for document in corpus), **self._options)
        # Its own order differs between processes, and so would the rounding of sums.
        ordered = sorted(words.vocab.items())
        self._vocabulary = {word: number for number, (word, _) in enumerate(ordered)}
        self._weights = sparse.csr_array((len(corpus), len(words.vocab)), dtype=np.float32)
        if any(words.ids):
            index = bm25s.BM25()
            index.index(words, show_progress=False)
            parts = tuple(index.scores[name] for name in ("data", "indices", "indptr"))
            self._weights = sparse.csc_array(parts, (len(corpus), len(parts[2]) - 1))[
                :, [own for _, own in ordered]
            ].tocsr()

    def scores(self, queries: Sequence[str]) -> Scores:
        counts = sparse.lil_array((self._weights.shape[1], len(queries)), dtype=np.float32)
        for number, words in enumerate(self._tokenize(list(map(composed, queries)), return_ids=False, **self._options)):
            for word in (own for own in words if own and own in self._vocabulary):
                counts[self._vocabulary[word], number] += 1
        asked = counts.tocsr()
        if lost := int((asked.sum(0) == 0).sum()):
            log.warning("%d queries have no word that BM25 finds in the corpus, so it scores all documents 0.", lost)

        def chunks() -> Iterator[Tensor]:
            for start in range(0, len(self.corpus), search.DOCUMENTS_AT_ONCE):
                yield torch.from_numpy((self._weights[start : start + search.DOCUMENTS_AT_ONCE] @ asked).toarray().T)

        return chunks
