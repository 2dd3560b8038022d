"""`task=tabular`: predict some of a table's columns from the others."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.backbone import adapters
from regraft.backbone.backbone import Placement
from regraft.backbone.model import Floats
from regraft.backbone.opening import locate
from regraft.backbone.settings import AdapterSettings
from regraft.backbone.source import Source
from regraft.engine.devices import put
from regraft.errors import DataError, SettingsError
from regraft.io.shapes import Shape
from regraft.io.store import chunks
from regraft.metrics.portrait import Evaluation
from regraft.progress import log, track
from regraft.retrieval.cache import cached_documents
from regraft.retrieval.embedder import Embedder
from regraft.retrieval.settings import EmbedderSettings
from regraft.tables import fitting as tabular_columns
from regraft.tables.columns.types import Text
from regraft.tables.encoders import EncoderPlan, Reading, TextEncoders
from regraft.tables.evaluation import Gold, importance
from regraft.tables.fitting import TrainingRows
from regraft.tables.model import Blueprint, Prepared, Row, TabularModel, read_schema
from regraft.tables.reading import RawTable, Rows, table_shape
from regraft.tables.recipe import TableReadingSettings, TabularEvalOptions, TabularPredictOptions, TabularRecipe
from regraft.tasks.base import BaseTask, LoadOptions, Shown
from regraft.tokens import Tokens
from regraft.training.task import Metrics, ParameterGroup, Update

Item = tuple[int, dict[str, Tokens | None]]  # A row's number, and its sequences by column.


class TabularTask(BaseTask):
    model_type = TabularModel
    recipe_type = TabularRecipe
    load_options = LoadOptions
    eval_options = TabularEvalOptions
    predict_options = TabularPredictOptions

    model: TabularModel
    recipe: TabularRecipe

    @classmethod
    def adopt(cls, options: Any, source: Source) -> None:
        schema = read_schema(source)
        if hasattr(options, "data"):
            options.data._schema = schema

    @classmethod
    def read(cls, source: Any, settings: TableReadingSettings, split: str) -> Rows:
        table, schema = RawTable(source, settings, split), settings._schema
        return _with_targets(
            _to_evaluate(table, table_shape(schema.columns), "test"), [t.name for t in schema.targets], table.name
        )

    @classmethod
    def read_recipe_data(cls, recipe: TabularRecipe) -> tuple[TrainingRows, Rows | None]:
        if recipe.data.columns:
            raise SettingsError(
                "In a table, columns are named by input_features and output_features, not data.columns."
            )
        table, outputs = RawTable(recipe.data.train, recipe.data, "train"), recipe.output_features
        inputs, columns = tabular_columns.choose_columns(table, recipe.input_features, outputs, recipe.types)
        recipe.resolve_inputs(inputs)
        shape, targets = table_shape(list(columns.values())), [feature.name for feature in outputs]
        rows, splits = table.read(shape)
        training = _with_targets(Rows(_of_split(rows, splits, "train")), targets, table.name).values
        held_out = _of_split(rows, splits, "validation") if recipe.data.eval is None else []
        if unused := len(splits) - splits.count("train") - len(held_out):
            log.info("%d rows are not used, by their %s.", unused, table.split_column)
        if recipe.data.eval is not None:
            held_out = _to_evaluate(RawTable(recipe.data.eval, recipe.data, "test"), shape, "validation").values
        elif not held_out:
            training, held_out = tabular_columns.hold_out(training, columns[targets[0]], recipe.train.seed)
            log.info("Holding out %d rows to evaluate on.", len(held_out))
        for feature in inputs:
            if feature.encoder and isinstance(column := columns[feature.name], Text):
                column.ngrams.longest = feature.encoder.ngrams or 0
        schema = tabular_columns.fit_schema(inputs, outputs, columns, training)
        recipe.resolve_training(len(training), bool(held_out))
        evaluated = _with_targets(Rows(held_out), targets, "The held-out data") if held_out else None
        return TrainingRows(training, rows.skipped, schema), evaluated

    @classmethod
    def locate_models(cls, recipe: TabularRecipe) -> dict[str, Source]:
        sources = {}
        for name, encoder in recipe.backbone_inputs.items():
            revision = recipe.model.revision if encoder.model == recipe.model.name else None
            source = sources[_key(name)] = locate(str(encoder.model), revision)
            if not source.adapter:
                adapters.resolve(encoder.adapter or AdapterSettings(), None, None)
        return sources

    @classmethod
    def start_model(
        cls, recipe: TabularRecipe, sources: dict[str, Source], data: TrainingRows, placement: Placement
    ) -> TabularModel:
        plans: list[EncoderPlan] = []
        readings: dict[str, Reading] = {}
        rates: dict[int, float | None] = {}
        for name, encoder in recipe.backbone_inputs.items():
            source = sources[_key(name)]
            others = {"pooling", "max_length"} | (
                {"revision", "tokenizer"} if encoder.model != recipe.model.name else set()
            )
            settings = recipe.model.model_dump(exclude=others) | {"name": source.name, "quantize": encoder.quantize}
            plan = EncoderPlan(
                source, EmbedderSettings(**settings), bool(encoder.trainable), encoder.adapter or AdapterSettings()
            )
            plans += [plan] * (plan not in plans)
            readings[name] = Reading(encoder=plans.index(plan), pooling=encoder.pooling, max_length=encoder.max_length)
            if rates.setdefault(plans.index(plan), encoder.learning_rate) != encoder.learning_rate:
                raise SettingsError(
                    f"{name!r} shares its backbone with another column, so they need one learning_rate."
                )
        assert data.schema is not None
        widths = {feature.name: feature.width or 0 for feature in recipe.input_features or ()}
        encoders = TextEncoders(plans, readings, placement)
        torch.manual_seed(recipe.train.seed)
        destination = Source(str(Path(str(recipe.output), "model").resolve()))
        model = TabularModel(
            destination, recipe.model, placement, Blueprint(data.schema, encoders, recipe.combiner, widths)
        )
        model.prepare_for_training(recompute=recipe.train.recompute)
        return model

    @classmethod
    def first_metric(cls, data: Rows) -> str:
        return "loss"

    @classmethod
    def measure(cls, model: TabularModel, data: Rows, options: TabularEvalOptions) -> Metrics:
        prepared, gold = model.prepare(data.values, _embed_cached), Gold(model.schema.targets, data.values)
        return gold.metrics(model.outputs(prepared)) | (importance(model, prepared, gold) if options.importance else {})

    @classmethod
    def predict_shapes(cls, options: TabularPredictOptions) -> tuple[Shape, ...]:
        return (table_shape(options.data._schema.inputs),)

    @classmethod
    def predict_columns(cls, options: TabularPredictOptions) -> list[str]:
        endings = ("prediction", "probability")
        return [
            f"{t.name}_{ending}" for t in options.data._schema.targets for ending in endings[: 1 + t.has_probability]
        ]

    @classmethod
    def predict(cls, model: TabularModel, examples: list[Row], options: TabularPredictOptions) -> list[list[Any]]:
        return list(model.predict_rows(examples).values())

    def __init__(
        self,
        recipe: TabularRecipe,
        model: TabularModel,
        data: TrainingRows,
        held_out: Rows | None,
        placement: Placement,
    ) -> None:
        super().__init__(recipe, model, data, held_out, placement)
        self.gold = Gold(model.schema.targets, data.values)
        self._calibrated = False

    @cached_property
    def prepared(self) -> Prepared:
        """Made when first needed, as a run that is finished or only checked need encode nothing."""
        cut_before = self.model.texts_cut
        prepared = self.model.prepare(self.data.values, _embed_cached, fit=True)
        self.model.report_cut(cut_before)
        return prepared

    @cached_property
    def judged(self) -> tuple[Prepared, Gold] | None:
        if not (self.prepared and self.held_out):
            return None
        return self.model.prepare(self.held_out.values, _embed_cached), Gold(self.gold.targets, self.held_out.values)

    def parameter_groups(self) -> list[ParameterGroup]:
        [whole], encoders = super().parameter_groups(), self.model.encoders
        rates = {encoders.readings[name].encoder: e.learning_rate for name, e in self.recipe.backbone_inputs.items()}
        groups = [whole]
        for number, rate in rates.items():
            if own := [name for name in whole.parameters if name.startswith(f"encoders.{number}.")]:
                groups.append(ParameterGroup({name: whole.parameters.pop(name) for name in own}, rate or 0.0))
        return groups

    def preview(self) -> list[Shown]:
        row, readers = self.data.values[0], self.model.encoders.readers
        shown: list[Shown] = []
        for column in self.model.schema.columns:
            value, reader = row[column.name], readers.get(column.name)
            seen = reader.tokenize([value], "document")[0] if reader and value else value
            shown.append((f"{column.name} as {column.type}", seen, reader and reader.backbone.tokenizer))
        return shown

    def updates(self, examples: list[int], step: int) -> list[Update]:
        self._calibrated = False
        items = list(zip(examples, self.model.tokenize(self.prepared, examples), strict=True))
        # Each target's loss is a mean over the rows of the whole step that have it.
        counts = [int(known[examples].sum()) for _, known in self.gold.encoded]
        weights = [
            t.objective.weight * len(items) / (count or 1) for t, count in zip(self.gold.targets, counts, strict=True)
        ]
        sequences = [[sequence for sequence in tokens.values() if sequence] for _, tokens in items]
        return [self.summed(items, sequences, partial(self._loss, weights))]

    def evaluate(self) -> Metrics | None:
        if not self.judged:
            return None
        prepared, gold = self.judged
        outputs = self.model.outputs(prepared)
        gold.calibrate(outputs)
        self._calibrated = True
        return Evaluation(gold.metrics(outputs), *gold.portray(outputs, self.held_out.values))

    def model_writer(self, training: dict[str, Any]) -> Callable[[Path, Path], None]:
        if not self._calibrated:
            self.evaluate()
        return super().model_writer(training)

    def _loss(self, weights: list[float], items: list[Item]) -> dict[str, Tensor]:
        rows = [row for row, _ in items]
        outputs = self.model(self.model.encode(self.prepared, rows, [tokens for _, tokens in items]))
        parts = {}
        for target, own, (gold, known), weight in zip(
            self.gold.targets, outputs, self.gold.encoded, weights, strict=True
        ):
            losses = target.losses(own, put(gold[rows], own.device))
            parts[f"{target.name}/loss"] = weight * (losses * put(known[rows], own.device)).sum()
        return {"loss": torch.stack(list(parts.values())).sum(), **(parts if len(parts) > 1 else {})}


def _key(column: str) -> str:
    return f"encoder of {column!r}"


def _of_split(rows: Rows, splits: list[str], wanted: str) -> list[dict[str, Any]]:
    return [row for row, split in zip(rows.values, splits, strict=True) if split == wanted]


def _to_evaluate(table: RawTable, shape: Shape, preferred: str) -> Rows:
    rows, splits = table.read(shape)
    chosen = next((split for split in (preferred, "validation", "test") if split in splits), "train")
    if len(set(splits)) > 1:
        log.info("Evaluating the %d rows whose %s is %s.", splits.count(chosen), table.split_column, chosen)
    return Rows(_of_split(rows, splits, chosen), rows.skipped)


def _with_targets(rows: Rows, targets: list[str], table: str) -> Rows:
    kept = [row for row in rows.values if any(row[name] is not None for name in targets)]
    if not kept:
        raise DataError(f"{table} has no row with a value for {' or '.join(map(repr, targets))}.")
    if len(kept) < len(rows):
        log.warning("Left out %d rows that have no target.", len(rows) - len(kept))
    return Rows(kept, rows.skipped + len(rows) - len(kept))


def _embed_cached(reader: Embedder, texts: list[str]) -> Floats:
    embed, parts = cached_documents(reader), []
    with track("Encoding texts", len(texts)) as advance:
        for chunk in chunks(texts, 512):
            parts.append(embed(chunk))
            advance(len(chunk), "")
    return np.concatenate(parts)
