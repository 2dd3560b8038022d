"""Hard negatives: the documents that rank highest for a query while still clearly below its positives."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from regraft.core.errors import SettingsError
from regraft.data.shapes.reader import Examples
from regraft.data.store import chunks
from regraft.models.reranker import Reranker
from regraft.retrieval.collection import Collection
from regraft.retrieval.pipeline import RetrieverOptions
from regraft.retrieval.search import QUERIES_AT_ONCE, Floats, Retriever, scores_at, top
from regraft.retrieval.vector_cache import ScoreCache

SPANS, RELATIVE_MARGIN = "spans", 0.05
SPARE = 3  # A reranker is shown so many times as many candidates as are wanted, since it drops some.
FOR_MADE = {"rows": 20_000, "queries_per_document": 4, "held_out": 0.05, "max_rank": None, "seed": 0}
FOR_GENERATED = {"queries_per_document": 1, "max_rank": 10}
MADE_NEGATIVES = 15
PROMPT = "Write one short search query that this text answers. Reply with the query alone.\n\n{text}"


class MineOptions(RetrieverOptions):
    corpus: Any = Field(None, description="Documents to search, besides those of the data: a table or a folder.")
    negatives: PositiveInt = Field(5, description="The most to keep for a row. With `queries`, 15.")
    relative_margin: float | None = Field(
        None,
        description="Drop what scores within this share of the lowest positive, or above it. "
        "Default: 0.05, or none where made queries keep their scores.",
    )
    margin: float | None = Field(None, description="The same as a difference of similarities, in its place.")
    reranker: Any = Field(None, description="A reranker, by whose scores the candidates are dropped and taught.")
    scores: bool | None = Field(None, description="Write `teacher_scores`. Default: with `queries` or a `reranker`.")
    queries: str | None = Field(
        None,
        description="The data is a corpus, and its queries are made: from its `spans`, by a language model of this "
        "name, or by the OpenAI-compatible server at this URL. `hybrid` is then true by default.",
    )
    queries_per_document: PositiveInt | None = Field(
        None, description="In each neighborhood. Default: 4; generated, 1."
    )
    queries_prompt: str | None = Field(None, description="What a language model is asked, with `{text}`.")
    queries_model: str | None = Field(None, description="Which of a server's models. Default: its only one.")
    rows: PositiveInt | None = Field(None, description="The most rows to make. Default: 20,000.")
    held_out: float | None = Field(
        None, ge=0, lt=1, description="The share of documents whose queries go to `NAME.eval.*`. Default: 0.05."
    )
    max_rank: PositiveInt | None = Field(
        None,
        description="Leave out a made query whose document is found later than this. Default: none; generated, 10.",
    )
    seed: NonNegativeInt | None = Field(None, description="For made queries. Default: 0.")

    def resolve(self, is_bm25: bool) -> Self:
        """With its defaults. Refuses what would have no effect."""
        if self.margin is not None and self.relative_margin is not None:
            raise SettingsError("Give margin or relative_margin, not both.")
        usual: dict[str, Any] = {"scores": bool(self.queries or self.reranker is not None)}
        if self.queries:
            usual |= FOR_MADE | {"hybrid": not is_bm25}
            usual |= {} if self.queries == SPANS else FOR_GENERATED | {"queries_prompt": PROMPT}
            usual |= {"queries_model": None} if is_url(self.queries) else {}
        for key in (*FOR_MADE, "queries_prompt", "queries_model"):
            if getattr(self, key) is not None and key not in usual:
                raise SettingsError(f"{key} has no effect with queries={self.queries or 'unset'}.")
        if "{text}" not in (self.queries_prompt or PROMPT):
            raise SettingsError("queries_prompt must have {text} in it, where the document goes.")
        usual = {key: own for key, own in usual.items() if getattr(self, key) is None}
        is_open = self.queries and "negatives" not in self.model_fields_set
        return self.model_copy(update=usual | ({"negatives": MADE_NEGATIVES} if is_open else {}))

    def ceiling(self, lowest: Any, is_made: bool = False) -> Any:
        """The most that a negative may score, from the lowest score of the positives."""
        if self.margin is not None:
            return lowest - self.margin
        if self.relative_margin is None and is_made and self.scores:
            return np.inf
        return lowest - (RELATIVE_MARGIN if self.relative_margin is None else self.relative_margin) * np.abs(lowest)


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


class TeacherScorer:
    """A teacher's logits for a query's documents: a reranker's, or else the retriever's scores on a fitting scale."""

    def __init__(self, retriever: Retriever, reranker: Reranker | None) -> None:
        self.scale, self.reranker = retriever.logit_scale, None if reranker is None else ScoreCache(reranker)

    def logits(self, query: str, documents: Sequence[str], scores: Floats) -> Floats:
        return self.reranker.score([(query, text) for text in documents]) if self.reranker else self.scale * scores


def mine(
    retriever: Retriever, scoring: TeacherScorer, rows: Examples, collection: Collection, options: MineOptions
) -> Iterator[dict[str, Any]]:
    """A row for each of `rows`, whose queries are those of `collection`. It may get fewer than `negatives`."""
    corpus, wanted = collection.corpus, options.negatives * (SPARE if scoring.reranker else 1)
    for block in chunks(zip(rows.rows, collection.queries, strict=True), QUERIES_AT_ONCE):
        scores = retriever.scores([query.text for _, query in block])
        positives = scores_at(scores, [list(query.gains) for _, query in block])
        ceilings = options.ceiling(np.array([own.min() for own in positives])).astype(np.float32)
        # A margin of zero or less lets positives through, so fetch enough to drop them afterwards.
        hits = top(scores, wanted + max(map(len, positives)), None if scoring.reranker else ceilings)
        for (row, query), known, found, places in zip(
            block, positives, hits.scores, hits.indices.tolist(), strict=True
        ):
            others = [(p, own) for p, own in zip(places, found, strict=True) if own > -np.inf and p not in query.gains]
            scored = {corpus[p].text: own for p, own in (*zip(query.gains, known, strict=True), *others[:wanted])}
            logits = dict(
                zip(scored, scoring.logits(row.query, list(scored), np.array([*scored.values()])), strict=True)
            )
            limit = options.ceiling(min(list(logits.values())[: len(known)])) if scoring.reranker else np.inf
            negatives = [text for text in list(logits)[len(known) :] if logits[text] <= limit][: options.negatives]
            taught = {"teacher_scores": [float(logits[text]) for text in (*row.positives, *negatives)]}
            yield {"query": row.query, "positive": row.positives, "negative": negatives} | (
                taught if options.scores else {}
            )
