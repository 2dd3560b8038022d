"""From a batch of an embedder's examples to its loss."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from regraft.core.errors import SettingsError
from regraft.data.shapes.reader import Examples
from regraft.data.shapes.retrieval import QUERY_ROWS, SCORED_PAIRS, TEXTS, PositiveIndex, QueryRow
from regraft.engine.devices import to_device
from regraft.models.embedders.embedder import Embedder
from regraft.retrieval.teachers import Teacher, Texts
from regraft.tasks.embed.distillation import EXAMPLES_TO_FIT, Distillation
from regraft.tasks.embed.losses import Loss, flops, nested
from regraft.tasks.embed.settings import EmbedLoss
from regraft.training.loss import UserLoss
from regraft.training.objective import LastPart, LazyDataset, Objective, PreviewItem, Update

# What a user's loss is given, and what else it may ask for.
OF_PAIRS = ("first", "second", "labels"), ()
OF_QUERIES = ("queries", "positives", "negatives"), ("owners", "known")
FLOPS_WARMUP = 1 / 3


class TextBatch(NamedTuple):
    queries: list[str]  # For scored pairs, all first texts and then all second ones.
    documents: list[str]  # Each query's positive in turn, then the negatives. With a file's scores, each text once.
    owners: list[int]  # For each candidate, the query whose row it came from.
    scores: list[float]  # Of each pair, or a teacher's of each candidate.
    places: list[int] | None = None  # For each candidate, its document, unless those are the same.

    @property
    def texts(self) -> Texts:
        return [*((text, "query") for text in self.queries), *((text, "document") for text in self.documents)]


class EmbedObjective(Objective):
    """One loss on the vectors of the whole step. The engine makes them in micro-batches, as GradCache does."""

    def __init__(
        self, model: Embedder, data: Examples, loss: EmbedLoss, teacher: Teacher | None, function: UserLoss | None
    ) -> None:
        """`teacher` is the guide, for GIST."""
        self.model, self.shape, self.loss, self.teacher, self.function = model, data.shape, loss, teacher, function
        layers = range(1, model.depth) if loss.layers == "all" else loss.layers or ()
        widest, deepest = max(loss.dimensions or (), default=None), max(layers, default=None)
        model.check_truncation(widest, deepest, prefix="loss.")
        self.earlier_layers, self._flops_share = sorted(set(layers) - {model.depth}), 0.0
        if loss.angle_weight and any(width % 2 for width in loss.dimensions or [model.width]):
            raise SettingsError("loss.name=angle halves each vector, so loss.dimensions must all be even.")
        self.top_score = max(pair.score for pair in data) if data.shape is SCORED_PAIRS else 1.0
        self.examples = LazyDataset(len(data), data.__getitem__)
        if loss.reads_scores:
            groups = neighborhoods(data)
            self.examples = LazyDataset(len(groups), lambda number: [data[place] for place in groups[number]])
        elif data.shape is QUERY_ROWS:  # Each positive of a row is an example.
            self.positives = PositiveIndex(data)
            self.examples = LazyDataset(len(self.positives), partial(self._with_one_positive, data))
        if teacher is not None and loss.target == "vectors":
            spread = range(0, len(self.examples), max(1, len(self.examples) // EXAMPLES_TO_FIT))
            self.distillation = Distillation(model, teacher, self._batch([self.examples[i] for i in spread]).texts)

    def preview(self, example: Any) -> list[PreviewItem]:
        batch = self._batch([example[:1] if self.loss.reads_scores else example])
        tokenizer = self.model.backbone.tokenizer
        shown: list[PreviewItem] = [
            (role, self.model.tokenize([text], role)[0], tokenizer) for text, role in batch.texts
        ]
        return shown + [("score", score, None) for score in batch.scores]

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        self._flops_share = min(done / max(int(FLOPS_WARMUP * steps), 1), 1) ** 2

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        texts = self._batch(batch)
        sequences = self.model.tokenize(texts.queries, "query") + self.model.tokenize(texts.documents, "document")
        loss = self._loss(texts)

        def parts() -> Iterator[dict[str, Tensor]]:
            vectors = self.model(sequences, [*self.earlier_layers, self.model.depth])
            sums = {"loss": nested(loss, vectors, self.loss.dimensions, self.earlier_layers)}
            if self.model.family == "splade":
                sums = self._with_flops(sums["loss"], vectors[:, 0], len(texts.queries))
            yield LastPart(sums, self.model.engine)

        return [Update(1, parts)]

    def _with_flops(self, loss: Tensor, vectors: Tensor, queries: int) -> dict[str, Tensor]:
        """With how many words the texts have. Scored pairs count as documents."""
        count, sums = queries * (self.shape is QUERY_ROWS), {}
        sides = zip(vectors.split([count, len(vectors) - count]), ("query", "document"), strict=True)
        for own, role in (side for side in sides if len(side[0])):
            loss = loss + self._flops_share * getattr(self.loss, f"{role}_flops") * flops(own)
            sums[f"{role}_terms"] = (own > 0).sum() / len(own)
        return {"loss": loss, **sums}

    def _with_one_positive(self, data: Examples, place: int) -> QueryRow:
        row: QueryRow = data[self.positives.rows[place]]
        return row._replace(positives=[row.positives[self.positives.slots[place]]])

    def _batch(self, rows: list[Any]) -> TextBatch:
        if self.shape is TEXTS:
            return TextBatch([], [row.text for row in rows], [], [])
        if self.shape is not QUERY_ROWS:
            firsts, seconds, scores = zip(*rows, strict=True)
            return TextBatch([*firsts, *seconds], [], [], list(scores))
        if self.loss.reads_scores:
            return _with_scores([row for group in rows for row in group], self.loss.negatives)
        owned = [(number, row.positives[0]) for number, row in enumerate(rows)]
        owned += [(number, text) for number, row in enumerate(rows) for text in row.negatives[: self.loss.negatives]]
        return TextBatch([row.query for row in rows], [text for _, text in owned], [number for number, _ in owned], [])

    def _loss(self, batch: TextBatch) -> Loss:
        device, similarity = self.model.device, self.model.trained_similarity
        owners = to_device(batch.owners, device)
        if self.function:
            return partial(self._by_function, self.function, batch)
        if self.loss.target == "vectors":
            return self.distillation.on_vectors(batch.texts)
        if self.loss.target == "scores":
            pairs = [(batch.queries[owner], text) for owner, text in zip(batch.owners, batch.documents, strict=False)]
            taught = to_device(batch.scores, device) if self.teacher is None else self.teacher.logits(pairs)
            places = to_device(batch.places or list(range(len(batch.documents))), device)
            return self.loss.on_scores(owners, places + len(batch.queries), taught, similarity)
        if self.shape is QUERY_ROWS:
            known = to_device(self.positives.known(batch.queries, batch.documents), device)
            return self.loss.on_queries(owners, known, similarity, self._guided(batch))
        # Scores become their places in sorted order, since two close ones could be equal in fp32.
        order = {score: place for place, score in enumerate(sorted({*batch.scores, self.top_score}))}
        return self.loss.on_pairs(
            to_device([order[score] for score in batch.scores], device), order[self.top_score], similarity
        )

    def _guided(self, batch: TextBatch) -> Tensor | None:
        """The guide's scores, in the order of `gist`'s."""
        if self.teacher is None or not isinstance(guide := self.teacher.model, Embedder):
            return None
        queries, documents = self.teacher.embed(batch.queries, "query"), self.teacher.embed(batch.documents, "document")
        positives = documents[: len(batch.queries)]
        pairs = (queries, documents), (queries, queries), (positives, positives)
        return to_device(torch.cat([guide.scores(*own) for own in pairs], 1), self.model.device)

    def _by_function(self, function: UserLoss, batch: TextBatch, vectors: Tensor) -> Tensor:
        device, count = vectors.device, len(batch.queries)
        if self.shape is not QUERY_ROWS:
            first, second = (own.clone() for own in vectors.chunk(2))
            return function.call_checked(
                [], "one number", first=first, second=second, labels=to_device(batch.scores, device)
            )
        parts = (own.clone() for own in vectors.split([count, count, len(batch.documents) - count]))
        arguments = dict(zip(OF_QUERIES[0], parts, strict=True))
        arguments["owners"] = to_device(batch.owners[count:], device).long()
        arguments["known"] = to_device(self.positives.known(batch.queries, batch.documents), device)
        return function.call_checked([], "one number", **arguments)


def neighborhoods(data: Examples) -> list[list[int]]:
    """The places of each one's rows. A row that names none is by itself."""
    groups: dict[int | str, list[int]] = {}
    for place, row in enumerate(data):
        groups.setdefault(row.neighborhood or place, []).append(place)
    return list(groups.values())


def _with_scores(rows: list[QueryRow], negatives: int | None) -> TextBatch:
    documents: dict[str, int] = {}
    candidates = [
        (number, score, documents.setdefault(text, len(documents)))
        for number, row in enumerate(rows)
        for text, score in zip((*row.positives, *row.negatives[:negatives]), row.teacher_scores, strict=False)
    ]
    owners, scores, places = map(list, zip(*candidates, strict=True))
    return TextBatch([row.query for row in rows], list(documents), owners, scores, places)
