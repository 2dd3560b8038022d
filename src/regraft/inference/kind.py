"""What each kind of model supplies to `eval`, `predict` and `serve`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from regraft.core.settings import with_groups
from regraft.data.shapes.reader import Reader
from regraft.evaluation.result import Evaluator
from regraft.models.loading.source import Source
from regraft.models.model import Model
from regraft.models.options import DataOptions, LoadOptions
from regraft.serve.settings import ServeSettings


class Predictor(NamedTuple):
    reader: Reader
    columns: list[str]  # The columns that it adds to each row.
    predict: Callable[[Any, list[Any]], list[list[Any]]]  # From a model and examples, to each column's JSON values.
    check: Callable[[Any, Any], object] | None = None  # Raises DataError for an example that the model cannot take.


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
