"""Training rows from documents alone: queries are made for them, and a teacher scores each one's candidates.

The documents come in neighborhoods of like ones. Each query's candidates are from its own document's, so a training
step computes a document once for many queries.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from regraft.data.splits.duplicates import normalize_text
from regraft.data.store import chunks
from regraft.models.embedders.embedder import COSINE_SCALE
from regraft.retrieval.mining import MineOptions, TeacherScorer
from regraft.retrieval.pipeline import best_first
from regraft.retrieval.search import QUERIES_AT_ONCE, Retriever, ScoreRecorder, Scores, added, top
from regraft.retrieval.spans import shortened

CLUSTER, CHOICE = 8, 4  # A cluster is chosen from so many times as many.
HELD_OUT_MOST, HELD_OUT_NEGATIVES = 200, 5
LEXICAL_BONUS = 0.3  # In cosines.

MakeQueries = Callable[[list[str], list[int]], list[list[str]]]  # Up to so many for each document.


class Made(NamedTuple):
    query: str
    source: int  # Its document's place in the corpus.
    neighborhood: int


class HybridTeacher(Retriever):
    """A hybrid that an embedder can be taught: its own scores as they are, with a bonus for BM25's.

    Scaled as a search scales them, they would pull the embedder out of shape. BM25's best match for a made query is
    its own document, by far, so the whole bonus goes to the second best.
    """

    def __init__(self, neural: Retriever, lexical: Retriever, weight: float = 1.0) -> None:
        self.bonus = weight * LEXICAL_BONUS
        self.neural, self.lexical, self.corpus, self.logit_scale = neural, lexical, neural.corpus, neural.logit_scale

    def scores(self, queries: Sequence[str]) -> Scores:
        own, words = self.neural.scores(queries), self.lexical.scores(queries)
        second = torch.from_numpy(top(words, 2).scores[:, -1:]).clamp(min=1e-6)
        # Other similarities have no unit, so there it is a share of the query's best score.
        unit = 1 if self.logit_scale == COSINE_SCALE else torch.from_numpy(top(own, 1).scores).abs()
        return added([own, lambda: (self.bonus * unit * (part / second).clamp(max=1) for part in words())])


class RowSynthesizer:
    def __init__(self, retriever: Retriever, scoring: TeacherScorer, options: MineOptions) -> None:
        self.retriever, self.corpus, self.scoring, self.options = retriever, retriever.corpus, scoring, options
        self.random, self.counts = np.random.default_rng(options.seed), Counter[str]()
        self.neighborhoods = self._neighborhoods()

    def queries(self, make: MakeQueries, held_out: float) -> tuple[list[Made], list[Made]]:
        """Those to train on, and one for each document that is held out. That is no query's positive in training."""
        visits: dict[int, list[int]] = {}
        for number, members in enumerate(self.neighborhoods):
            for place in members:
                visits.setdefault(place, []).append(number)
        places, each = self.random.permutation(sorted(visits)).tolist(), self.options.queries_per_document or 1
        made = make([self.corpus[place].text for place in places], [each * len(visits[place]) for place in places])
        asked = dict(zip(places, made, strict=True))
        self.counts["documents were too short for a query, or got none"] = sum(not own for own in asked.values())
        places = [place for place in places if asked[place]]
        count = min(math.ceil(held_out * len(places)), HELD_OUT_MOST, len(places) - 1)
        held = [Made(asked[place][0], place, visits[place][0]) for place in places[:count]]
        # Documents may differ only in case or spacing, and may share a heading that became a query.
        seen = {normalize_text(text) for row in held for text in (row.query, self.corpus[row.source].text)}
        trained = [
            Made(query, place, number)
            for place in places[count:]
            if normalize_text(self.corpus[place].text) not in seen
            for number, queries in zip(visits[place], chunks(asked[place], each), strict=False)
            for query in queries
            if normalize_text(query) not in seen
        ]
        return sorted(trained, key=lambda row: row.neighborhood)[: self.options.rows], held

    def rows(self, queries: list[Made], is_held_out: bool = False) -> Iterator[dict[str, Any]]:
        """Held-out queries are not filtered, which would favour the retriever that they are to judge."""
        options = self.options
        for block in chunks(queries, QUERIES_AT_ONCE):
            members = [
                [own.source, *(p for p in self.neighborhoods[own.neighborhood] if p != own.source)] for own in block
            ]
            picked = ScoreRecorder(self.retriever.scores([own.query for own in block]), members)
            hits = top(picked.scores, options.max_rank or 1)
            for made, places, scores, best in zip(block, members, picked.found, hits.scores, strict=True):
                kept = [
                    0,
                    *(
                        1 + i
                        for i in best_first(scores[1:])[: HELD_OUT_NEGATIVES if is_held_out else options.negatives]
                    ),
                ]
                texts = [self.corpus[places[i]].text for i in kept]
                logits = self.scoring.logits(made.query, texts, scores[kept])
                is_lost = (options.max_rank and scores[0] < best[-1]) or (
                    self.scoring.reranker and logits[0] < np.median(logits)
                )
                if is_lost and not is_held_out:
                    self.counts["queries did not find their own document (see max_rank), and were left out"] += 1
                    continue
                judged = logits if self.scoring.reranker else scores[kept]
                kept = [0, *(i for i in range(1, len(texts)) if judged[i] <= options.ceiling(judged[0], True))]
                row = {"query": made.query, "positive": texts[:1], "negative": [texts[i] for i in kept[1:]]}
                taught = {"teacher_scores": logits[kept].tolist(), "neighborhood": made.neighborhood}
                yield row | (taught if options.scores and not is_held_out else {})

    def _neighborhoods(self) -> list[list[int]]:
        """Each is two clusters, so that far documents keep their distance too.

        A cluster is around a random document, and takes those of its neighbours that have been taken least often.
        """
        size = min(max(CLUSTER, math.ceil((self.options.negatives + 1) / 2)), len(self.corpus))
        wanted = (self.options.rows or 1) / (self.options.queries_per_document or 1)
        count = 2 * math.ceil(min(wanted, len(self.corpus)) / (2 * size))
        seeds = np.resize(self.random.permutation(len(self.corpus)), count).tolist()
        near = self.retriever.search([shortened(self.corpus[seed].text) for seed in seeds], CHOICE * size).indices
        taken, found = Counter[int](), []
        for places in near.tolist():
            found.append(sorted(places, key=taken.__getitem__)[:size])
            taken.update(found[-1])
        return [list(dict.fromkeys(first + second)) for first, second in chunks(found, 2)]
