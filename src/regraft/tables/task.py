"""`task=tabular`: predict some of a table's columns from the others."""

from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from regraft import tasks
from regraft.backbone import adapters
from regraft.backbone.backbone import Placement
from regraft.backbone.opening import locate
from regraft.backbone.settings import AdapterSettings
from regraft.backbone.source import Source
from regraft.engine.devices import put
from regraft.errors import SettingsError
from regraft.evaluation.result import Evaluation
from regraft.progress import log
from regraft.retrieval.settings import EmbedderSettings
from regraft.tables.columns.types import Text
from regraft.tables.encoders import EncoderPlan, Reading, TextEncoders, embed_cached
from regraft.tables.evaluation import Gold
from regraft.tables.fitting import HELD_OUT_SHARE, choose_columns, fit_schema, hold_out
from regraft.tables.model import Blueprint, Prepared, TabularModel
from regraft.tables.reading import RawTable, Rows, of_split, rows_to_evaluate, table_shape, with_targets
from regraft.tables.recipe import TabularRecipe, backbones_of
from regraft.tasks import (
    Evaluator,
    Found,
    LastPart,
    Objective,
    RunData,
    Shown,
    Start,
    Stream,
    Task,
    Update,
    UserLoss,
    summed,
)
from regraft.tasks.sets import fraction_of, named_sets
from regraft.tokens import Tokens

Item = tuple[int, dict[str, Tokens | None]]  # A row's number, and its sequences by column.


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
    def read_data(cls, recipe: TabularRecipe) -> RunData:
        if recipe.data.columns or recipe.data.unused:
            key = "columns" if recipe.data.columns else "unused"
            raise SettingsError(f"A table's columns are named by input_features and output_features, not data.{key}.")
        if any(any(named_sets(getattr(recipe.data, key), key)) for key in ("train", "eval")):
            raise SettingsError("A table model has one data.train and one data.eval. Give several files as a list.")
        table, share = cls.read(recipe.data.train, recipe.data, "train"), fraction_of(recipe.data.eval)
        inputs, outputs, columns = choose_columns(table, recipe.input_features, recipe.output_features, recipe.types)
        found: Found = recipe.for_inputs(inputs) | {"output_features": outputs}
        if recipe.loss.function and any(feature.loss or feature.class_weights for feature in outputs):
            raise SettingsError("A target's `loss` and `class_weights` have no effect with loss.function.")
        shape, targets = table_shape(list(columns.values())), [feature.name for feature in outputs]
        rows, splits = table.read(shape)
        training = with_targets(Rows(of_split(rows, splits, "train")), targets, table.name).values
        held_out = of_split(rows, splits, "validation") if recipe.data.eval is None else []
        if unused := len(splits) - splits.count("train") - len(held_out):
            log.info("%d rows are not used, by their %s.", unused, table.split_column)
        if recipe.data.eval is not None and share is None:
            held_out = rows_to_evaluate(cls.read(recipe.data.eval, recipe.data, "test"), shape, "validation").values
        elif not held_out:
            training, held_out = hold_out(training, columns[targets[0]], share or HELD_OUT_SHARE, recipe.train.seed)
            log.info("Holding out %d rows to evaluate on.", len(held_out))
        for feature in found["input_features"]:
            if feature.encoder and isinstance(column := columns[feature.name], Text):
                column.ngrams.longest = feature.encoder.ngrams or 0
        data = Rows(training, rows.skipped, fit_schema(inputs, outputs, columns, training), rows.ledger)
        found |= recipe.for_rows(len(training), bool(held_out), found["input_features"])
        evaluated = {"": with_targets(Rows(held_out), targets, "The held-out data")} if held_out else {}
        return RunData({"": tasks.TrainingSet(data, recipe.loss)}, evaluated, found)

    @classmethod
    def open_model(cls, recipe: TabularRecipe, data: RunData, placement: Placement) -> Start:
        plans: list[EncoderPlan] = []
        inputs, readings, sources, rates = data.found["input_features"], {}, {}, dict[int, Any]()
        for name, encoder in backbones_of(inputs).items():
            is_main, adapter = encoder.model == recipe.model.name, encoder.adapter or AdapterSettings()
            revision = recipe.model.revision if is_main else None
            source = sources[f"encoder of {name!r}"] = locate(str(encoder.model), revision)
            if not source.adapter:
                adapters.resolve(adapter, None, None)  # So that a mistake shows before the weights are loaded.
            others = {"pooling", "max_length"} | (set() if is_main else {"revision", "tokenizer"})
            settings = recipe.model.model_dump(exclude=others) | {"name": source.name, "quantize": encoder.quantize}
            plan = EncoderPlan(source, EmbedderSettings(**settings), bool(encoder.trainable), adapter)
            plans += [plan] * (plan not in plans)
            readings[name] = Reading(encoder=plans.index(plan), pooling=encoder.pooling, max_length=encoder.max_length)
            if rates.setdefault(plans.index(plan), encoder.learning_rate) != encoder.learning_rate:
                raise SettingsError(f"{name!r} shares its backbone, so its columns need one learning_rate.")
        encoders, widths = TextEncoders(plans, readings, placement), {f.name: f.width or 0 for f in inputs}
        torch.manual_seed(recipe.train.seed)
        blueprint = Blueprint(data.train[""].data.schema, encoders, data.found["combiner"], widths)
        destination = Source(str(Path(str(recipe.output), "model").resolve()))
        model = TabularModel(destination, recipe.model, placement, blueprint)
        model.prepare_for_training(recompute=recipe.train.recompute)
        return Start(model, sources, {})

    def stream(self, data: Rows, loss: tasks.LossSettings) -> Stream:
        readings, backbones = self.model.encoders.readings, backbones_of(self.recipe.input_features).items()
        rates = {
            f"encoders.{readings[name].encoder}.": own.learning_rate or 0 for name, own in backbones if own.trainable
        }
        function = self.user_loss(loss, ("outputs", "targets"), ("name",))
        self.objective = TableObjective(self.model, data, rates, function)
        return Stream(range(len(data)), self.objective)

    def evaluator(self, data: Rows, loss: tasks.LossSettings) -> Evaluator:
        """It also calibrates the model's probabilities, so the model calls it before it is saved."""
        gold = Gold(self.model.schema.targets, data.values)

        @cache
        def prepared() -> Prepared:
            _ = self.objective.prepared  # The training rows come first, since frozen vectors are centred on them.
            return self.objective.model.prepare(data.values, embed_cached)

        def evaluate(model: TabularModel) -> Evaluation:
            outputs = model.outputs(prepared())
            gold.calibrate(outputs)
            model.calibrated = True
            return gold.evaluation(outputs)

        self.model.calibrate = evaluate
        return evaluate


class TableObjective(Objective):
    """Its examples are the numbers of the training rows."""

    def __init__(
        self, model: TabularModel, rows: Rows, learning_rates: dict[str, float], function: UserLoss | None
    ) -> None:
        self.function = function
        self.model, self.learning_rates, self.gold = model, learning_rates, Gold(model.schema.targets, rows.values)

    @cached_property
    def prepared(self) -> Prepared:
        """Made when first needed, as a run that is finished or only checked need encode nothing."""
        cut_before = self.model.texts_cut
        prepared = self.model.prepare(self.gold.rows, embed_cached, fit=True)
        self.model.report_cut(cut_before)
        return prepared

    def preview(self, example: int) -> list[Shown]:
        shown: list[Shown] = []
        for column in self.model.schema.columns:
            value, reader = self.gold.rows[example][column.name], self.model.encoders.readers.get(column.name)
            seen = reader.tokenize([value], "document")[0] if reader and value else value
            shown.append((f"{column.name} as {column.type}", seen, reader and reader.backbone.tokenizer))
        return shown

    def updates(self, batch: list[int], step: int) -> list[Update]:
        self.model.calibrated = False
        items = list(zip(batch, self.model.tokenize(self.prepared, batch), strict=True))
        # Each target's loss is a mean over the rows of the whole step that have it.
        counts = [int(known[batch].sum()) or 1 for _, known in self.gold.encoded]
        weights = [t.fit.weight * len(items) / count for t, count in zip(self.gold.targets, counts, strict=True)]
        sequences = [[sequence for sequence in tokens.values() if sequence] for _, tokens in items]
        if not any(sequences):
            return [Update(len(items), lambda: [LastPart(self._sums(weights, items), *self.model.engines)])]
        return [summed(self.model.backbones[0].engine, items, sequences, partial(self._sums, weights), len(items))]

    def _sums(self, weights: list[float], items: list[Item]) -> dict[str, Tensor]:
        rows, parts = [row for row, _ in items], {}
        outputs = self.model(self.model.encode(self.prepared, rows, [tokens for _, tokens in items]))
        for number, (target, own) in enumerate(zip(self.gold.targets, outputs, strict=True)):
            (gold, known), weight = self.gold.encoded[number], weights[number]
            truth, given = put(gold[rows], own.device), put(known[rows], own.device)
            if self.function and given.any():
                arguments = {"outputs": own[given], "targets": truth[given], "name": target.name}
                losses = self.function.giving([int(given.sum())], "a loss for each row", **arguments)
            else:
                losses = target.losses(own, truth) * given
            parts[f"{target.name}/loss"] = weight * losses.sum()
        return {"loss": torch.stack(list(parts.values())).sum(), **(parts if len(parts) > 1 else {})}
