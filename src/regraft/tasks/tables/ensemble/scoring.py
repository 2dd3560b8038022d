"""Scores ensembles, and each of their members, on rows that had no part in their fitting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.evaluation.result import Evaluation, Metrics
from regraft.tasks.tables.ensemble.blend import Ensemble
from regraft.tasks.tables.ensemble.inputs import MemberInputs
from regraft.tasks.tables.evaluation import CalibratedFold, GroundTruth
from regraft.tasks.tables.schema_fitting import format_table

LEADERBOARD_METRIC = {"binary": "roc_auc", "category": "accuracy", "set": "f1", "number": "rmse", "vector": "rmse"}


@dataclass
class Holdout:
    """An ensemble, and some rows that it has not seen."""

    ensemble: Ensemble
    size: int
    inputs: Callable[[], MemberInputs]  # Lazy, since they are needed only once there is a member.
    _outputs: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def member_outputs(self, index: int, name: str) -> Tensor:
        """A member's outputs on these rows, or the target's prior if this ensemble lacks the member."""
        if name not in self.ensemble.members[index]:
            return self.ensemble.schema.targets[index].unweighted().prior_outputs().expand(self.size, -1)
        if (index, name) not in self._outputs:
            self._outputs[index, name] = self.ensemble.member_outputs(index, name, self.inputs())
        return self._outputs[index, name]

    def blend(self, index: int) -> Tensor:
        outputs = {name: self.member_outputs(index, name) for name in self.ensemble.members[index]}
        return self.ensemble.blend(index, outputs, self.size)


class EnsembleScorer:
    """Estimates how well the `final` ensemble does. `truth` has the rows of all the `holdouts`, in their order."""

    def __init__(self, final: Ensemble, holdouts: Sequence[Holdout], truth: GroundTruth) -> None:
        self.final, self.holdouts, self.truth = final, holdouts, truth
        self.model_ids = np.repeat(np.arange(len(holdouts)), [holdout.size for holdout in holdouts])

    def blends(self) -> list[Tensor]:
        indices = range(len(self.truth.targets))
        return [torch.cat([holdout.blend(index) for holdout in self.holdouts]) for index in indices]

    def evaluation(self) -> Evaluation:
        """The blend's evaluation, with each member's uncalibrated metrics for comparison."""
        baselines: dict[str, Metrics] = {}
        for index, members in enumerate(self.final.members):
            for name in members:
                baselines.setdefault(name, {}).update(self._metrics(index, self._member_outputs(index, name)))
                if len(self.final.members) > 1:
                    baselines[name]["loss"] = None  # One target's loss cannot be compared with the sum over all.
        folds = [
            CalibratedFold(np.flatnonzero(self.model_ids == model_id).tolist(), holdout.ensemble.schema.targets)
            for model_id, holdout in enumerate(self.holdouts)
        ]
        return replace(self.truth.evaluation(self.blends(), folds=folds, model_ids=self.model_ids), baselines=baselines)

    def leaderboard(self) -> list[dict[str, Any]]:
        lines = []
        for index, (target, blend) in enumerate(zip(self.truth.targets, self.blends(), strict=True)):
            shares, metric = self.final.member_shares(index), LEADERBOARD_METRIC[target.column.type]
            prior = target.unweighted().prior_outputs().expand_as(blend)
            members = {name: self._member_outputs(index, name) for name in self.final.members[index]}
            models = {"blend": blend - target.prior_outputs() + prior, **members, "usual answer": prior}
            for name, outputs in models.items():
                metrics = self._metrics(index, outputs)
                figures = {"loss": metrics["loss"], metric: metrics.get(f"{target.name}/{metric}")}
                lines.append({"target": target.name, "model": name, **figures, "share": shares.get(name)})
        return sorted(lines, key=lambda line: (line["target"], line["loss"] or 0))

    def _member_outputs(self, index: int, name: str) -> Tensor:
        return torch.cat([holdout.member_outputs(index, name) for holdout in self.holdouts])

    def _metrics(self, index: int, outputs: Tensor) -> Metrics:
        truth = GroundTruth([self.truth.targets[index].unweighted()], self.truth.rows)
        return truth.evaluation([outputs], model_ids=self.model_ids).metrics


def format_leaderboard(leaderboard: list[dict[str, Any]]) -> str:
    table = []
    for _, (first, *others) in groupby(leaderboard, itemgetter("target")):
        table.append(list(first))
        for line in (first, *others):
            table.append([f"{value:.4g}" if isinstance(value, float) else value or "" for value in line.values()])
    return format_table(table)
