"""The HTTP route of table models."""

from collections.abc import Hashable
from typing import Any

from pydantic import Field, PrivateAttr

from regraft.core.media import MediaKind
from regraft.data.spelling import DateOrder, DecimalMark, Spelling
from regraft.serve.routes.base import Body, ColumnRoutes
from regraft.tasks.tables.columns.targets import Extras
from regraft.tasks.tables.columns.types import Row
from regraft.tasks.tables.model import TabularModel, added_columns


class PredictBody(Body):
    routes, inputs_field, may_hold_media = ("/predict",), "rows", True

    rows: list[dict[str, Any]] = Field(min_length=1)
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    probabilities: bool = False
    interval: float | None = None
    explain: bool = False
    _parsed: list[Row] = PrivateAttr()


class Predictions(ColumnRoutes):
    bodies = (PredictBody,)
    model: TabularModel

    @property
    def media_kinds(self) -> set[MediaKind]:
        return {column.type for column in self.model.media_columns}

    @property
    def max_media(self) -> int:
        return int(self.options.serve.max_media or self.options.serve.max_inputs * len(self.model.media_columns))

    def read_media(self, body: PredictBody) -> None:
        # Parsed for each request, so that its cells never decide how another's numbers and dates are read.
        body._parsed = self.model.read(body.rows, Spelling(body.decimal, body.dates))

    def read(self, body: PredictBody) -> tuple[Hashable, list[Any]]:
        extras = Extras(body.probabilities, body.interval, body.explain)
        added_columns(self.model.schema, extras)  # Raises if the model cannot give them.
        return extras, body._parsed

    def columns(self, options: Extras, inputs: list[Any]) -> dict[str, list[Any]]:
        columns = self.model.predict_rows(inputs, options)
        self.model.warn_of_truncation(self.model.num_truncated)
        return columns
