"""Wraps users' plain functions as objectives and evaluators, and checks what they return."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from regraft.core.errors import CodeError, DataError, SettingsError
from regraft.core.files import nonfinite_to_none
from regraft.core.user_code import UserFunction, name_of, wrap_user_errors
from regraft.evaluation.result import AnyEvaluator, Evaluation, Metrics
from regraft.models.model import Model
from regraft.training.loss import check_loss
from regraft.training.objective import LastPart, Objective, Stream, Update


class FunctionObjective(Objective):
    """One update per batch. The function returns a loss, or a dict with `loss` and metrics to log."""

    def __init__(self, model: Model, function: Any) -> None:
        self.model, self.function = model, UserFunction("The objective", function, {})
        self.function.bind(("model", "batch"), ("step",))

    def updates(self, batch: list[Any], step: int) -> list[Update]:
        return [Update(1, lambda: [LastPart(self._losses(batch, step), *self.model.engines)])]

    def _losses(self, batch: list[Any], step: int) -> dict[str, Tensor]:
        result = self.function(model=self.model, batch=batch, step=step)
        outputs = dict(result) if isinstance(result, Mapping) else {"loss": result}
        check_loss(self.function.title, outputs.get("loss", result), [], "one number as its loss")
        return {name: torch.as_tensor(value) for name, value in outputs.items()}


def checked_stream(stream: Any, model: Model) -> Stream:
    if not isinstance(stream, Stream):
        raise SettingsError(f"Expected a regraft.Stream(data, objective), not {stream!r:.60}.")
    data, objective, weight = stream
    if hasattr(data, "iloc"):  # pandas indexes by label.
        data = data.to_dict("records") if hasattr(data, "itertuples") else data.tolist()
    if isinstance(data, str | Mapping) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__") and len(data)):
        raise DataError(f"A stream's data must be a list of examples or a Dataset, and not empty: {data!r:.60}.")
    if not (isinstance(weight, int | float) and 0 < weight < torch.inf):
        raise SettingsError(f"A stream's weight must be a number above 0, not {weight!r:.40}.")
    return Stream(data, objective if isinstance(objective, Objective) else FunctionObjective(model, objective), weight)


def checked_evaluator(evaluator: Any) -> AnyEvaluator:
    title = f"The evaluator {name_of(evaluator)}"

    def evaluate(model: Model) -> Evaluation | Metrics:
        with wrap_user_errors(title), model.inference():
            result = evaluator(model)
            if isinstance(result, Evaluation):
                return result
            if not (isinstance(result, Mapping) and result):
                raise CodeError(f"{title} must return a dict of metrics, and gave {result!r:.40}.")
            metrics = {str(name): None if value is None else float(value) for name, value in result.items()}
            return nonfinite_to_none(metrics)

    return evaluate


def mean_loss(data: Any, objective: Objective, batch_size: int) -> AnyEvaluator:
    """An evaluator of the metrics that training logs, averaged over the batches of `data`."""

    def loss(model: Model) -> Metrics:
        totals: dict[str, Any] = {"loss": 0.0}
        for start in range(0, len(data), batch_size):
            batch = [data[index] for index in range(start, min(start + batch_size, len(data)))]
            for update in (updates := objective.updates(batch, 0)):
                batch_weight = len(batch) / len(data) / len(updates) / (update.divisor or 1)
                for name, value in (pair for part in update.parts() for pair in part.items()):
                    totals[name] = totals.get(name, 0.0) + batch_weight * float(value)
        return totals

    return loss
