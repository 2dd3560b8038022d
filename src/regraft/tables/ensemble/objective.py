"""Trains an ensemble in the one loop. Each step fits one member, so a run that is stopped goes on from the next."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from regraft.evaluation.result import Evaluation, Metrics
from regraft.progress import log
from regraft.tables.columns.types import Text
from regraft.tables.encoders import OutOfTime, embed_cached
from regraft.tables.ensemble.blend import BASE, MEMBERS, Ensemble
from regraft.tables.ensemble.design import Design
from regraft.tables.ensemble.member import Job
from regraft.tables.evaluation import Gold
from regraft.tables.fitting import aligned
from regraft.tables.model import TabularModel
from regraft.tables.objective import preview
from regraft.tables.reading import Rows
from regraft.tables.splitting import folds
from regraft.tasks import Objective, Shown, Update

FOLDS = 5
FOR_FITTING, FOR_TEXTS = 0.9, 0.6  # Of the time limit. The rest is for evaluating and saving.
SHOWN = {"binary": "roc_auc", "category": "accuracy", "set": "f1", "number": "rmse", "vector": "rmse"}


class EnsembleObjective(Objective):
    def __init__(self, model: TabularModel, rows: Rows, time_limit: float, seed: int) -> None:
        self.model, self.rows, self.time_limit, self._began = model, rows.values, time_limit, rows.read_at
        targets, self._outputs = model.schema.targets, dict[tuple[int, str], Tensor]()
        self.gold = Gold(targets, self.rows)
        division = torch.from_numpy(folds(self.rows, targets[0].column, FOLDS, seed))
        self.jobs = [
            Job(target.plain(), gold[:], self.gold.weights * known, division, seed)
            for target, (gold, known) in zip(targets, self.gold.encoded, strict=True)
        ]
        self._judged = (division >= 0).nonzero()[:, 0]
        self._folded = Gold(targets, [self.rows[row] for row in self._judged.tolist()])

    @property
    def ensemble(self) -> Ensemble:
        assert self.model.ensemble is not None
        return self.model.ensemble

    @cached_property
    def design(self) -> Design:
        cut_before, is_new = self.model.texts_cut, not self.ensemble.fitted
        has_ngrams = all(own.ngrams.longest for own in self.model.schema.inputs if isinstance(own, Text))
        deadline = self._began + FOR_TEXTS * self.time_limit if is_new and has_ngrams else math.inf
        embed = partial(embed_cached, deadline=deadline)
        try:
            prepared = self.model.prepare(self.rows, embed, fit=True)
        except OutOfTime:
            log.warning("time_limit leaves too little to encode the texts, so only their n-grams are used.")
            self.ensemble.reads_text_vectors = False
            prepared = self.model.prepare(self.rows, embed_cached, fit=True)
        self.model.report_cut(cut_before)
        return self.ensemble.design(prepared.features)

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        (name, kind), *later = list(MEMBERS.items())[step - 1 :]
        design, self.ensemble.folds = self.design, self.jobs[0].count
        for number, job in enumerate(self.jobs):
            left = self._began + FOR_FITTING * self.time_limit - time.monotonic()
            efforts = kind.effort * (len(self.jobs) - number) + len(self.jobs) * sum(own.effort for _, own in later)
            if job.target.width > kind.most_outputs:
                log.info("%r has too many outputs for %s.", job.target.name, name)
                continue
            job = replace(job, deadline=time.monotonic() + left * kind.effort / efforts)
            base = self._out_of_fold(number).get(BASE, torch.empty(0))
            tensors = kind.fit(design, base, job) if left > 0 or step == 1 or name == BASE else {}
            if job.is_overdue:
                log.warning("time_limit %s %s for %r.", "cut short" if tensors else "left out", name, job.target.name)
            if tensors:
                self.ensemble.members[number][name] = kind(tensors)
                self.ensemble.choose_shares(number, self._out_of_fold(number), job)
        blend = self._calibrated()
        self.ensemble.leaderboard = self._leaderboard()
        if not later:
            log.info("Out of fold, on %d rows:\n%s", len(self._judged), _as_text(self.ensemble.leaderboard))
        loss = torch.tensor(blend["loss"] or 0.0)
        return [Update(1, lambda: [{"loss": loss}])]

    def evaluation(self, held_out: Gold | None) -> Evaluation:
        """Of those rows, or else out of fold. The members are its rivals."""
        each, gold = self._judged_outputs(), held_out or self._folded
        if held_out and any(each):
            design = self.ensemble.design(self.model.prepare(held_out.rows, embed_cached).features)
            each = [self.ensemble.of_members(number, design, every=True) for number in range(len(each))]
        found = gold.evaluation([self.ensemble.blended(n, own, len(gold.rows)) for n, own in enumerate(each)])
        return replace(found, rivals=self._standings(gold, each))

    def preview(self, example: int) -> list[Shown]:
        return preview(self.model, self.rows[example])

    def state(self) -> dict[str, Any]:
        return {"seconds": time.monotonic() - self._began}

    def restore(self, state: dict[str, Any]) -> None:
        self._began = time.monotonic() - state["seconds"]

    def _out_of_fold(self, number: int) -> dict[str, Tensor]:
        for name in self.ensemble.members[number].keys() - {name for own, name in self._outputs if own == number}:
            self._outputs[number, name] = self.jobs[number].out_of_fold(
                lambda fold, rows, name=name: self.ensemble.of_fold(number, name, fold, self.design.take(rows.numpy()))  # type: ignore[misc]
            )
        return {name: self._outputs[number, name] for name in self.ensemble.members[number]}

    def _judged_outputs(self) -> list[dict[str, Tensor]]:
        each = map(self._out_of_fold, range(len(self.jobs)))
        return [{name: outputs[self._judged] for name, outputs in own.items()} for own in each]

    def _calibrated(self) -> Metrics:
        outputs = [self.ensemble.blended(n, own, len(self._judged)) for n, own in enumerate(self._judged_outputs())]
        self._folded.calibrate(outputs)
        return self._folded.evaluation(outputs).metrics

    def _standings(self, gold: Gold, each: list[dict[str, Tensor]]) -> dict[str, Metrics]:
        """Each member's metrics alone, with no calibration."""
        found: dict[str, Metrics] = {}
        for job, outputs in zip(self.jobs, each, strict=True):
            alone = Gold([job.target], gold.rows)
            for name, own in outputs.items():
                metrics = alone.evaluation([own]).metrics
                found.setdefault(name, {}).update(metrics if len(each) == 1 else metrics | {"loss": None})
        return found

    def _leaderboard(self) -> list[dict[str, Any]]:
        lines = []
        for number, (job, outputs) in enumerate(zip(self.jobs, self._judged_outputs(), strict=True)):
            target, shares = job.target, dict(zip(MEMBERS, self.ensemble.shares[number].tolist(), strict=True))
            mixed = torch.stack([shares[name] * own for name, own in outputs.items()]).sum(0)
            rivals = {"blend": mixed, **outputs, "usual answer": target.start().expand_as(mixed)}
            alone, metric = Gold([target], self._folded.rows), SHOWN[target.column.type]
            for name, own in rivals.items():
                found = alone.evaluation([own]).metrics
                figures = {"loss": found["loss"], metric: found.get(f"{target.name}/{metric}")}
                lines.append({"target": target.name, "model": name, **figures, "share": shares.get(name)})
        return sorted(lines, key=lambda line: (line["target"], line["loss"] or 0))


def _as_text(leaderboard: list[dict[str, Any]]) -> str:
    def cells(line: Mapping[str, Any]) -> list[str]:
        return [f"{own:.4g}" if isinstance(own, float) else own or "" for own in line.values()]

    lines = []
    for target in dict.fromkeys(line["target"] for line in leaderboard):
        own = [line for line in leaderboard if line["target"] == target]
        lines += [list(own[0]), *map(cells, own)]
    return aligned(lines)
