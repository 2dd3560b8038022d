"""The HTTP route of table models."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal

from pydantic import Field

from regraft.io.spelling import Spelling
from regraft.tables.model import TabularModel
from regraft.tasks.routes import Body, Endpoint, Result


class PredictBody(Body):
    rows: list[dict[str, Any]] = Field(min_length=1)
    decimal: Literal["point", "comma"] | None = None
    dates: Literal["day_first", "month_first"] | None = None


class Predictions(Endpoint):
    routes, body, field = ("/predict",), PredictBody, "rows"
    model: TabularModel

    def ask(self, body: PredictBody) -> tuple[Hashable, list[Any]]:
        # Read here, so that one request's cells never settle how another's are spelled.
        return None, self.model.read(body.rows, Spelling(body.decimal, body.dates))

    def compute(self, options: None, items: list[Any]) -> list[Result]:
        columns = self.model.predict_rows(items)
        return [Result(dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=True)]

    def answer(self, body: PredictBody, results: Sequence[Result]) -> dict[str, Any]:
        return {"predictions": [result.value for result in results], "model": self.name}
