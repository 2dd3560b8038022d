"""What a member is: one kind of model, fitted once for each fold to one target."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from regraft.tasks.tables.columns.targets import Target
from regraft.tasks.tables.ensemble.design import Design, Tensors


@dataclass(frozen=True)
class Job:
    target: Target  # With no class weights. They tilt the blend's choices afterwards.
    gold: Tensor
    weights: Tensor  # [rows], 0 where the gold is not known.
    folds: Tensor  # [rows]: the fold that holds each out, or -1.
    seed: int
    deadline: float = 0.0  # By `time.monotonic`.

    @cached_property
    def count(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def trained(self) -> Tensor:
        """[folds, rows]: each row's weight in each fold's training."""
        return self.weights * (self.folds != torch.arange(self.count)[:, None])

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self.deadline

    def losses(self, outputs: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """[..., rows, width] to [..., rows]."""
        gold = self.gold[rows]
        repeated = gold.expand(*outputs.shape[:-2], *gold.shape).reshape(-1, *gold.shape[1:])
        return self.target.losses(outputs.flatten(0, -2), repeated).view(outputs.shape[:-1])

    def out_of_fold(self, outputs: Callable[[int, Tensor], Tensor]) -> Tensor:
        """[rows, width], from a function of a fold and some rows' numbers. The first answers for rows in no fold."""
        found = torch.empty(len(self.gold), self.target.width)
        for fold in range(self.count):
            for rows in (self.folds.clamp(min=0) == fold).nonzero()[:, 0].split(4096):
                found[rows] = outputs(fold, rows)
        return found

    def loss(self, out_of_fold: Tensor) -> float:
        weights = (self.weights * (self.folds >= 0)).double()
        return float(self.losses(out_of_fold).double() @ weights / weights.sum().clamp(min=1e-12))


class Member(ABC):
    """All that it learns is in `tensors`, so it is saved with no pickle.

    `base` is [rows, width]: what the linear member says of rows that it was not trained on.
    """

    effort: ClassVar[float]  # Its part of the time.

    def __init__(self, tensors: Tensors) -> None:
        self.tensors = tensors

    @classmethod
    def obstacle(cls, target: Target) -> str | None:
        """Why it cannot be fitted to that target, if it cannot."""
        return None

    @classmethod
    @abstractmethod
    def fit(cls, design: Design, base: Tensor, job: Job) -> Tensors:
        """Stops when the out-of-fold loss no longer falls, or at the deadline."""

    @abstractmethod
    def outputs(self, fold: int, design: Design, base: Tensor) -> Tensor:
        """[rows, width], as a decoder's."""
