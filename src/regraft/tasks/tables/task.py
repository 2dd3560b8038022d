"""`task=tabular`: predict some of a table's columns from the others."""

import time
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from regraft.core.errors import SettingsError
from regraft.data.splits.stored import Splits
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.models.adapters import lora as adapters
from regraft.models.by_name import locate
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.settings import AdapterSettings
from regraft.tasks.tables.columns.targets import FIRM, LOOSE
from regraft.tasks.tables.ensemble.objective import EnsembleObjective
from regraft.tasks.tables.evaluation import GroundTruth
from regraft.tasks.tables.image_encoders import ImageEncoders, VisionPlan
from regraft.tasks.tables.model import Blueprint, Prepared, TabularModel
from regraft.tasks.tables.network.objective import TableObjective
from regraft.tasks.tables.reading import RawTable, Rows
from regraft.tasks.tables.recipe import TabularRecipe, backbones_of
from regraft.tasks.tables.run_data import read_run_data
from regraft.tasks.tables.text_encoders import EncoderPlan, Reading, TextEncoders, embed_cached
from regraft.training.loss import LossSettings
from regraft.training.objective import Stream
from regraft.training.task import OpenedModel, RunData, Task, TrainingSet


class TabularTask(Task):
    model_type = TabularModel
    recipe_type = TabularRecipe
    loss_name = "each target's own"

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> RawTable:
        return RawTable(source, settings, split)

    @classmethod
    def main_metric(cls, data: Rows) -> str:
        return "loss"

    @classmethod
    def read_data(cls, recipe: TabularRecipe, splits: Splits) -> RunData:
        began = time.monotonic()
        training, held_out, found = read_run_data(recipe, cls.read, splits)
        return RunData({"": TrainingSet(replace(training, read_at=began), recipe.loss)}, held_out, found)

    @classmethod
    def row_keys(cls, data: Rows) -> Iterable[Iterable[Hashable]]:
        return map(data.twin_keys or (lambda row: []), data.values)

    @classmethod
    def open_model(cls, recipe: TabularRecipe, data: RunData, placement: Placement) -> OpenedModel:
        inputs, sources, rates = data.resolved["input_features"], {}, dict[Any, Any]()
        plans: dict[Any, list[Any]] = {"text": [], "image": []}
        readings: dict[Any, dict[str, Reading]] = {"text": {}, "image": {}}
        for feature, encoder in backbones_of(inputs):
            name, own = feature.name, plans[feature.type]
            is_main, adapter = encoder.model == recipe.model.name, encoder.adapter or AdapterSettings()
            revision = recipe.model.revision if is_main else None
            source = sources[f"encoder of {name!r}"] = locate(str(encoder.model), revision)
            if not source.adapter:
                adapters.resolve(adapter)  # So that a mistake shows before the weights are loaded.
            plan: Any = VisionPlan(source, bool(encoder.trainable), adapter)
            if feature.type == "text":
                others = {"pooling", "max_length"} | (set() if is_main else {"revision", "tokenizer"})
                settings = recipe.model.model_dump(exclude=others) | {"name": source.name, "quantize": encoder.quantize}
                plan = EncoderPlan(source, EmbedderSettings(**settings), bool(encoder.trainable), adapter)
            own += [plan] * (plan not in own)
            reading = Reading(encoder=own.index(plan), pooling=encoder.pooling, max_length=encoder.max_length)
            readings[feature.type][name] = reading
            if rates.setdefault((feature.type, reading.encoder), encoder.learning_rate) != encoder.learning_rate:
                raise SettingsError(f"{name!r} shares its backbone, so its columns need one learning_rate.")
        encoders, widths = (
            TextEncoders(plans["text"], readings["text"], placement),
            {f.name: f.width or 0 for f in inputs},
        )
        images = ImageEncoders(plans["image"], readings["image"], placement, recipe.model.trust_remote_code)
        torch.manual_seed(recipe.train.seed)
        blueprint = Blueprint(data.train[""].data.schema, encoders, images, data.resolved.get("combiner"), widths)
        destination = Source(str(Path(str(recipe.output), "model").resolve()))
        model = TabularModel(destination, recipe.model, placement, blueprint)
        model.prepare_for_training(recompute=recipe.train.recompute)
        return OpenedModel(model, sources, {})

    def stream(self, data: Rows, loss: LossSettings) -> Stream:
        self.objective: TableObjective | EnsembleObjective
        if self.model.ensemble:
            self.objective = EnsembleObjective(self.model, data, self.recipe.time_limit, self.recipe.train.seed)
            return Stream(range(len(data)), self.objective)
        rates = {}
        for feature, own in backbones_of(self.recipe.input_features):
            group = "encoders" if feature.type == "text" else "images"
            if own.trainable:
                rates[f"{group}.{getattr(self.model, group).readings[feature.name].encoder}."] = own.learning_rate or 0
        function = self.user_loss(loss, ("outputs", "targets"), ("name",))
        self.objective = TableObjective(self.model, data, rates, function)
        return Stream(range(len(data)), self.objective)

    def evaluator(self, data: Rows, loss: LossSettings) -> Evaluator:
        """That of a network's held-out rows also calibrates it, so the model calls that one before it is saved."""
        if isinstance(objective := self.objective, EnsembleObjective):
            return objective.evaluator(data)
        gold = GroundTruth(self.model.schema.targets, data.values, data.groups)
        gold.name_unseen()

        @cache
        def prepared() -> Prepared:
            _ = objective.prepared  # The training rows come first, since frozen vectors are centred on them.
            return objective.model.prepare(data.values, embed_cached)

        def evaluate(model: TabularModel) -> Evaluation:
            outputs = model.outputs(prepared())
            if model.calibrate is not evaluate:
                return gold.evaluation(outputs)
            prior = FIRM if self.recipe.combiner.regularized else LOOSE
            gold.calibrate(outputs, prior)
            gold.calibrate_forecasts(outputs, objective.gold.rows)
            model.calibrated = True
            return gold.evaluation(outputs, folds=gold.cross_fitted(outputs, data.folds, prior))

        if data.folds is not None:
            self.model.calibrate = evaluate
        return evaluate
