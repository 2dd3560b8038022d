"""`task=embed`: texts that belong together get vectors that lie together."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch

from regraft.backbone.backbone import Placement
from regraft.engine.devices import put
from regraft.errors import DataError, SettingsError
from regraft.io.shapes import Examples
from regraft.retrieval.collection import Collection, read_shapes
from regraft.retrieval.distillation import EXAMPLES_TO_FIT, Distillation, Teacher, Texts, open_teacher
from regraft.retrieval.embed_evaluation import evaluate_embedder, is_scored
from regraft.retrieval.embed_loss import EmbedLoss
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.losses import Loss, nested
from regraft.retrieval.settings import EmbedderSettings
from regraft.retrieval.shapes import QUERY_ROWS, SCORED_PAIRS, TEXTS, PositiveIndex, QueryRow
from regraft.tasks import Evaluator, LastPart, Lazy, Objective, Recipe, Shown, Stream, Task, Update, UserLoss
from regraft.tasks.task import RunData, Start

# What a user's loss is given, and what else it may ask for.
OF_PAIRS = ("first", "second", "labels"), ()
OF_QUERIES = ("queries", "positives", "negatives"), ("owners", "known")


class EmbedRecipe(Recipe):
    model: EmbedderSettings
    loss: EmbedLoss = EmbedLoss()


class EmbedTask(Task):
    model_type = Embedder
    recipe_type = EmbedRecipe
    learning_rates = (5e-5, 2e-4)

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> Examples | Collection:
        return read_shapes(source, (SCORED_PAIRS, QUERY_ROWS, *[TEXTS] * (split == "train")), settings, split)

    @classmethod
    def main_metric(cls, data: Examples | Collection) -> str:
        return "spearman" if is_scored(data) else "ndcg@10"

    @classmethod
    def open_model(cls, recipe: Any, data: RunData, placement: Placement) -> Start:
        start = super().open_model(recipe, data, placement)
        for name, own in data.train.items():
            loss = cast(EmbedLoss, own.loss).for_similarity(cast(Embedder, start.model).trained_similarity)
            data.train[name] = own._replace(loss=loss)
        return start._replace(found=start.found | ({"loss": data.train[""].loss} if "" in data.train else {}))

    def stream(self, data: Examples, loss: EmbedLoss) -> Stream:
        function = self.user_loss(loss, *(OF_PAIRS if is_scored(data) else OF_QUERIES))
        objective = EmbedObjective(self.model, data, loss, open_teacher(self, loss.teacher), function)
        return Stream(objective.examples, objective)

    def evaluator(self, data: Examples | Collection, loss: EmbedLoss) -> Evaluator:
        if isinstance(data, Examples) and data.shape is TEXTS:
            raise DataError("Texts alone cannot be evaluated on. Give data.eval as scored pairs or as queries.")
        return partial(evaluate_embedder, data=data)  # Uncached, since these weights will not be seen again.


class Batch(NamedTuple):
    queries: list[str]  # For scored pairs, all first texts and then all second ones.
    documents: list[str]  # Each query's positive in turn, then the negatives.
    owners: list[int]  # For each document, the query whose row it came from.
    scores: list[float]

    @property
    def texts(self) -> Texts:
        return [*((text, "query") for text in self.queries), *((text, "document") for text in self.documents)]


class EmbedObjective(Objective):
    """One loss on the vectors of the whole step. The engine makes them in micro-batches, as GradCache does."""

    def __init__(
        self, model: Embedder, data: Examples, loss: EmbedLoss, teacher: Teacher | None, function: UserLoss | None
    ) -> None:
        self.model, self.shape, self.loss, self.teacher, self.function = model, data.shape, loss, teacher, function
        layers = range(1, model.depth) if loss.layers == "all" else loss.layers or ()
        model.check_cut("loss.dimensions", max(loss.dimensions or [1]), "loss.layers", max(layers, default=1))
        self.earlier_layers = sorted(set(layers) - {model.depth})
        if loss.angle_weight and any(width % 2 for width in loss.dimensions or [model.width]):
            raise SettingsError("loss.name=angle halves each vector, so loss.dimensions must all be even.")
        self.top_score = max(pair.score for pair in data) if is_scored(data) else 1.0
        self.examples = Lazy(len(data), data.__getitem__)
        if data.shape is QUERY_ROWS:  # Each positive of a row is an example.
            self.positives = PositiveIndex(data)
            self.examples = Lazy(len(self.positives), partial(self._with_one_positive, data))
        if teacher is not None:
            spread = range(0, len(self.examples), max(1, len(self.examples) // EXAMPLES_TO_FIT))
            sample = self._batch([self.examples[i] for i in spread]).texts if loss.target == "vectors" else None
            self.distillation = Distillation(model, teacher, sample)

    def preview(self, example: Any) -> list[Shown]:
        batch, tokenizer = self._batch([example]), self.model.backbone.tokenizer
        shown: list[Shown] = [(role, self.model.tokenize([text], role)[0], tokenizer) for text, role in batch.texts]
        return shown + [("score", score, None) for score in batch.scores]

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        texts = self._batch(batch)
        sequences = self.model.tokenize(texts.queries, "query") + self.model.tokenize(texts.documents, "document")
        loss = self._loss(texts)

        def parts() -> Iterator[dict[str, torch.Tensor]]:
            vectors = self.model(sequences, [*self.earlier_layers, self.model.depth])
            yield LastPart(
                {"loss": nested(loss, vectors, self.loss.dimensions, self.earlier_layers)}, self.model.engine
            )

        return [Update(1, parts)]

    def _with_one_positive(self, data: Examples, place: int) -> QueryRow:
        row: QueryRow = data[self.positives.rows[place]]
        return row._replace(positives=[row.positives[self.positives.slots[place]]])

    def _batch(self, rows: list[Any]) -> Batch:
        if self.shape is TEXTS:
            return Batch([], [row.text for row in rows], [], [])
        if self.shape is not QUERY_ROWS:
            firsts, seconds, scores = zip(*rows, strict=True)
            return Batch([*firsts, *seconds], [], [], list(scores))
        owned = [(number, row.positives[0]) for number, row in enumerate(rows)]
        owned += [(number, text) for number, row in enumerate(rows) for text in row.negatives[: self.loss.negatives]]
        return Batch([row.query for row in rows], [text for _, text in owned], [number for number, _ in owned], [])

    def _loss(self, batch: Batch) -> Loss:
        device, similarity = self.model.device, self.model.trained_similarity
        owners = put(batch.owners, device)
        if self.function:
            return partial(self._by_function, self.function, batch)
        if self.loss.target == "vectors":
            return self.distillation.on_vectors(batch.texts)
        if self.loss.target == "scores":
            return self.distillation.on_scores(batch.queries, batch.documents, owners, self.loss.scale, similarity)
        if self.shape is QUERY_ROWS:
            known = put(self.positives.known(batch.queries, batch.documents), device)
            return self.loss.on_queries(owners, known, similarity)
        # Scores become their places in sorted order, since two close ones could be equal in fp32.
        order = {score: place for place, score in enumerate(sorted({*batch.scores, self.top_score}))}
        return self.loss.on_pairs(
            put([order[score] for score in batch.scores], device), order[self.top_score], similarity
        )

    def _by_function(self, function: UserLoss, batch: Batch, vectors: torch.Tensor) -> torch.Tensor:
        device, count = vectors.device, len(batch.queries)
        if self.shape is not QUERY_ROWS:
            first, second = (own.clone() for own in vectors.chunk(2))
            return function.giving([], "one number", first=first, second=second, labels=put(batch.scores, device))
        parts = (own.clone() for own in vectors.split([count, count, len(batch.documents) - count]))
        arguments = dict(zip(OF_QUERIES[0], parts, strict=True))
        arguments["owners"] = put(batch.owners[count:], device).long()
        arguments["known"] = put(self.positives.known(batch.queries, batch.documents), device)
        return function.giving([], "one number", **arguments)
