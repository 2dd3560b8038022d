"""Fits one ensemble to some rows, a member at a time. Every choice is made on out-of-fold predictions."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.tasks.tables.ensemble.blend import BASE, MEMBERS, Ensemble
from regraft.tasks.tables.ensemble.inputs import MemberInputs
from regraft.tasks.tables.ensemble.member import CrossValidation
from regraft.tasks.tables.ensemble.trees import StackedTrees
from regraft.tasks.tables.evaluation import GroundTruth


class EnsembleFitter:
    def __init__(
        self, ensemble: Ensemble, rows: list[dict[str, Any]], inputs: MemberInputs, folds: NDArray[Any], seed: int
    ) -> None:
        self.ensemble, self.inputs = ensemble, inputs
        targets = ensemble.schema.targets
        truth = GroundTruth(targets, rows)
        self.cvs = [
            CrossValidation(target.unweighted(), labels[:], truth.weights * known, torch.tensor(folds).long(), seed)
            for target, (labels, known) in zip(targets, truth.encoded, strict=True)
        ]
        ensemble.num_folds = self.cvs[0].num_folds
        self._scored_rows = np.flatnonzero(folds >= 0).tolist()
        self._truth = GroundTruth(targets, [rows[row] for row in self._scored_rows])
        self._out_of_fold: list[dict[str, Tensor]] = [{} for _ in targets]

    def add_member(self, index: int, name: str, deadline: float) -> None:
        """Fits a member to the target at `index`. If that yields a model, the shares are chosen again."""
        cv, member_type, inputs = replace(self.cvs[index], deadline=deadline), MEMBERS[name], self.inputs
        if member_type is StackedTrees:
            inputs = inputs._replace(stacked=self.out_of_fold(index)[BASE])
        if tensors := member_type.fit(inputs, cv):
            self.ensemble.members[index][name] = member_type(tensors)
            self.ensemble.choose_shares(index, self.out_of_fold(index), cv)

    def calibrate(self) -> float:
        """Calibrate the blend, and return its out-of-fold loss."""
        blends = [
            self.ensemble.blend(index, self.out_of_fold(index), len(cv.folds))[self._scored_rows]
            for index, cv in enumerate(self.cvs)
        ]
        self._truth.calibrate(blends)
        return self._truth.mean_loss(blends)

    def out_of_fold(self, index: int) -> dict[str, Tensor]:
        """Each member's out-of-fold outputs, [rows, width]."""

        def predict(name: str, fold: int, rows: Tensor) -> Tensor:
            return self.ensemble.fold_outputs(index, name, fold, self.inputs.take(rows.numpy()))

        outputs = self._out_of_fold[index]
        for name in self.ensemble.members[index]:
            if name not in outputs:
                outputs[name] = self.cvs[index].out_of_fold(partial(predict, name))
        return outputs
