"""TF-IDF weights of a text's words and runs of words."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy import sparse

MOST_NGRAMS = 50_000
WORD = r"[\u3040-\u30ff\u3400-\u9fff]|\w+|[!?]"  # Chinese and Japanese have no spaces, so each sign is a word.


class Ngrams(BaseModel):
    longest: int = 0  # In words. 0 for none.
    terms: list[str] = []
    rarities: list[float] = []

    def fit(self, texts: Sequence[str]) -> None:
        with suppress(ValueError):  # No term comes twice.
            if self.longest:
                fitted = self._make(min_df=2, max_features=MOST_NGRAMS).fit(texts)
                self.terms, self.rarities = fitted.get_feature_names_out().tolist(), fitted.idf_.round(4).tolist()

    def weights(self, texts: Sequence[str]) -> sparse.csr_array:
        """[texts, terms], each row of unit length."""
        if not (self.terms and texts):
            return sparse.csr_array((len(texts), len(self.terms)), dtype=np.float32)
        return sparse.csr_array(self._vectorizer.transform(texts))

    @cached_property
    def _vectorizer(self) -> Any:
        made = self._make(vocabulary=self.terms)
        made.idf_ = np.array(self.rarities, np.float32)
        return made

    def _make(self, **options: Any) -> Any:
        from sklearn.feature_extraction.text import TfidfVectorizer  # It takes a second, which other tasks are spared.

        shape = {"ngram_range": (1, self.longest), "token_pattern": WORD}
        return TfidfVectorizer(sublinear_tf=True, dtype=np.float32, **shape, **options)


def count_matrix(rows: Sequence[Collection[int]], width: int) -> sparse.csr_array:
    """[rows, width], with a one at each of a row's places."""
    places = np.array([place for row in rows for place in sorted(row)], np.int64)
    bounds = np.cumsum([0, *map(len, rows)])
    return sparse.csr_array((np.ones(len(places), np.float32), places, bounds), shape=(len(rows), width))
