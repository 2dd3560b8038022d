"""Trains an ensemble in the one loop. Each step fits one member, so a run that is stopped goes on from the next.

Out-of-fold predictions choose the penalties, the rounds, the blend and the calibration, so they cannot score them.
With no held-out rows, the folds are nested: the whole fitting is done again without a fold, which then scores it.
"""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from regraft.core.progress import log
from regraft.evaluation.result import Evaluation
from regraft.tasks.tables.columns.types import Text
from regraft.tasks.tables.encoders import OutOfTime, embed_cached
from regraft.tasks.tables.ensemble.blend import BASE, MEMBERS, Ensemble
from regraft.tasks.tables.ensemble.design import Design
from regraft.tasks.tables.ensemble.fitting import Fitting
from regraft.tasks.tables.ensemble.scoring import Holdout, Scoring, leaderboard_text
from regraft.tasks.tables.evaluation import Gold
from regraft.tasks.tables.model import TabularModel
from regraft.tasks.tables.objective import preview
from regraft.tasks.tables.reading import Rows
from regraft.training.objective import Objective, PreviewItem, Update

FOR_FITTING, FOR_TEXTS = 0.9, 0.6  # Of the time limit. The rest is for evaluating and saving.
ENOUGH_SCORED = 1000  # Rows. No further fold is nested once there are so many.
NESTED_COST = 0.6  # Of the final fitting's: four models on three fifths of the rows, against five on four fifths.


class EnsembleObjective(Objective):
    def __init__(self, model: TabularModel, rows: Rows, time_limit: float, seed: int) -> None:
        assert model.ensemble is not None
        self.model, self.ensemble, self.rows, self.seed = model, model.ensemble, rows, seed
        self.time_limit, self._began = time_limit, rows.read_at
        self._scorings: list[Callable[[], Scoring]] = []  # The first gives the leaderboard.
        self._outer_folds: list[int] = []
        self._seconds: dict[tuple[int, str], float] = {}  # What each target's member was allowed.
        self._nested_members: set[tuple[int, str]] = set()

    @cached_property
    def design(self) -> Design:
        cut_before, is_new = self.model.num_truncated, not self.ensemble.fitted
        has_ngrams = all(column.ngrams.longest for column in self.model.schema.inputs if isinstance(column, Text))
        deadline = self._began + FOR_TEXTS * self.time_limit if is_new and has_ngrams else math.inf
        embed = partial(embed_cached, deadline=deadline)
        try:
            prepared = self.model.prepare(self.rows.values, embed, fit=True)
        except OutOfTime:
            log.warning("time_limit leaves too little to encode the texts, so only their n-grams are used.")
            self.ensemble.reads_text_vectors = False
            prepared = self.model.prepare(self.rows.values, embed_cached, fit=True)
        self.model.warn_of_truncation(cut_before)
        return self.ensemble.design(prepared.features)

    @cached_property
    def fitting(self) -> Fitting:
        return Fitting(self.ensemble, self.rows.values, self.design, self.rows.folds, self.seed)

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        (name, kind), *later = list(MEMBERS.items())[step - 1 :]
        targets, fitting = self.model.schema.targets, self.fitting
        for number, target in enumerate(targets):
            if obstacle := kind.obstacle(target):
                log.warning("%r is fitted without %s: %s.", target.name, name, obstacle)
                continue
            left = self._began + FOR_FITTING * self.time_limit - time.monotonic()
            efforts = kind.effort * (len(targets) - number) + len(targets) * sum(other.effort for _, other in later)
            self._seconds[number, name] = left * kind.effort / efforts / (1 + NESTED_COST * len(self._outer_folds))
            deadline = time.monotonic() + self._seconds[number, name]
            if left > 0 or step == 1 or name == BASE:
                fitting.add(number, name, deadline)
            if time.monotonic() > deadline:
                outcome = "cut short" if name in self.ensemble.members[number] else "left out"
                log.warning("time_limit %s %s for %r.", outcome, name, target.name)
            self._fit_nested()
        loss, scoring = torch.tensor(fitting.calibrate()), self._scorings[0]()
        scoring.gold.calibrate_forecasts(scoring.blends(), self.rows.values)
        self.ensemble.leaderboard = scoring.leaderboard()
        if not later:
            shown = leaderboard_text(self.ensemble.leaderboard)
            log.info("On %d rows that chose nothing:\n%s", len(scoring.gold.rows), shown)
        return [Update(1, lambda: [{"loss": loss}])]

    def evaluator(self, held_out: Rows) -> Callable[[TabularModel], Evaluation]:
        """The training rows themselves stand for nested folds."""
        is_nested = held_out.values is self.rows.values
        self._scorings.append(scoring := self._by_nesting(held_out) if is_nested else self._on(held_out))
        return lambda model: scoring().evaluation()

    def preview(self, example: int) -> list[PreviewItem]:
        return preview(self.model, self.rows.values[example])

    def state(self) -> dict[str, Any]:
        return {"seconds": time.monotonic() - self._began}

    def restore(self, state: dict[str, Any]) -> None:
        self._began = time.monotonic() - state["seconds"]

    def _on(self, held_out: Rows) -> Callable[[], Scoring]:
        gold = Gold(self.model.schema.targets, held_out.values, held_out.groups)
        gold.name_unseen()
        holdout = Holdout(self.ensemble, len(held_out))

        def scoring() -> Scoring:
            if holdout.design is None and any(self.ensemble.members):
                holdout.design = self.ensemble.design(self.model.prepare(held_out.values, embed_cached).features)
            return Scoring(self.ensemble, [holdout], gold)

        return scoring

    def _by_nesting(self, rows: Rows) -> Callable[[], Scoring]:
        schema, sizes = self.model.schema, np.bincount(self.rows.folds[self.rows.folds >= 0])
        self._outer_folds = np.flatnonzero(sizes.cumsum() - sizes < ENOUGH_SCORED).tolist()
        places = [np.flatnonzero(self.rows.folds == fold) for fold in self._outer_folds]
        self._holdouts = [
            Holdout(Ensemble(replace(schema, targets=[target.uncalibrated() for target in schema.targets])), len(outer))
            for outer in places
        ]
        scored = np.concatenate(places)
        gold = Gold(schema.targets, [rows.values[place] for place in scored], rows.groups[scored])

        def scoring() -> Scoring:
            self._fit_nested()
            return Scoring(self.ensemble, self._holdouts, gold)

        return scoring

    @cached_property
    def _nested(self) -> list[Fitting]:
        fittings = []
        for fold, holdout in zip(self._outer_folds, self._holdouts, strict=True):
            inner = np.flatnonzero(self.rows.folds != fold)
            folds = self.rows.folds[inner] - (self.rows.folds[inner] > fold)
            if folds.max() == 0:  # Of two groups, one is left, and must be divided.
                folds = np.arange(len(inner)) % 2
            holdout.design = self.design.take(np.flatnonzero(self.rows.folds == fold))
            rows = [self.rows.values[place] for place in inner]
            fittings.append(Fitting(holdout.ensemble, rows, self.design.take(inner), folds, self.seed))
        return fittings

    def _fit_nested(self) -> None:
        """Gives the nested ensembles the members that the final one has. They are not saved, but made again."""
        members = [(number, name) for number, names in enumerate(self.ensemble.members) for name in names]
        missing = [member for member in members if member not in self._nested_members]
        for fitting in self._nested if missing and self._outer_folds else ():
            for number, name in missing:
                seconds = self._seconds.get((number, name), self.time_limit / len(members))
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(self.seed)
                    fitting.add(number, name, time.monotonic() + NESTED_COST * seconds)
            fitting.calibrate()
        self._nested_members.update(missing)
