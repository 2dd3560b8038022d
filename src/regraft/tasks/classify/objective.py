"""A classifier's training step, by a loss on its logits or a contrastive one on its features."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from regraft.data.label_set import MULTI_LABEL, REGRESSION
from regraft.data.shapes.reader import Examples
from regraft.engine.devices import to_device
from regraft.models.classifiers.classifier import Classifier
from regraft.models.classifiers.text import TextClassifier
from regraft.tasks.classify.fitting import HeadFitter
from regraft.training.contrastive import ClassBatches, supervised_contrastive
from regraft.training.loss import UserLoss
from regraft.training.objective import LastPart, Objective, PreviewItem, Update, summed_update


class ClassifyObjective(Objective):
    """Its examples are the rows' indices."""

    def __init__(self, model: Classifier, data: Examples, fitter: HeadFitter) -> None:
        self.model, self.data, self.fitter = model, data, fitter

    def preview(self, example: int) -> list[PreviewItem]:
        model, row = self.model, self.data[example]
        shown: PreviewItem = "input", str(row.content), None
        if isinstance(model, TextClassifier):
            shown = "input", model.tokenize([row.input])[0], model.backbone.tokenizer
        return [shown, ("label", row.label, None)]

    def note_progress(self, done: int, steps: int, epoch: float) -> None:
        self.model.pending_fit = self.fitter.fit


class LogitObjective(ClassifyObjective):
    def __init__(self, model: Classifier, data: Examples, fitter: HeadFitter, function: UserLoss | None) -> None:
        super().__init__(model, data, fitter)
        self.function, self.is_regression = function, model.label_set.problem_type == REGRESSION
        self.variance = (float(model.label_set.targets(data).var()) or 1.0) if self.is_regression else 1.0

    def updates(self, batch: list[int], step: int) -> list[Update]:
        model, rows = self.model, [self.data[index] for index in batch]
        inputs, targets = [row.input for row in rows], torch.from_numpy(model.label_set.targets(rows))
        targets = to_device(targets.float() if self.is_regression or targets.ndim > 1 else targets, model.device)
        if not isinstance(model, TextClassifier):
            return [Update(len(rows), lambda: [self._sums(model(inputs), targets)])]
        sequences = model.tokenize(inputs)

        def sums(indices: list[int]) -> dict[str, Tensor]:
            return self._sums(model.all_logits([sequences[index] for index in indices]), targets[indices])

        return [summed_update(model.engine, range(len(rows)), [[sequence] for sequence in sequences], sums, len(rows))]

    def _sums(self, logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
        logits = logits[:, 0] * self.model.logit_scale if self.is_regression else logits
        if self.function:
            arguments: dict[str, Any] = {"logits": logits.clone(), "labels": targets}
            return {"loss": self.function.call_checked([len(logits)], "a loss for each row", **arguments).sum()}
        if self.is_regression:
            return {"loss": (logits - targets).square().sum() / self.variance}
        if self.model.label_set.problem_type == MULTI_LABEL:
            return {"loss": functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")}
        loss = functional.cross_entropy(logits, targets, reduction="sum")
        return {"loss": loss, "accuracy": (logits.argmax(1) == targets).sum()}


class ContrastiveObjective(ClassifyObjective):
    def __init__(self, model: Classifier, data: Examples, fitter: HeadFitter, scale: float) -> None:
        super().__init__(model, data, fitter)
        self.scale = scale
        self.batches = ClassBatches(data, model.label_set, use_names=isinstance(data[0].input, str))

    def updates(self, batch: list[int], step: int) -> list[Update]:
        inputs, membership = self.batches.complete(batch, step)

        def parts() -> Iterator[dict[str, Tensor]]:
            features = self.model.features(inputs)
            # A head ignores what all features have in common, and so must the cosine.
            centred, members = features - features.mean(0), to_device(membership, features.device)
            yield LastPart({"loss": supervised_contrastive(centred, members, self.scale)}, *self.model.engines)

        return [Update(1, parts)]
