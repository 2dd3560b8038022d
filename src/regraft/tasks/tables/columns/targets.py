"""A column as a target: what the decoder must give, its loss, and how outputs become predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from regraft.core.errors import ModelError, SettingsError
from regraft.evaluation.calibration import WEAK_PRIOR, fit_temperature, fit_threshold
from regraft.tasks.tables.columns.types import Binary, Category, Column, Set, Standardised, Vector
from regraft.training.objective import LazyDataset

MAX_RESIDUALS = 1000
ThresholdMetric = Literal["f1", "accuracy", "balanced_accuracy", "mcc"]


class Extras(NamedTuple):
    """What `predict` is to add, besides each prediction."""

    probabilities: bool = False
    interval: float | None = None


class TargetFit(BaseModel):
    """What is saved of a target, beside its column."""

    weight: float = 1.0
    loss: Literal["squared", "huber"] | None = None
    class_weights: list[float] = []  # One for each class; for a binary target, false and then true.
    usual: list[float] = []  # The frequency of each class or label in the training rows.
    sharpness: float = 1.0  # One over the temperature, fitted on the held-out rows.
    threshold: float | None = None  # The least probability at which a binary target is true.
    threshold_for: ThresholdMetric | None = None  # The metric that chooses the threshold, on held-out rows.
    residuals: list[float] = []  # A number's absolute held-out errors, sorted; evenly spaced ones if there are many.
    residual_count: int = 0
    drift: str | None = None  # With data.time, why those errors do not stand for later ones.


class Target(ABC):
    """A target column. In its methods, `outputs` are the decoder's, [rows, width], and `labels` are `encode`'s."""

    def __init__(self, column: Column, fit: TargetFit) -> None:
        self.column, self.fit, self.name = column, fit, column.name

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def encode(self, values: Sequence[Any]) -> tuple[Any, Tensor]:
        """The labels, which give a tensor when indexed by rows; and a mask of the rows that have one."""

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss, weighted as in training."""

    @abstractmethod
    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        """The columns that `predict` adds, by their suffixes."""

    def unweighted(self) -> Self:
        """A copy with no class weights and no calibration."""
        fields = self.fit.model_dump(include={"weight", "loss", "usual"})
        return type(self)(self.column, TargetFit(**fields, class_weights=[1.0] * len(self.fit.class_weights)))

    def uncalibrated(self) -> Self:
        """A copy without calibration, to be calibrated on other rows."""
        threshold = None if self.fit.threshold_for else self.fit.threshold
        return type(self)(self.column, self.fit.model_copy(update={"sharpness": 1.0, "threshold": threshold}))

    def prior_outputs(self) -> Tensor:
        """[width]: the outputs of a model that knows only the training rows' average."""
        return torch.zeros(self.width)

    def held_out_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return self.losses(outputs, labels)

    def calibrate(self, outputs: Tensor, labels: Tensor, weights: Tensor, prior: float = WEAK_PRIOR) -> None:
        self.fit.sharpness = 1.0
        logits = self._calibrated(outputs.double()).numpy()
        self.fit.sharpness = 1 / fit_temperature(logits, labels.numpy(), weights.numpy(), prior)

    def _logits(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (1, 0)) if isinstance(self.column, Binary) else outputs

    def _calibrated(self, outputs: Tensor) -> Tensor:
        # Training under a class weight adds its logarithm to that class's logit.
        return (self._logits(outputs) - outputs.new_tensor(self.fit.class_weights).log()) * self.fit.sharpness


class NumericTarget(Target):
    column: Standardised

    @property
    def width(self) -> int:
        return len(self.column.mean)

    def encode(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.column.standardised(values)), _is_present(values)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        loss = functional.huber_loss if self.fit.loss == "huber" else functional.mse_loss
        return torch.as_tensor(loss(outputs, labels, reduction="none")).mean(1)

    def calibrate(self, outputs: Tensor, labels: Tensor, weights: Tensor, prior: float = WEAK_PRIOR) -> None:
        if not isinstance(self.column, Vector):
            errors, size = (outputs - labels)[:, 0].abs().sort().values, len(labels)
            count = min(size, MAX_RESIDUALS)
            ranks = [math.ceil(index * size / count) - 1 for index in range(1, count + 1)]
            self.fit.residuals = (errors[ranks].double() * self.column.deviation[0]).tolist()
            self.fit.residual_count = size

    def margin(self, level: float) -> float:
        """Split conformal prediction: a new row's error is within this, at least `level` of the time."""
        size = self.fit.residual_count
        if self.fit.drift:
            raise SettingsError(f"No interval of {self.name!r} can be promised for later rows: {self.fit.drift}.")
        if not size:
            raise ModelError(f"The model has no held-out errors of {self.name!r} to make intervals of. Train it again.")
        if (rank := math.ceil(round((size + 1) * level, 9))) > size:
            max_level = math.floor(1000 * size / (size + 1)) / 1000
            raise SettingsError(f"{self.name!r} had {size} held-out rows, which allow at most interval={max_level}.")
        return self.fit.residuals[math.ceil(rank * len(self.fit.residuals) / size) - 1]

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        numbers = self.column.restored(outputs.numpy())
        if isinstance(self.column, Vector):
            return {"prediction": numbers.tolist()}
        shifts = {"prediction": 0.0}
        if extras.interval:
            shifts |= {"low": -self.margin(extras.interval), "high": self.margin(extras.interval)}
        return {suffix: (numbers[:, 0] + shift).tolist() for suffix, shift in shifts.items()}


class ClassTarget(Target):
    """A category, or a binary column as the two classes false and true."""

    column: Binary | Category

    @property
    def names(self) -> list[Any]:
        return [False, True] if isinstance(self.column, Binary) else self.column.labels

    @property
    def width(self) -> int:
        return 1 if isinstance(self.column, Binary) else len(self.names)

    def encode(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """Encode the classes, masking out any that training never saw."""
        ids = {name: index for index, name in enumerate(self.names)}
        labels = torch.tensor([ids.get(value, -1) for value in values], dtype=torch.long)
        return labels.clamp(min=0), labels >= 0

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights = outputs.new_tensor(self.fit.class_weights)
        return functional.cross_entropy(self._logits(outputs), labels, weights, reduction="none")

    def prior_outputs(self) -> Tensor:
        logits = (torch.tensor(self.fit.usual) * torch.tensor(self.fit.class_weights)).log()
        return logits[1:] - logits[:1] if self.width == 1 else logits - logits.mean()

    def held_out_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(self._calibrated(outputs), labels, reduction="none")

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._calibrated(outputs.double()).softmax(1)

    def calibrate(self, outputs: Tensor, labels: Tensor, weights: Tensor, prior: float = WEAK_PRIOR) -> None:
        super().calibrate(outputs, labels, weights, prior)
        if self.fit.threshold_for and len(labels):
            scores, metric = self.probabilities(outputs)[:, 1].numpy(), self.fit.threshold_for
            self.fit.threshold = fit_threshold(scores, labels.numpy(), weights.double().numpy(), metric)

    def choices(self, outputs: Tensor) -> Tensor:
        """Each row's predicted class. Class weights shift this choice, but not the probabilities."""
        if self.fit.threshold is not None:
            return (self.probabilities(outputs)[:, 1] >= self.fit.threshold).long()
        return (self.probabilities(outputs) * outputs.new_tensor(self.fit.class_weights)).argmax(1)

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        column, chosen, probabilities = self.column, self.choices(outputs), self.probabilities(outputs)
        if isinstance(column, Binary):
            names, confidence = [column.written(False), column.written(True)], probabilities[:, 1]
        else:
            names, confidence = column.written, probabilities.gather(1, chosen[:, None])[:, 0]
        columns = {"prediction": [names[index] for index in chosen.tolist()], "probability": confidence.tolist()}
        return columns | (_by_class(names, probabilities) if extras.probabilities else {})


class SetTarget(Target):
    """A set: each label is there or not."""

    column: Set

    @property
    def width(self) -> int:
        return len(self.column.labels)

    def encode(self, values: Sequence[Any]) -> tuple[LazyDataset, Tensor]:
        counts = self.column.features(values).counts[:, : self.width]
        return LazyDataset(len(values), lambda rows: torch.from_numpy(counts[rows].toarray())), _is_present(values)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weight = outputs.new_tensor(self.fit.class_weights)
        return functional.binary_cross_entropy_with_logits(outputs, labels, pos_weight=weight, reduction="none").mean(1)

    def prior_outputs(self) -> Tensor:
        return torch.tensor(self.fit.usual).logit(1e-4) + torch.tensor(self.fit.class_weights).log()

    def held_out_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits = self._calibrated(outputs)
        return functional.binary_cross_entropy_with_logits(logits, labels.to(logits.dtype), reduction="none").mean(1)

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        logits = self._calibrated(outputs)
        is_chosen = logits + outputs.new_tensor(self.fit.class_weights).log() > 0
        chosen, probabilities = [row.nonzero()[:, 0].tolist() for row in is_chosen], logits.sigmoid()
        return {
            "prediction": [[self.column.labels[index] for index in row] for row in chosen],
            "probability": [scores[row].tolist() for scores, row in zip(probabilities, chosen, strict=True)],
        } | (_by_class(self.column.labels, probabilities) if extras.probabilities else {})


TARGETS: dict[str, type[Target]] = dict.fromkeys(("number", "vector"), NumericTarget)
TARGETS |= {"binary": ClassTarget, "category": ClassTarget, "set": SetTarget}


def _by_class(names: Sequence[Any], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability_{name}": column for name, column in zip(names, probabilities.T.tolist(), strict=True)}


def _is_present(values: Sequence[Any]) -> Tensor:
    return torch.tensor([value is not None for value in values], dtype=torch.bool)
