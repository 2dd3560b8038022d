"""The interface of an ensemble's member: one kind of model, fitted to one target once for each fold."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from regraft.tasks.tables.columns.targets import Target
from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors


@dataclass(frozen=True)
class CrossValidation:
    """One target's training labels and folds."""

    target: Target  # It has no class weights, which are applied to the blend.
    labels: Tensor
    weights: Tensor  # [rows], 0 where the label is missing.
    folds: Tensor  # [rows]: the fold that holds the row out, or -1 if every fold trains on it.
    seed: int
    deadline: float = 0.0  # By `time.monotonic`.

    @cached_property
    def num_folds(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def train_weights(self) -> Tensor:
        """[folds, rows]: each row's weight in each fold's training."""
        return self.weights * (self.folds != torch.arange(self.num_folds)[:, None])

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def losses(self, outputs: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The losses, [..., rows], of outputs [..., rows, width]."""
        labels = self.labels[rows]
        repeated = labels.expand(*outputs.shape[:-2], *labels.shape).reshape(-1, *labels.shape[1:])
        return self.target.losses(outputs.flatten(0, -2), repeated).view(outputs.shape[:-1])

    def out_of_fold(self, predict: Callable[[int, Tensor], Tensor]) -> Tensor:
        """[rows, width], from `predict(fold, row indices)`. Fold 0 also predicts the rows that no fold holds out."""
        outputs = torch.empty(len(self.labels), self.target.width)
        for fold in range(self.num_folds):
            for rows in (self.folds.clamp(min=0) == fold).nonzero()[:, 0].split(4096):
                outputs[rows] = predict(fold, rows)
        return outputs

    def loss(self, out_of_fold: Tensor) -> float:
        weights = (self.weights * (self.folds >= 0)).double()
        return float(self.losses(out_of_fold).double() @ weights / weights.sum().clamp(min=1e-12))


class Member(ABC):
    """One kind of model in the ensemble. All that it learns is in `tensors`, so it is saved with no pickle."""

    time_share: ClassVar[float]  # Its share of the time, relative to the other members'.

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    @classmethod
    @abstractmethod
    def fit(cls, inputs: MemberInputs, cv: CrossValidation) -> Tensors:
        """Fit until the out-of-fold loss stops falling or the deadline passes. Empty if it has no model."""

    @abstractmethod
    def outputs(self, fold: int, inputs: MemberInputs) -> Tensor:
        """[rows, width]: logits, or standardised numbers."""
