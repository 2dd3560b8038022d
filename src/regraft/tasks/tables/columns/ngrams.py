"""TF-IDF weights of a text's word n-grams."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import sparse

MAX_NGRAMS = 50_000
WORD = r"[\u3040-\u30ff\u3400-\u9fff]|\w+|[!?]"  # Chinese and Japanese have no spaces, so each character is a word.


class Ngrams(BaseModel):
    longest: int = 0  # The longest n-gram, in words. 0 means no n-grams.
    terms: list[str] = []
    rarities: list[float] = []  # Each term's idf.

    def fit(self, texts: Sequence[str]) -> None:
        with suppress(ValueError):  # No term comes twice.
            if self.longest:
                fitted = self._new_vectorizer(min_df=2, max_features=MAX_NGRAMS).fit(texts)
                self.terms, self.rarities = fitted.get_feature_names_out().tolist(), fitted.idf_.round(4).tolist()

    def weights(self, texts: Sequence[str]) -> sparse.csr_array:
        """The TF-IDF weights, [texts, terms], with rows of unit length."""
        if not (self.terms and texts):
            return sparse.csr_array((len(texts), len(self.terms)), dtype=np.float32)
        return sparse.csr_array(self._vectorizer.transform(texts))

    @cached_property
    def _vectorizer(self) -> Any:
        vectorizer = self._new_vectorizer(vocabulary=self.terms)
        vectorizer.idf_ = np.array(self.rarities, np.float32)
        return vectorizer

    def _new_vectorizer(self, **options: Any) -> Any:
        from sklearn.feature_extraction.text import TfidfVectorizer  # Late, as the import takes a second.

        tokenization = {"ngram_range": (1, self.longest), "token_pattern": WORD}
        return TfidfVectorizer(sublinear_tf=True, dtype=np.float32, **tokenization, **options)


def count_matrix(rows: Sequence[Collection[int]], width: int) -> sparse.csr_array:
    """[rows, width], with a one at each of a row's indices."""
    indices = np.array([index for row in rows for index in sorted(row)], np.int64)
    offsets = np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(indices), np.float32), indices, offsets), shape=(len(rows), width))
