"""What each kind of model supplies to `eval`, `predict` and `serve`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

from regraft.core.settings import with_groups
from regraft.data.cells import rename_clashes
from regraft.data.shapes.reader import ParsedRow, Reader
from regraft.evaluation.result import Evaluator
from regraft.inference.saved_batches import SavedBatches
from regraft.models.loading.source import Source
from regraft.models.model import Model
from regraft.models.options import DataOptions, LoadOptions
from regraft.serve.settings import ServeSettings

BATCH_ROWS = 1024


class Predictor(ABC):
    """Turns each batch of the rows that `reader` reads into the rows to write."""

    reader: Reader
    json_columns: Collection[str] = ()  # Those whose objects must stay exactly as they are, in Parquet too.
    # A stopped command may go on with other values of these. They change results only by rounding, or through the
    # examples, by which each batch is saved.
    inert_settings: ClassVar[dict[str, Any]] = {"parallel": True, "max_tokens": True, "data": True}

    @contextmanager
    def running(self, model: Any, saved: SavedBatches) -> Iterator[int]:
        """Hold whatever the batches share, and yield how many rows each may have."""
        yield saved.first_choice(BATCH_ROWS * model.world.dp_size)

    @abstractmethod
    def check_example(self, model: Any, example: Any) -> None:
        """Raise DataError if the model cannot take it."""

    @abstractmethod
    def output_rows(self, model: Any, batch: Sequence[ParsedRow], saved: SavedBatches) -> Iterator[dict[str, Any]]: ...

    def report(self) -> None:
        """Log what there is to say once the rows are written."""


@dataclass
class ColumnPredictor(Predictor):
    """Adds `columns` to each row. A skipped row is written too, with nulls."""

    reader: Reader
    columns: list[str]
    predict: Callable[[Any, list[Any]], list[list[Any]]]  # From a model and examples, to each column's JSON values.
    check: Callable[[Any, Any], object] | None = None

    def check_example(self, model: Any, example: Any) -> None:
        if self.check:
            self.check(model, example)

    def output_rows(self, model: Any, batch: Sequence[ParsedRow], saved: SavedBatches) -> Iterator[dict[str, Any]]:
        examples = [row.example for row in batch if row.example]
        results = zip(*saved.get(examples, partial(self.predict, model, examples)), strict=True)
        for row in batch:
            values = next(results) if row.example else [None] * len(self.columns)
            yield rename_clashes(row.record.cells, self.columns) | dict(zip(self.columns, values, strict=True))


class Kind(NamedTuple):
    """`evaluator(data, options, source)` and `predictor(options, source)` are called before any weight is loaded."""

    model_type: type[Model]
    evaluator: Callable[[Any, Any, Source], tuple[Evaluator, int]]  # Also returns how many rows were skipped.
    predictor: Callable[[Any, Source], Predictor]
    eval_options: type[DataOptions] = DataOptions
    predict_options: type[DataOptions] = DataOptions
    serve_options: type[LoadOptions] = LoadOptions


def serve_options(kind: Kind) -> type[LoadOptions]:
    options: type[LoadOptions] = with_groups(kind.serve_options, serve=ServeSettings)
    return options
