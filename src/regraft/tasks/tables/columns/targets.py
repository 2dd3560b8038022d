"""A column as a target: what the decoder must give, its loss, and how outputs become predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional

from regraft.core.errors import ModelError, SettingsError
from regraft.evaluation.calibration import WEAK_PRIOR, fit_label_thresholds, fit_temperature, fit_threshold
from regraft.evaluation.statistics import Values
from regraft.tasks.tables.columns.intervals import Intervals, Sample, conformal_rank
from regraft.tasks.tables.columns.types import Binary, Category, Column, Number, Row, Set, Standardised
from regraft.training.objective import LazyDataset

LINK_KNEE = 3.0  # A multiple of the mean.
LOG_OFFSET = 0.05  # A share of the mean.
ThresholdMetric = Literal["f1", "accuracy", "balanced_accuracy", "mcc"]


class Extras(NamedTuple):
    """What `predict` is to add, besides each prediction."""

    probabilities: bool = False
    interval: float | None = None
    explain: bool = False


class TargetFit(BaseModel):
    """What is saved of a target, beside its column."""

    weight: float = 1.0
    loss: Literal["squared", "huber"] | None = None
    class_weights: list[float] = []  # One for each class; for a binary target, false and then true.
    usual: list[float] = []  # The frequency of each class or label in the training rows.
    sharpness: float = 1.0  # One over the temperature, fitted on the held-out rows.
    threshold: float | None = None  # The least probability at which a binary target is true, or a label is in a set.
    thresholds: list[float] = []  # Those fitted for a set, one for each label.
    threshold_for: ThresholdMetric | None = None  # The metric that chooses the threshold, on held-out rows.
    log_link: bool = False  # Whether a network's output is the logarithm of a skewed number over its mean.
    intervals: Intervals | None = None
    residuals: list[float] = []  # Only in older saved models: absolute held-out errors, sorted and evenly spaced.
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

    @abstractmethod
    def explained(self, outputs: Tensor, predicted: Tensor) -> Values:
        """[rows, values]: the numbers, or the log-odds of what is chosen for the one row of outputs `predicted`."""

    def unweighted(self) -> Self:
        """A copy with no class weights and no calibration."""
        fields = self.fit.model_dump(include={"weight", "loss", "usual", "log_link"})
        return type(self)(self.column, TargetFit(**fields, class_weights=[1.0] * len(self.fit.class_weights)))

    def uncalibrated(self) -> Self:
        """A copy without calibration, to be calibrated on other rows."""
        threshold = None if self.fit.threshold_for else self.fit.threshold
        unfitted: dict[str, Any] = {"sharpness": 1.0, "threshold": threshold, "thresholds": []}
        return type(self)(self.column, self.fit.model_copy(update=unfitted))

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
        """Numbers have no temperature."""

    def numbers(self, outputs: Tensor) -> Values:
        """[rows, width], in the column's own units."""
        return self.column.restored(outputs.numpy())

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        return {"prediction": self.numbers(outputs).tolist()}

    def explained(self, outputs: Tensor, predicted: Tensor) -> Values:
        return self.numbers(outputs)


class NumberTarget(NumericTarget):
    """One number. It stays within its column's limits, and has intervals."""

    column: Number

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        if not self.fit.log_link:
            return super().losses(outputs, labels)
        # Poisson's deviance is least at the mean, as the squared error is, but the largest values do not rule it.
        truth, ratios = (1 + labels / self._mean).clamp(min=0), self._ratios(outputs)
        return 2 * self._mean**2 * (torch.xlogy(truth, truth) - truth * ratios.log() - truth + ratios).mean(1)

    def held_out_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return super().losses(self._standardised(outputs), labels)

    def numbers(self, outputs: Tensor) -> Values:
        return self._clipped(super().numbers(self._standardised(outputs)))

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        return {"prediction": self.numbers(outputs)[:, 0].tolist()}

    def sample(self, rows: Sequence[Row], outputs: Tensor) -> Sample:
        """Those of the rows that have this target."""
        known = [index for index, row in enumerate(rows) if row[self.name] is not None]
        rows = [rows[index] for index in known]
        return Sample(rows, self.numbers(outputs[known])[:, 0], np.array([row[self.name] for row in rows]))

    def fit_intervals(self, inputs: Sequence[Column], held_out: Sample, trained: Sample | None = None) -> None:
        self.fit.intervals, self.fit.residuals, self.fit.residual_count = None, [], 0
        floor, mean = self.column.limits[0], self.column.mean[0]
        offset = LOG_OFFSET * mean if floor is not None and floor >= 0 and mean > 0 else None
        shape = trained if trained and len(trained.rows) > len(held_out.rows) else held_out
        if held_out.rows and np.isfinite(np.append(held_out.predicted, shape.predicted)).all():
            self.fit.intervals = Intervals.fit(inputs, shape, offset)
            if shape is trained:
                self.fit.intervals.conformalize(inputs, held_out)

    def interval(self, inputs: Sequence[Column], rows: Sequence[Row], predictions: Any, level: float) -> Values:
        """[rows, 2]: a low and a high end, between which a new row's number lies at least `level` of the time."""
        fit, predicted = self.fit, np.array(predictions, np.float64)
        size = fit.intervals.size if fit.intervals else fit.residual_count
        if fit.drift:
            raise SettingsError(f"No interval of {self.name!r} can be promised for later rows: {fit.drift}.")
        if not size:
            raise ModelError(f"The model has no held-out errors of {self.name!r} to make intervals of. Train it again.")
        if (rank := conformal_rank(size, level)) > size:
            max_level = math.floor(1000 * size / (size + 1)) / 1000
            raise SettingsError(f"{self.name!r} had {size} held-out rows, which allow at most interval={max_level}.")
        if fit.intervals:
            margins = fit.intervals.margins(inputs, rows, predicted, level)
        else:
            margins = np.array([-1, 1]) * fit.residuals[math.ceil(rank * len(fit.residuals) / size) - 1]
        return self._clipped(predicted[:, None] + margins)

    @property
    def _mean(self) -> float:
        """The mean, in standard deviations."""
        return self.column.mean[0] / self.column.deviation[0]

    def _ratios(self, outputs: Tensor) -> Tensor:
        """The numbers over their mean. The link turns linear for large ones, so that a far input cannot blow it up."""
        knee = math.log(LINK_KNEE)
        return outputs.clamp(-30, knee).exp() * (1 + (outputs - knee).relu())

    def _standardised(self, outputs: Tensor) -> Tensor:
        return (self._ratios(outputs) - 1) * self._mean if self.fit.log_link else outputs

    def _clipped(self, numbers: Values) -> Values:
        low, high = self.column.limits
        return numbers.clip(-np.inf if low is None else low, high)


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

    def explained(self, outputs: Tensor, predicted: Tensor) -> Values:
        logits = self._calibrated(outputs.double())
        chosen = torch.tensor([1]) if isinstance(self.column, Binary) else self.choices(predicted)
        return (logits[:, chosen] - logits.index_fill(1, chosen, -math.inf).logsumexp(1, keepdim=True)).numpy()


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

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._calibrated(outputs.double()).sigmoid()

    def calibrate(self, outputs: Tensor, labels: Tensor, weights: Tensor, prior: float = WEAK_PRIOR) -> None:
        super().calibrate(outputs, labels, weights, prior)
        if self.fit.threshold_for:
            probabilities = self.probabilities(outputs).numpy()
            self.fit.thresholds = fit_label_thresholds(probabilities, labels.numpy(), weights.numpy()).tolist()

    def choices(self, outputs: Tensor) -> Tensor:
        """[rows, labels]: whether each label is predicted."""
        if thresholds := self.fit.thresholds or self.fit.threshold:
            return self.probabilities(outputs) >= torch.tensor(thresholds, dtype=torch.float64)
        return self._calibrated(outputs) + outputs.new_tensor(self.fit.class_weights).log() > 0

    def explained(self, outputs: Tensor, predicted: Tensor) -> Values:
        return self._calibrated(outputs.double())[:, self.choices(predicted)[0]].numpy()

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        chosen = [row.nonzero()[:, 0].tolist() for row in self.choices(outputs)]
        probabilities = self.probabilities(outputs)
        return {
            "prediction": [[self.column.labels[index] for index in row] for row in chosen],
            "probability": [scores[row].tolist() for scores, row in zip(probabilities, chosen, strict=True)],
        } | (_by_class(self.column.labels, probabilities) if extras.probabilities else {})


TARGETS: dict[str, type[Target]] = {"number": NumberTarget, "vector": NumericTarget}
TARGETS |= {"binary": ClassTarget, "category": ClassTarget, "set": SetTarget}


def _by_class(names: Sequence[Any], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability_{name}": column for name, column in zip(names, probabilities.T.tolist(), strict=True)}


def _is_present(values: Sequence[Any]) -> Tensor:
    return torch.tensor([value is not None for value in values], dtype=torch.bool)
