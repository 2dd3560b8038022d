"""An embedder on rows of `text` and `label`: texts of one class get vectors that lie together."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

from regraft.core.errors import DataError, SettingsError
from regraft.data.label_set import REGRESSION, LabelSet, infer_label_set
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.labels import LABEL, LABELLED_TEXTS, TEXT, LabelledRow
from regraft.data.shapes.reader import Examples, Shape
from regraft.engine.devices import to_device
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import means
from regraft.models.embedders.embedder import Embedder
from regraft.tasks.embed.losses import matryoshka
from regraft.tasks.embed.settings import EmbedLoss
from regraft.training.contrastive import ClassBatches, supervised_contrastive
from regraft.training.objective import LastPart, Objective, PreviewItem, Update

ROWS_AT_ONCE = 256


def labelled_shape(settings: ReadingSettings) -> Shape:
    """`data.columns.label` also names the score of a pair, so there the two shapes share a role."""
    role = "score" if "label" in settings.columns else "label"

    def parse(row: Any) -> Any:
        return LABELLED_TEXTS.parse(row | {"label": row[role]})

    return replace(LABELLED_TEXTS, parse=parse, required=TEXT | {role: LABEL["label"]}, last_resort=True)


def is_labelled(data: object) -> TypeGuard[Examples]:
    return isinstance(data, Examples) and data.shape.example is LabelledRow


def _classes_of(data: Examples) -> LabelSet:
    if (label_set := infer_label_set(data)).problem_type == REGRESSION:
        raise DataError("The labels are numbers, not classes. To predict them, use task=classify.")
    return label_set


class LabelledObjective(Objective):
    """Its examples are the rows' indices."""

    def __init__(self, model: Embedder, data: Examples, loss: EmbedLoss) -> None:
        if model.family != "dense":
            raise SettingsError("Labelled texts train one dense vector for each text, and this model has none.")
        model.check_size(max(loss.dimensions or (), default=None), prefix="loss.")
        self.model, self.data, self.loss = model, data, loss
        self.batches = ClassBatches(data, _classes_of(data), use_names=True)

    def preview(self, example: int) -> list[PreviewItem]:
        row, tokenizer = self.data[example], self.model.backbone.tokenizer
        return [("text", self.model.tokenize([row.content], "query")[0], tokenizer), ("label", row.label, None)]

    def updates(self, batch: list[int], step: int) -> list[Update]:
        texts, membership = self.batches.complete(batch, step)
        sequences, members = self.model.tokenize(texts, "query"), to_device(membership, self.model.device)
        loss = partial(supervised_contrastive, membership=members, scale=self.loss.scale)

        def parts() -> Iterator[dict[str, Tensor]]:
            yield LastPart(
                {"loss": matryoshka(loss, self.model(sequences), self.loss.dimensions, ())}, self.model.engine
            )

        return [Update(1, parts)]


def evaluate_labelled(model: Embedder, data: Examples, **embed_options: Any) -> Evaluation:
    """`accuracy` is how often a text's nearest other text shares a class with it."""
    label_set = _classes_of(data)
    labels = [set(label_set.indices(row)) for row in data]
    vectors, nearest = model.embed([row.content for row in data], "query", **embed_options), list[int]()
    for start in range(0, len(data), ROWS_AT_ONCE):
        scores = model.scores(vectors[start : start + ROWS_AT_ONCE], vectors).cpu().numpy()
        np.fill_diagonal(scores[:, start:], -np.inf)
        nearest += scores.argmax(1).tolist()
    hits = [float(not labels[index].isdisjoint(labels[other])) for index, other in enumerate(nearest)]

    def inputs(index: int) -> dict[str, Any]:
        return {"text": data[index].content, "label": data[index].label}

    def results(index: int) -> dict[str, Any]:
        return {f"nearest_{name}": cell for name, cell in inputs(nearest[index]).items()} | {"accuracy": hits[index]}

    return Evaluation(len(data), means({"accuracy": hits}), inputs, results, [1 - hit for hit in hits])
