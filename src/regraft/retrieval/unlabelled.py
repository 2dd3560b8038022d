"""Training rows from documents alone: queries are synthesized, and a teacher scores each query's candidates.

Similar documents are grouped into neighborhoods. A query's candidates come from its document's neighborhood, so a
training step embeds each document once for many queries.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from regraft.data.splits.duplicates import normalize_text
from regraft.data.store import chunks
from regraft.retrieval.mining import MineOptions
from regraft.retrieval.pipeline import best_first
from regraft.retrieval.search import QUERIES_AT_ONCE, Retriever, ScoreRecorder, top_hits
from regraft.retrieval.spans import truncate_query
from regraft.retrieval.vector_cache import ScoreCache

CLUSTER_SIZE, CLUSTER_OVERSAMPLING = 8, 4
MAX_HELD_OUT, HELD_OUT_NEGATIVES = 200, 5

MakeQueries = Callable[[list[str], list[int]], list[list[str]]]  # From documents, and how many queries each may get.


class SyntheticQuery(NamedTuple):
    text: str
    document: int  # The corpus index of the document that it was made from.
    neighborhood: int


class RowSynthesizer:
    def __init__(self, retriever: Retriever, reranker: ScoreCache | None, options: MineOptions) -> None:
        self.retriever, self.corpus, self.reranker, self.options = retriever, retriever.corpus, reranker, options
        self.rng, self.dropped = np.random.default_rng(options.seed), Counter[str]()  # Counted by reason.
        self.neighborhoods = self._make_neighborhoods()

    def queries(self, make_queries: MakeQueries, held_out: float) -> tuple[list[SyntheticQuery], list[SyntheticQuery]]:
        """The training queries, and one query for each held-out document, which is never a positive in training."""
        memberships: dict[int, list[int]] = {}  # The neighborhoods that each document is in.
        for neighborhood, members in enumerate(self.neighborhoods):
            for index in members:
                memberships.setdefault(index, []).append(neighborhood)
        indices = self.rng.permutation(sorted(memberships)).tolist()
        count = self.options.queries_per_document or 1  # For each neighborhood that the document is in.
        texts = make_queries([self.corpus[i].text for i in indices], [count * len(memberships[i]) for i in indices])
        queries_of = {index: queries for index, queries in zip(indices, texts, strict=True) if queries}
        self.dropped["documents were too short for a query, or got none"] = len(indices) - len(queries_of)
        indices = list(queries_of)
        num_held_out = min(math.ceil(held_out * len(indices)), MAX_HELD_OUT, len(indices) - 1)
        evaluation = [SyntheticQuery(queries_of[i][0], i, memberships[i][0]) for i in indices[:num_held_out]]
        # Documents may differ only in case or spacing, and may share a heading that became a query.
        reserved = {normalize_text(text) for q in evaluation for text in (q.text, self.corpus[q.document].text)}
        training = [
            SyntheticQuery(query, index, neighborhood)
            for index in indices[num_held_out:]
            if normalize_text(self.corpus[index].text) not in reserved
            for neighborhood, queries in zip(memberships[index], chunks(queries_of[index], count), strict=False)
            for query in queries
            if normalize_text(query) not in reserved
        ]
        return sorted(training, key=lambda query: query.neighborhood)[: self.options.rows], evaluation

    def rows(self, queries: list[SyntheticQuery], is_held_out: bool = False) -> Iterator[dict[str, Any]]:
        """Yield a row for each query. Held-out ones are never dropped, since that would favour the retriever."""
        options, reranker = self.options, self.reranker
        num_negatives = HELD_OUT_NEGATIVES if is_held_out else options.negatives
        for batch in chunks(queries, QUERIES_AT_ONCE):
            # A query's source document is always its first candidate.
            candidates = [list(dict.fromkeys([q.document, *self.neighborhoods[q.neighborhood]])) for q in batch]
            recorder = ScoreRecorder(self.retriever.scores([query.text for query in batch]), candidates)
            cutoffs = top_hits(recorder.scores, options.max_rank or 1).scores[:, -1]
            for query, indices, scores, cutoff in zip(batch, candidates, recorder.recorded, cutoffs, strict=True):
                order = [0, *(1 + i for i in best_first(scores[1:])[:num_negatives])]
                texts, scores = [self.corpus[indices[i]].text for i in order], scores[order]
                relevance = reranker.score([(query.text, text) for text in texts]) if reranker else scores
                below_max_rank = options.max_rank is not None and scores[0] < cutoff
                below_median = reranker is not None and relevance[0] < np.median(relevance)
                if (below_max_rank or below_median) and not is_held_out:
                    self.dropped["queries did not find their own document (see max_rank), and were left out"] += 1
                    continue
                negatives = [i for i in range(1, len(texts)) if relevance[i] <= options.ceiling(relevance[0])]
                row = {"query": query.text, "positive": texts[:1], "negative": [texts[i] for i in negatives]}
                if options.scores and not is_held_out:
                    logits = relevance if reranker else self.retriever.logit_scale * scores
                    yield row | {"teacher_scores": logits[[0, *negatives]].tolist(), "neighborhood": query.neighborhood}
                else:
                    yield row

    def _make_neighborhoods(self) -> list[list[int]]:
        """A neighborhood is two clusters, so that training also sees documents that are far apart.

        A cluster is the least used of a random document's nearest neighbours.
        """
        size = min(max(CLUSTER_SIZE, math.ceil((self.options.negatives + 1) / 2)), len(self.corpus))
        num_documents = min((self.options.rows or 1) / (self.options.queries_per_document or 1), len(self.corpus))
        centers = np.resize(self.rng.permutation(len(self.corpus)), 2 * math.ceil(num_documents / (2 * size)))
        queries = [truncate_query(self.corpus[center].text) for center in centers.tolist()]
        uses, clusters = Counter[int](), []
        for neighbours in self.retriever.search(queries, CLUSTER_OVERSAMPLING * size).indices.tolist():
            clusters.append(sorted(neighbours, key=uses.__getitem__)[:size])
            uses.update(clusters[-1])
        return [list(dict.fromkeys(first + second)) for first, second in chunks(clusters, 2)]
