"""`eval` and `predict` for table models."""

from dataclasses import replace
from typing import Any

from pydantic import Field

from regraft.backbone.source import Source
from regraft.errors import SettingsError
from regraft.evaluation.result import Evaluation
from regraft.io.shapes import Reader
from regraft.tables.columns.schema import Schema
from regraft.tables.encoders import embed_cached
from regraft.tables.evaluation import Gold, importance
from regraft.tables.model import TabularModel, read_schema
from regraft.tables.reading import RawTable, Rows, rows_to_evaluate, table_shape, with_targets
from regraft.tables.routes import Predictions
from regraft.tasks import DataOptions, Evaluator, Kind, Predictor


class TableEvalOptions(DataOptions):
    importance: bool = Field(False, description="Add how much the loss rises when each input is shuffled.")


def _evaluator(source: Any, options: TableEvalOptions, saved: Source) -> tuple[Evaluator, int]:
    schema, table = read_schema(saved), RawTable(source, options.data, "test")

    def read(own: Schema) -> Rows:
        found = rows_to_evaluate(table, table_shape(own.columns), "test")
        return with_targets(found, [target.name for target in own.targets], table.name)

    rows = read(schema)

    def evaluate(model: TabularModel) -> Evaluation:
        own = rows if model.source == saved else read(model.schema)  # A baseline has columns of its own.
        if len(own) != len(rows) or {t.name for t in model.schema.targets} != {t.name for t in schema.targets}:
            raise SettingsError("The baseline must predict the same targets, and be able to read the same rows.")
        prepared, gold = model.prepare(own.values, embed_cached), Gold(model.schema.targets, own.values)
        found = gold.evaluation(model.outputs(prepared))
        return (
            replace(found, facts={**found.facts, **importance(model, prepared, gold)}) if options.importance else found
        )

    return evaluate, rows.skipped


def _predictor(options: DataOptions, saved: Source) -> Predictor:
    schema, endings = read_schema(saved), ("prediction", "probability")
    columns = [f"{t.name}_{ending}" for t in schema.targets for ending in endings[: 1 + t.has_probability]]
    reader = Reader([table_shape(schema.inputs)], options.data)
    return Predictor(reader, columns, lambda model, rows: list(model.predict_rows(rows).values()))


TABLE_MODEL = Kind(TabularModel, _evaluator, _predictor, Predictions, TableEvalOptions)
