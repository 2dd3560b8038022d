"""A kind of model, as `eval`, `predict` and `serve` use it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt

from regraft.backbone.model import Model
from regraft.backbone.settings import OpeningSettings, Runtime
from regraft.backbone.source import Source
from regraft.evaluation.result import Evaluator
from regraft.io.settings import ReadingSettings
from regraft.io.shapes import Reader
from regraft.tasks.routes import Routes
from regraft.training.parallel.settings import ParallelSettings


class LoadOptions(Runtime):
    """The settings of every command that opens a model. `model` is narrowed to that kind's."""

    task: str | None = Field(None, description="Needed only where the model's files do not tell it.")
    model: OpeningSettings
    max_tokens: PositiveInt | None = Field(None, description="Tokens in one forward pass. Default: by device.")


class DataOptions(LoadOptions):
    data: ReadingSettings = ReadingSettings()
    parallel: ParallelSettings = ParallelSettings()


class Predictor(NamedTuple):
    reader: Reader
    columns: list[str]  # Those that it adds.
    predict: Callable[[Any, list[Any]], list[list[Any]]]  # From a model and examples, to each column's JSON values.
    check: Callable[[Any, Any], object] | None = None  # Raises DataError for an example that the model cannot take.


class Kind(NamedTuple):
    """Its two functions are given the options and the model's files, before any weight is loaded."""

    model_type: type[Model]
    evaluator: Callable[[Any, Any, Source], tuple[Evaluator, int]]  # Given the data first. With the rows skipped.
    predictor: Callable[[Any, Source], Predictor]
    endpoint: type[Routes]
    eval_options: type[DataOptions] = DataOptions
    predict_options: type[DataOptions] = DataOptions
    serve_options: type[LoadOptions] = LoadOptions
