"""`task=embed`: texts that belong together get vectors that lie together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from pydantic import Field, PositiveInt

from regraft.backbone.backbone import Placement
from regraft.backbone.opening import locate
from regraft.errors import DataError, SettingsError
from regraft.io.settings import ReadingSettings
from regraft.io.shapes import Examples, Shape, read_examples
from regraft.retrieval import embed_evaluation as embed_metrics
from regraft.retrieval.collection import Collection, is_beir, read_beir
from regraft.retrieval.distillation import EXAMPLES_TO_FIT, Distillation, Texts
from regraft.retrieval.embed_evaluation import is_scored
from regraft.retrieval.embed_loss import Candidates, EmbedLoss, Loss
from regraft.retrieval.embedder import Embedder, Role
from regraft.retrieval.nested import nested
from regraft.retrieval.settings import EmbedderSettings
from regraft.retrieval.shapes import QUERY_ROWS, SCORED_PAIRS, TEXTS, PositiveIndex, Text
from regraft.retrieval.teacher import is_reranker, open_teacher
from regraft.tasks.base import BaseTask, DataOptions, LoadOptions, Recipe, Shown
from regraft.training.task import Metrics, ParameterGroup, Update


class EmbedRecipe(Recipe):
    model: EmbedderSettings
    loss: EmbedLoss = EmbedLoss()


class EmbedLoadOptions(LoadOptions):
    model: EmbedderSettings


class EmbedEvalOptions(DataOptions):
    model: EmbedderSettings
    dimensions: PositiveInt | None = Field(None, description="Keep only a vector's first N numbers.")
    layers: PositiveInt | None = Field(None, description="Run only the first N layers.")


class EmbedPredictOptions(EmbedEvalOptions):
    role: Role | None = Field(None, description="Picks the prompt. Default: none.")


class MineOptions(DataOptions):
    model: EmbedderSettings
    corpus: Any = Field(None, description="Documents to search, besides those of the data: a table of `text`.")
    negatives: PositiveInt = Field(5, description="The most to keep for a row.")
    relative_margin: float | None = Field(
        None, description="Drop what scores within this share of the lowest positive, or above it. Default: 0.05."
    )
    margin: float | None = Field(None, description="The same as a difference of cosines, in its place.")


class Batch(NamedTuple):
    queries: list[str]  # For scored pairs, all first texts and then all second ones.
    documents: list[str]  # Each query's positive in turn, then the negatives.
    owners: list[int]  # For each document, the query whose row it came from.
    scores: list[float]

    @property
    def texts(self) -> Texts:
        return [*((text, "query") for text in self.queries), *((text, "document") for text in self.documents)]


class EmbedTask(BaseTask):
    model_type = Embedder
    recipe_type = EmbedRecipe
    load_options = EmbedLoadOptions
    eval_options = EmbedEvalOptions
    predict_options = EmbedPredictOptions
    mine_options = MineOptions
    learning_rates = (5e-5, 2e-4)

    model: Embedder
    data: Examples

    @classmethod
    def read(cls, source: Any, settings: ReadingSettings, split: str) -> Examples | Collection:
        if not is_beir(source):
            return read_examples(source, (SCORED_PAIRS, QUERY_ROWS, *[TEXTS] * (split == "train")), settings, split)
        collection = read_beir(source, settings, split)
        return collection.as_rows() if split == "train" else collection

    @classmethod
    def resolve(cls, recipe: EmbedRecipe, data: Examples) -> None:
        loss, scored = recipe.loss, is_scored(data)
        if data.shape is TEXTS and not loss.teacher:
            raise DataError(
                "data.train has no column for a positive or a score, and texts alone can only be distilled. "
                "Name the column with data.columns.positive=COLUMN, or give a loss.teacher."
            )
        has_negatives = data.shape is QUERY_ROWS and any(row.negatives for row in data.rows)
        loss.resolve(scored, has_negatives, bool(loss.teacher and is_reranker(locate(loss.teacher))))
        if loss.teacher:
            return
        if scored and all(pair.score == data.rows[0].score for pair in data.rows):
            raise DataError(
                "Every pair has the same score, so there is no order to learn. Give them as query, positive."
            )
        if recipe.train.batch_size == 1 and (not has_negatives or recipe.loss.negatives == 0):
            raise SettingsError("With train.batch_size=1 an example has nothing to be compared with. Use 2 or more.")

    @classmethod
    def first_metric(cls, data: Examples | Collection) -> str:
        return "spearman" if is_scored(data) else "ndcg@10"

    @classmethod
    def measure(cls, model: Embedder, data: Examples | Collection, options: EmbedEvalOptions) -> Metrics:
        return embed_metrics.measure(model, data, options.dimensions, options.layers, cache=True)

    @classmethod
    def predict_shapes(cls, options: EmbedPredictOptions) -> tuple[Shape, ...]:
        return (TEXTS,)

    @classmethod
    def predict_columns(cls, options: Any) -> list[str]:
        return ["embedding"]

    @classmethod
    def predict(cls, model: Embedder, examples: list[Text], options: EmbedPredictOptions) -> list[list[Any]]:
        texts = [example.text for example in examples]
        return [model.embed(texts, options.role, dimensions=options.dimensions, layers=options.layers).tolist()]

    def __init__(
        self, recipe: EmbedRecipe, model: Embedder, data: Examples, held_out: Any, placement: Placement
    ) -> None:
        super().__init__(recipe, model, data, held_out, placement)
        self.loss = loss = recipe.loss
        layers = range(1, model.depth) if loss.layers == "all" else loss.layers or ()
        model.check_cut("loss.dimensions", max(loss.dimensions or [1]), "loss.layers", max(layers, default=1))
        self.earlier_layers = sorted(set(layers) - {model.depth})
        if loss.angle_weight and any(width % 2 for width in loss.dimensions or [model.width]):
            raise SettingsError("loss.name=angle halves each vector, so loss.dimensions must all be even.")
        self.positives = PositiveIndex(data.rows) if data.shape is QUERY_ROWS else None
        self.top_score = max(pair.score for pair in data.rows) if is_scored(data) else 1.0
        self.distillation: Distillation | None = None
        if loss.teacher:
            teacher = open_teacher(self.note_input("loss.teacher", locate(loss.teacher)), placement)
            spread = list(range(0, self.size, max(1, self.size // EXAMPLES_TO_FIT)))
            sample = self._batch(spread).texts if loss.target == "vectors" else None
            self.distillation = Distillation(model, teacher, sample)

    @property
    def size(self) -> int:
        return len(self.positives or self.data)

    def parameter_groups(self) -> list[ParameterGroup]:
        [group] = super().parameter_groups()
        if self.distillation is not None:
            group.parameters.update(self.distillation.named_parameters("distillation"))
        return [group]

    def evaluate(self) -> Metrics | None:
        # Uncached, since these weights will not be seen again.
        return self.held_out and embed_metrics.measure(self.model, self.held_out, None, None, cache=False)

    def preview(self) -> list[Shown]:
        batch, tokenizer = self._batch([0]), self.model.backbone.tokenizer
        shown: list[Shown] = [(role, self.model.tokenize([text], role)[0], tokenizer) for text, role in batch.texts]
        return shown + [("score", score, None) for score in batch.scores]

    def updates(self, examples: list[int], step: int) -> list[Update]:
        batch = self._batch(examples)
        sequences = self.model.tokenize(batch.queries, "query") + self.model.tokenize(batch.documents, "document")
        loss = self._loss(batch)

        def parts() -> Iterator[dict[str, torch.Tensor]]:
            vectors = self.model(sequences, [*self.earlier_layers, self.model.depth])
            yield {"loss": nested(loss, vectors, self.loss.dimensions, self.earlier_layers)}

        return [Update(1, parts)]

    def _batch(self, examples: list[int]) -> Batch:
        if self.positives is None:
            rows = [self.data.rows[i] for i in examples]
            if self.data.shape is TEXTS:
                return Batch([], [row.text for row in rows], [], [])
            firsts, seconds, scores = zip(*rows, strict=True)
            return Batch([*firsts, *seconds], [], [], list(scores))
        rows = [self.data.rows[self.positives.rows[i]] for i in examples]
        owned = [(number, rows[number].positives[self.positives.slots[i]]) for number, i in enumerate(examples)]
        owned += [(number, text) for number, row in enumerate(rows) for text in row.negatives[: self.loss.negatives]]
        return Batch([row.query for row in rows], [text for _, text in owned], [number for number, _ in owned], [])

    def _loss(self, batch: Batch) -> Loss:
        device = self.model.backbone.device
        owners = torch.tensor(batch.owners, device=device)
        if self.distillation is not None:
            if self.loss.target == "vectors":
                return self.distillation.on_vectors(batch.texts)
            return self.distillation.on_scores(batch.queries, batch.documents, owners, self.loss.scale)
        if self.positives is not None:
            known = torch.from_numpy(self.positives.known(batch.queries, batch.documents))
            return self.loss.on_queries(Candidates(owners, known.to(device)))
        # Ranked here in full precision: in fp32, close scores could become equal.
        order = {score: place for place, score in enumerate(sorted({*batch.scores, self.top_score}))}
        labels = torch.tensor([order[score] for score in batch.scores], device=device)
        return self.loss.on_pairs(labels, order[self.top_score])
