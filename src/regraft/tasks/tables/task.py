"""`task=tabular`: predict some of a table's columns from the others."""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

from regraft.core.errors import SettingsError
from regraft.core.media import KINDS
from regraft.data.splits.stored import Splits
from regraft.evaluation.calibration import STRONG_PRIOR, WEAK_PRIOR
from regraft.evaluation.plots import Plot
from regraft.evaluation.result import Evaluation, Evaluator
from regraft.models.adapters import lora as adapters
from regraft.models.by_name import locate
from regraft.models.embedders.settings import EmbedderSettings
from regraft.models.load_plan import Placement
from regraft.models.loading.source import Source
from regraft.models.settings import AdapterSettings
from regraft.tasks.tables.columns.types import BACKBONE_TYPES
from regraft.tasks.tables.ensemble.objective import EnsembleObjective
from regraft.tasks.tables.evaluation import GroundTruth, report_plots
from regraft.tasks.tables.media_encoders import SAVED_KEYS, MediaEncoders
from regraft.tasks.tables.model import Blueprint, PreparedRows, TabularModel
from regraft.tasks.tables.network.objective import NetworkObjective
from regraft.tasks.tables.reading import RawTable, Rows
from regraft.tasks.tables.recipe import TabularRecipe, backbone_features
from regraft.tasks.tables.run_data import read_run_data
from regraft.tasks.tables.text_encoders import EncoderPlan, EncoderUse, TextEncoders
from regraft.training.loss import LossSettings
from regraft.training.objective import Stream
from regraft.training.task import OpenedModel, RunData, Task


class TabularTask(Task):
    model_type = TabularModel
    recipe_type = TabularRecipe
    loss_name = "each target's own"
    best_metric = "loss"

    @classmethod
    def read(cls, source: Any, settings: Any, split: str) -> RawTable:
        return RawTable(source, settings, split)

    @classmethod
    def read_data(cls, recipe: TabularRecipe, splits: Splits) -> RunData:
        return read_run_data(recipe, cls.read, splits)

    @classmethod
    def row_keys(cls, data: Rows) -> Iterable[Iterable[Hashable]]:
        return map(data.duplicate_keys or (lambda row: []), data.values)

    @classmethod
    def open_model(cls, recipe: TabularRecipe, data: RunData, placement: Placement) -> OpenedModel:
        inputs, sources, rates = data.resolved["input_features"], {}, dict[Any, Any]()
        plans: dict[Any, list[EncoderPlan]] = {kind: [] for kind in BACKBONE_TYPES}
        readings: dict[Any, dict[str, EncoderUse]] = {kind: {} for kind in BACKBONE_TYPES}
        for feature, encoder in backbone_features(inputs):
            name, type_plans = feature.name, plans[feature.type]
            is_main, adapter = encoder.model == recipe.model.name, encoder.adapter or AdapterSettings()
            revision = recipe.model.revision if is_main else None
            source = sources[f"encoder of {name!r}"] = locate(str(encoder.model), revision)
            if not source.adapter:
                adapters.resolve(adapter)  # A mistake then shows before the weights are loaded.
            excluded = {"pooling", "max_length"} | (set() if is_main else {"revision", "tokenizer"})
            settings = recipe.model.model_dump(exclude=excluded) | {"name": source.name, "quantize": encoder.quantize}
            plan = EncoderPlan(source, EmbedderSettings(**settings), bool(encoder.trainable), adapter)
            if plan not in type_plans:
                type_plans.append(plan)
            reading = EncoderUse(encoder=type_plans.index(plan), pooling=encoder.pooling, max_length=encoder.max_length)
            readings[feature.type][name] = reading
            if rates.setdefault((feature.type, reading.encoder), encoder.learning_rate) != encoder.learning_rate:
                raise SettingsError(f"{name!r} shares its backbone, so its columns need one learning_rate.")
        widths = {feature.name: feature.width or 0 for feature in inputs}
        encoders = TextEncoders(plans["text"], readings["text"], placement)
        media = {kind: MediaEncoders(kind, plans[kind], readings[kind], placement) for kind in KINDS}
        torch.manual_seed(recipe.train.seed)
        blueprint = Blueprint(data.train[""].data.schema, encoders, media, data.resolved.get("combiner"), widths)
        destination = Source(str(Path(str(recipe.output), "model").resolve()))
        model = TabularModel(destination, recipe.model, placement, blueprint)
        model.prepare_for_training(recompute=recipe.train.recompute)
        return OpenedModel(model, sources, {})

    def stream(self, data: Rows, loss: LossSettings) -> Stream:
        self.objective: NetworkObjective | EnsembleObjective
        if self.model.ensemble:
            self.objective = EnsembleObjective(self.model, data, self.recipe.time_limit, self.recipe.train.seed)
            return Stream(range(len(data)), self.objective)
        rates = {}
        for feature, encoder in backbone_features(self.recipe.input_features):
            if encoder.trainable:
                module = SAVED_KEYS.get(str(feature.type), "encoders")
                index = getattr(self.model, module).readings[feature.name].encoder
                rates[f"{module}.{index}."] = encoder.learning_rate or 0
        function = self.user_loss(loss, ("outputs", "targets"), ("name",))
        self.objective = NetworkObjective(self.model, data, rates, function)
        return Stream(range(len(data)), self.objective)

    def evaluator(self, data: Rows, loss: LossSettings) -> Evaluator:
        """The evaluator for held-out rows. A network's also calibrates it, so the model calls it before saving."""
        if isinstance(objective := self.objective, EnsembleObjective):
            return objective.evaluator(data)
        truth = GroundTruth(self.model.schema.targets, data.values, data.groups)
        truth.warn_of_unseen_classes()

        @cache
        def prepared() -> PreparedRows:
            _ = objective.prepared  # The training rows come first, since frozen vectors are centred on them.
            return objective.model.prepare(data.values, cached=True)

        def evaluate(model: TabularModel) -> Evaluation:
            outputs = model.outputs(prepared())
            if model.calibrate is not evaluate:
                return truth.evaluation(outputs)
            prior = STRONG_PRIOR if self.recipe.combiner.regularized else WEAK_PRIOR
            truth.calibrate(outputs, prior)
            truth.fit_intervals(model.schema.inputs, outputs, objective.truth.rows, objective.training_sample())
            model.calibrated = True

            def final_plots() -> list[Plot]:
                truth.calibrate(outputs, prior)  # A later step may have been evaluated since.
                return report_plots(model, data.values)

            evaluation = truth.evaluation(outputs, folds=truth.cross_fitted(outputs, data.folds, prior))
            return replace(evaluation, final_plots=final_plots)

        if data.folds is not None:
            self.model.calibrate = evaluate
        return evaluate
