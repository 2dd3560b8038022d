"""Scores ensembles, and each of their members, on rows that had no part in their fitting."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.evaluation.result import Evaluation, Metrics
from regraft.tasks.tables.ensemble.blend import MEMBERS, Ensemble
from regraft.tasks.tables.ensemble.design import Design
from regraft.tasks.tables.evaluation import Gold, Part
from regraft.tasks.tables.fitting import aligned

SHOWN = {"binary": "roc_auc", "category": "accuracy", "set": "f1", "number": "rmse", "vector": "rmse"}


@dataclass
class Holdout:
    """An ensemble, and some rows that it has not seen."""

    ensemble: Ensemble
    size: int
    design: Design | None = None  # Needed once there is a member.
    _outputs: dict[tuple[int, str], Tensor] = field(default_factory=dict)

    def of_member(self, number: int, name: str) -> Tensor:
        """The usual answer, if this ensemble lacks the member."""
        if self.design is None or name not in self.ensemble.members[number]:
            return self.ensemble.schema.targets[number].plain().start().expand(self.size, -1)
        if (number, name) not in self._outputs:
            self._outputs[number, name] = self.ensemble.of_member(number, name, self.design)
        return self._outputs[number, name]

    def blend(self, number: int) -> Tensor:
        outputs = {name: self.of_member(number, name) for name in self.ensemble.members[number]}
        return self.ensemble.blended(number, outputs, self.size)


class Scoring:
    """Of the `final` ensemble. `gold` has the rows of all the `holdouts`, in their order."""

    def __init__(self, final: Ensemble, holdouts: Sequence[Holdout], gold: Gold) -> None:
        self.final, self.holdouts, self.gold = final, holdouts, gold
        self.models = np.repeat(np.arange(len(holdouts)), [holdout.size for holdout in holdouts])

    def blends(self) -> list[Tensor]:
        numbers = range(len(self.gold.targets))
        return [torch.cat([holdout.blend(number) for holdout in self.holdouts]) for number in numbers]

    def evaluation(self) -> Evaluation:
        """The members are its rivals, each alone and with no calibration."""
        rivals: dict[str, Metrics] = {}
        for number, members in enumerate(self.final.members):
            for name in members:
                metrics = self._alone(number, self._of_member(number, name))
                rivals.setdefault(name, {}).update(metrics | ({"loss": None} if len(self.final.members) > 1 else {}))
        parts = [
            Part(np.flatnonzero(self.models == place).tolist(), holdout.ensemble.schema.targets)
            for place, holdout in enumerate(self.holdouts)
        ]
        return replace(self.gold.evaluation(self.blends(), parts=parts, models=self.models), baselines=rivals)

    def leaderboard(self) -> list[dict[str, Any]]:
        lines = []
        for number, (target, blend) in enumerate(zip(self.gold.targets, self.blends(), strict=True)):
            shares = dict(zip(MEMBERS, self.final.shares[number].tolist(), strict=True))
            usual, metric = target.plain().start().expand_as(blend), SHOWN[target.column.type]
            members = {name: self._of_member(number, name) for name in self.final.members[number]}
            for name, outputs in {"blend": blend - target.start() + usual, **members, "usual answer": usual}.items():
                metrics = self._alone(number, outputs)
                figures = {"loss": metrics["loss"], metric: metrics.get(f"{target.name}/{metric}")}
                lines.append({"target": target.name, "model": name, **figures, "share": shares.get(name)})
        return sorted(lines, key=lambda line: (line["target"], line["loss"] or 0))

    def _of_member(self, number: int, name: str) -> Tensor:
        return torch.cat([holdout.of_member(number, name) for holdout in self.holdouts])

    def _alone(self, number: int, outputs: Tensor) -> Metrics:
        gold = Gold([self.gold.targets[number].plain()], self.gold.rows)
        return gold.evaluation([outputs], models=self.models).metrics


def leaderboard_text(leaderboard: list[dict[str, Any]]) -> str:
    def cells(line: Mapping[str, Any]) -> list[str]:
        return [f"{value:.4g}" if isinstance(value, float) else value or "" for value in line.values()]

    lines = []
    for target in dict.fromkeys(line["target"] for line in leaderboard):
        of_target = [line for line in leaderboard if line["target"] == target]
        lines += [list(of_target[0]), *map(cells, of_target)]
    return aligned(lines)
