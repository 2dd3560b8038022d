"""The fitting of one ensemble to some rows. Out-of-fold predictions make all its choices."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.tasks.tables.ensemble.blend import BASE, MEMBERS, Ensemble
from regraft.tasks.tables.ensemble.design import Design
from regraft.tasks.tables.ensemble.member import Job
from regraft.tasks.tables.evaluation import Gold


class Fitting:
    def __init__(
        self, ensemble: Ensemble, rows: list[dict[str, Any]], design: Design, folds: NDArray[Any], seed: int
    ) -> None:
        self.ensemble, self.design = ensemble, design
        targets, division = ensemble.schema.targets, torch.from_numpy(folds.astype(np.int64))
        gold = Gold(targets, rows)
        self.jobs = [
            Job(target.plain(), truth[:], gold.weights * known, division, seed)
            for target, (truth, known) in zip(targets, gold.encoded, strict=True)
        ]
        ensemble.folds = self.jobs[0].count
        self._in_folds = np.flatnonzero(folds >= 0).tolist()
        self._gold = Gold(targets, [rows[row] for row in self._in_folds])
        self._outputs: dict[tuple[int, str], Tensor] = {}

    def add(self, number: int, name: str, deadline: float) -> None:
        """Fits a member to the target of that `number`, and blends anew. A member may come to nothing."""
        job, kind = replace(self.jobs[number], deadline=deadline), MEMBERS[name]
        if tensors := kind.fit(self.design, self._out_of_fold(number).get(BASE, torch.empty(0)), job):
            self.ensemble.members[number][name] = kind(tensors)
            self.ensemble.choose_shares(number, self._out_of_fold(number), job)

    def calibrate(self) -> float:
        """Returns the loss on the rows that made the choices."""
        blends = [
            self.ensemble.blended(number, self._out_of_fold(number), len(job.folds))[self._in_folds]
            for number, job in enumerate(self.jobs)
        ]
        self._gold.calibrate(blends)
        return float(self._gold.loss(np.ones((1, len(self._in_folds))), self._gold.losses(blends))[0])

    def _out_of_fold(self, number: int) -> dict[str, Tensor]:
        return {name: self._of_member(number, name) for name in self.ensemble.members[number]}

    def _of_member(self, number: int, name: str) -> Tensor:
        if (number, name) not in self._outputs:
            self._outputs[number, name] = self.jobs[number].out_of_fold(
                lambda fold, rows: self.ensemble.of_fold(number, name, fold, self.design.take(rows.numpy()))
            )
        return self._outputs[number, name]
