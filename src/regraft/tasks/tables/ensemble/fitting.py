"""Fits one ensemble to some rows, a member at a time. Every choice is made on out-of-fold predictions."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from regraft.tasks.tables.columns.types import Number
from regraft.tasks.tables.ensemble import log_scale
from regraft.tasks.tables.ensemble.blend import BASE, MEMBERS, Ensemble
from regraft.tasks.tables.ensemble.inputs import MemberInputs, Tensors
from regraft.tasks.tables.ensemble.member import CrossValidation, Member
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
        cv, member_type, inputs, members = self.cvs[index], MEMBERS[name], self.inputs, self.ensemble.members[index]
        if member_type is StackedTrees:
            inputs = inputs._replace(stacked=self.out_of_fold(index)[BASE])
        fits, candidates = self._ways_to_fit(index, member_type), []
        for number, fit in enumerate(fits):
            now = time.monotonic()
            if tensors := fit(inputs, replace(cv, deadline=now + (deadline - now) / (len(fits) - number))):
                members[name] = member_type(tensors)
                candidates.append((members[name], self.out_of_fold(index).pop(name)))
        if candidates:
            members[name], self._out_of_fold[index][name] = min(candidates, key=lambda pair: cv.loss(pair[1]))
            self.ensemble.choose_shares(index, self.out_of_fold(index), cv)

    def _ways_to_fit(self, index: int, member_type: type[Member]) -> list[Callable[..., Tensors]]:
        """A skewed number is fitted as it is and as a logarithm, unless the first two members chose alike."""
        column, members = self.cvs[index].target.column, self.ensemble.members[index].values()
        if not (isinstance(column, Number) and column.skewed):
            return [member_type.fit]
        on_logs = partial(log_scale.fit_on_logs, member_type, zero=-column.mean[0] / column.deviation[0])
        chose_logs = {log_scale.KEY in member.tensors for member in members} if len(members) > 1 else {False, True}
        return [on_logs if is_log else member_type.fit for is_log in sorted(chose_logs)]

    def scored_blends(self) -> tuple[GroundTruth, list[Tensor]]:
        """The rows that some fold holds out, and each target's out-of-fold blend for them."""
        return self._truth, [
            self.ensemble.blend(index, self.out_of_fold(index), len(cv.folds))[self._scored_rows]
            for index, cv in enumerate(self.cvs)
        ]

    def calibrate(self) -> float:
        """Calibrate the blend, and return its out-of-fold loss."""
        truth, blends = self.scored_blends()
        truth.calibrate(blends)
        return truth.mean_loss(blends)

    def out_of_fold(self, index: int) -> dict[str, Tensor]:
        """Each member's out-of-fold outputs, [rows, width]."""

        def predict(name: str, fold: int, rows: Tensor) -> Tensor:
            return self.ensemble.fold_outputs(index, name, fold, self.inputs.take(rows.numpy()))

        outputs = self._out_of_fold[index]
        for name in self.ensemble.members[index]:
            if name not in outputs:
                outputs[name] = self.cvs[index].out_of_fold(partial(predict, name))
        return outputs
