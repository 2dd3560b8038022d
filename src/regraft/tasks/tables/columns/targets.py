"""A column as a target: what the decoder must give, its loss, and how outputs become predictions."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn import functional

from regraft.core.errors import ModelError, SettingsError
from regraft.evaluation.statistics import binary_metrics
from regraft.tasks.tables.columns.types import Binary, Category, Column, Set, Standardised, Vector
from regraft.training.objective import LazyDataset

MOST_RESIDUALS = 1000
LOOSE, FIRM = 2.0, 20.0  # How strongly the temperature is drawn to 1, against the held-out rows' summed loss.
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
    usual: list[float] = []  # The training rows' share of each class or label.
    sharpness: float = 1.0  # One over the temperature, fitted on the held-out rows.
    threshold: float | None = None  # The least probability at which a binary target is true.
    threshold_for: ThresholdMetric | None = None  # What that is chosen for, on the held-out rows.
    residuals: list[float] = []  # A number's held-out errors, rising. Of many, some at even ranks.
    residual_count: int = 0
    drift: str | None = None  # With data.time, why those errors do not stand for later ones.


class Target(ABC):
    """`outputs` are the decoder's, [rows, width]. `gold` is what `encode` gives."""

    def __init__(self, column: Column, fit: TargetFit) -> None:
        self.column, self.fit, self.name = column, fit, column.name

    @property
    @abstractmethod
    def width(self) -> int: ...

    @abstractmethod
    def encode(self, values: Sequence[Any]) -> tuple[Any, Tensor]:
        """The gold, which gives a tensor for any rows; and for each row whether there is any."""

    @abstractmethod
    def losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        """[rows], as training weighs them."""

    @abstractmethod
    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        """The columns that `predict` adds, by their endings."""

    def unweighted(self) -> Self:
        """With no class weights and no calibration."""
        kept = self.fit.model_dump(include={"weight", "loss", "usual"})
        return type(self)(self.column, TargetFit(**kept, class_weights=[1.0] * len(self.fit.class_weights)))

    def uncalibrated(self) -> Self:
        """A copy, to be calibrated on other rows."""
        threshold = None if self.fit.threshold_for else self.fit.threshold
        return type(self)(self.column, self.fit.model_copy(update={"sharpness": 1.0, "threshold": threshold}))

    def prior_outputs(self) -> Tensor:
        """[width]: the outputs of a model that knows only the training rows' average."""
        return torch.zeros(self.width)

    def held_out_losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        return self.losses(outputs, gold)

    def calibrate(self, outputs: Tensor, gold: Tensor, weights: Tensor, prior: float = LOOSE) -> None:
        def misfit(log_sharpness: float) -> float:
            self.fit.sharpness = float(np.exp(log_sharpness))
            # The second term keeps a few held-out rows, all of them right, from making the model certain.
            return float(self.held_out_losses(outputs.double(), gold) @ weights.double()) + prior * log_sharpness**2

        misfit(minimize_scalar(misfit, bounds=(-3, 3), method="bounded", options={"xatol": 1e-7}).x)


class Quantity(Target):
    column: Standardised

    @property
    def width(self) -> int:
        return len(self.column.mean)

    def encode(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self.column.standardised(values)), _given(values)

    def losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        loss = functional.huber_loss if self.fit.loss == "huber" else functional.mse_loss
        return torch.as_tensor(loss(outputs, gold, reduction="none")).mean(1)

    def calibrate(self, outputs: Tensor, gold: Tensor, weights: Tensor, prior: float = LOOSE) -> None:
        if not isinstance(self.column, Vector):
            errors, size = (outputs - gold)[:, 0].abs().sort().values, len(gold)
            kept = min(size, MOST_RESIDUALS)
            ranks = [math.ceil(place * size / kept) - 1 for place in range(1, kept + 1)]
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
            most = math.floor(1000 * size / (size + 1)) / 1000
            raise SettingsError(f"{self.name!r} had {size} held-out rows, which allow at most interval={most}.")
        return self.fit.residuals[math.ceil(rank * len(self.fit.residuals) / size) - 1]

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        numbers = self.column.restored(outputs.numpy())
        if isinstance(self.column, Vector):
            return {"prediction": numbers.tolist()}
        shifts = {"prediction": 0.0}
        if extras.interval:
            shifts |= {"low": -self.margin(extras.interval), "high": self.margin(extras.interval)}
        return {ending: (numbers[:, 0] + shift).tolist() for ending, shift in shifts.items()}


class Classes(Target):
    """A category, or a binary column as the two classes false and true."""

    column: Binary | Category

    @property
    def names(self) -> list[Any]:
        return [False, True] if isinstance(self.column, Binary) else self.column.labels

    @property
    def width(self) -> int:
        return 1 if isinstance(self.column, Binary) else len(self.names)

    def encode(self, values: Sequence[Any]) -> tuple[Tensor, Tensor]:
        """A class that training never saw has no gold."""
        places = {name: place for place, name in enumerate(self.names)}
        gold = torch.tensor([places.get(value, -1) for value in values], dtype=torch.long)
        return gold.clamp(min=0), gold >= 0

    def losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        weights = outputs.new_tensor(self.fit.class_weights)
        return functional.cross_entropy(self._logits(outputs), gold, weights, reduction="none")

    def prior_outputs(self) -> Tensor:
        logits = (torch.tensor(self.fit.usual) * torch.tensor(self.fit.class_weights)).log()
        return logits[1:] - logits[:1] if self.width == 1 else logits - logits.mean()

    def held_out_losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        return functional.cross_entropy(self._calibrated(outputs), gold, reduction="none")

    def probabilities(self, outputs: Tensor) -> Tensor:
        return self._calibrated(outputs.double()).softmax(1)

    def calibrate(self, outputs: Tensor, gold: Tensor, weights: Tensor, prior: float = LOOSE) -> None:
        super().calibrate(outputs, gold, weights, prior)
        if self.fit.threshold_for and len(gold):
            scores = self.probabilities(outputs)[:, 1].numpy()
            self.fit.threshold = _best_threshold(scores, gold.numpy(), weights.double().numpy(), self.fit.threshold_for)

    def choices(self, outputs: Tensor) -> Tensor:
        """Class weights tilt the choice, which is what they are for, and not the probability."""
        if self.fit.threshold is not None:
            return (self.probabilities(outputs)[:, 1] >= self.fit.threshold).long()
        return (self.probabilities(outputs) * outputs.new_tensor(self.fit.class_weights)).argmax(1)

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        column, chosen, probabilities = self.column, self.choices(outputs), self.probabilities(outputs)
        if isinstance(column, Binary):
            names, shown = [column.written(False), column.written(True)], probabilities[:, 1]
        else:
            names, shown = column.written, probabilities.gather(1, chosen[:, None])[:, 0]
        found = {"prediction": [names[place] for place in chosen.tolist()], "probability": shown.tolist()}
        return found | (_by_class(names, probabilities) if extras.probabilities else {})

    def _logits(self, outputs: Tensor) -> Tensor:
        return functional.pad(outputs, (1, 0)) if isinstance(self.column, Binary) else outputs

    def _calibrated(self, outputs: Tensor) -> Tensor:
        # Training under a class weight adds its logarithm to that class's logit.
        unweighted = self._logits(outputs) - outputs.new_tensor(self.fit.class_weights).log()
        return unweighted * self.fit.sharpness


class Labels(Target):
    """A set: each label is there or not."""

    column: Set

    @property
    def width(self) -> int:
        return len(self.column.labels)

    def encode(self, values: Sequence[Any]) -> tuple[LazyDataset, Tensor]:
        counts = self.column.features(values).counts[:, : self.width]
        return LazyDataset(len(values), lambda rows: torch.from_numpy(counts[rows].toarray())), _given(values)

    def losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        weights = outputs.new_tensor(self.fit.class_weights)
        return functional.binary_cross_entropy_with_logits(outputs, gold, pos_weight=weights, reduction="none").mean(1)

    def prior_outputs(self) -> Tensor:
        return torch.tensor(self.fit.usual).logit(1e-4) + torch.tensor(self.fit.class_weights).log()

    def held_out_losses(self, outputs: Tensor, gold: Tensor) -> Tensor:
        logits = self._calibrated(outputs)
        return functional.binary_cross_entropy_with_logits(logits, gold.to(logits.dtype), reduction="none").mean(1)

    def choices(self, outputs: Tensor) -> Tensor:
        return self._calibrated(outputs) + outputs.new_tensor(self.fit.class_weights).log() > 0

    def predict(self, outputs: Tensor, extras: Extras) -> dict[str, list[Any]]:
        chosen = [row.nonzero()[:, 0].tolist() for row in self.choices(outputs)]
        probabilities = self._calibrated(outputs).sigmoid()
        return {
            "prediction": [[self.column.labels[place] for place in row] for row in chosen],
            "probability": [own[row].tolist() for own, row in zip(probabilities, chosen, strict=True)],
        } | (_by_class(self.column.labels, probabilities) if extras.probabilities else {})

    def _calibrated(self, outputs: Tensor) -> Tensor:
        return (outputs - outputs.new_tensor(self.fit.class_weights).log()) * self.fit.sharpness


TARGETS: dict[str, type[Target]] = dict.fromkeys(("number", "vector"), Quantity)
TARGETS |= {"binary": Classes, "category": Classes, "set": Labels}


def _by_class(names: Sequence[Any], probabilities: Tensor) -> dict[str, list[Any]]:
    return {f"probability_{name}": own for name, own in zip(names, probabilities.T.tolist(), strict=True)}


def _best_threshold(scores: Any, gold: Any, weights: Any, metric: str) -> float:
    """Halfway between two scores that occur. Of equally good ones, the nearest to a half."""
    levels, places = np.unique(scores, return_inverse=True)
    true, false = (np.bincount(places, weights * (gold == side)) for side in (1, 0))
    hits, alarms = (np.append(own[::-1].cumsum()[::-1], 0) for own in (true, false))
    values = np.nan_to_num(binary_metrics(hits, alarms, hits[0] - hits, alarms[0] - alarms)[metric])
    cuts = (np.append(0, levels) + np.append(levels, 1)) / 2
    return float(min(cuts[values >= values.max() - 1e-12], key=lambda cut: abs(cut - 0.5)))


def _given(values: Sequence[Any]) -> Tensor:
    return torch.tensor([value is not None for value in values], dtype=torch.bool)
