"""The HTTP route of table models."""

from collections.abc import Hashable, Sequence
from typing import Any

from pydantic import Field

from regraft.data.spelling import DateOrder, DecimalMark, Spelling
from regraft.serve.routes.base import Body, Endpoint, Result
from regraft.tasks.tables.columns.targets import Extras
from regraft.tasks.tables.model import TabularModel, added_columns


class PredictBody(Body):
    rows: list[dict[str, Any]] = Field(min_length=1)
    decimal: DecimalMark | None = None
    dates: DateOrder | None = None
    probabilities: bool = False
    interval: float | None = None


class Predictions(Endpoint):
    routes, body, field = ("/predict",), PredictBody, "rows"
    model: TabularModel

    def ask(self, body: PredictBody) -> tuple[Hashable, list[Any]]:
        added_columns(self.model.schema, extras := Extras(body.probabilities, body.interval))
        # Read here, so that one request's cells never settle how another's are spelled.
        return extras, self.model.read(body.rows, Spelling(body.decimal, body.dates))

    def compute(self, options: Extras, items: list[Any]) -> list[Result]:
        columns = self.model.predict_rows(items, options)
        self.model.warn_of_truncation(self.model.num_truncated)
        return [Result(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]

    def answer(self, body: PredictBody, results: Sequence[Result]) -> dict[str, Any]:
        return {"predictions": [result.value for result in results], "model": self.name}
