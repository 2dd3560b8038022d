"""An evaluation: each example's result, and metrics that are functions of how often each example is counted."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.evaluation.plots import Plot, shortened
from regraft.evaluation.statistics import Counts, Values

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae", "kl")
WORST_SHOWN = 8

Metrics = dict[str, float | None]


@dataclass(frozen=True)
class Evaluation:
    size: int
    measure: Callable[[Counts], dict[str, Values]]  # For each metric, [resamples]. NaN where it is undefined.
    inputs: Callable[[int], Mapping[str, Any]]  # Of one example.
    results: Callable[[int], Mapping[str, Any]]  # What the model made of it.
    errors: Sequence[float | None]  # The larger, the worse the example went.
    plots: Sequence[Plot] = ()
    extra_metrics: Mapping[str, float] = field(default_factory=dict)
    baselines: Mapping[str, Metrics] = field(default_factory=dict)
    groups: Sequence[int] | NDArray[Any] | None = None  # Examples with one number are twins. By default, by prompt.

    @cached_property
    def group_ids(self) -> NDArray[np.int64]:
        """Each example's group, from 0. Twins are not independent, so a resample draws them together."""
        if self.groups is not None:
            return _numbered(self.groups)
        by_prompt = _numbered(_prompt_of(self.inputs(index)) for index in range(self.size))
        return by_prompt if by_prompt.any() else _numbered(repr(self.inputs(index)) for index in range(self.size))

    @cached_property
    def metrics(self) -> Metrics:
        measured = {name: float(values[0]) for name, values in self.measure(np.ones((1, self.size))).items()}
        return nonfinite_to_none(measured | {"count": self.size, **self.extra_metrics})

    def worst(self) -> list[dict[str, Any]]:
        judged = [place for place, fault in enumerate(self.errors) if fault is not None]
        places = sorted(judged, key=lambda place: -(self.errors[place] or 0))[:WORST_SHOWN]
        return [{name: shortened(cell) for name, cell in {**self.inputs(i), **self.results(i)}.items()} for i in places]


def _numbered(keys: Iterable[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def _prompt_of(inputs: Mapping[str, Any]) -> str:
    return repr(inputs.get("prompt") or inputs.get("query") or inputs)


def signed_metric(name: str | None, metrics: Mapping[str, float | None] | None) -> float:
    """The metric, negated if lower is better."""
    value = (metrics or {}).get(name or "")
    return -math.inf if value is None else -value if str(name).endswith(LOWER_IS_BETTER) else value


def nonfinite_to_none(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so they become null."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}


Evaluator = Callable[[Any], Evaluation]  # Of a model.
AnyEvaluator = Callable[[Any], Evaluation | Metrics]  # A user's may give bare metrics, which get no intervals.


class EvalResults:
    """What all the evaluators found at one step. With a name, a metric is `NAME/metric`."""

    def __init__(self, evaluators: Mapping[str, AnyEvaluator], model: Any) -> None:
        found = {name: evaluate(model) for name, evaluate in evaluators.items()}
        self.evaluations = {name: own for name, own in found.items() if isinstance(own, Evaluation)}
        each = {name: own.metrics if isinstance(own, Evaluation) else own for name, own in found.items()}
        self.metrics: Metrics = {
            metric_key(name, key): value for name, own in each.items() for key, value in own.items()
        }

    def details(self) -> dict[str, Any]:
        """For the report."""
        pictures = [
            picture | {"title": f"{name}: " * bool(name) + picture["title"]}
            for name, own in self.evaluations.items()
            for picture in own.plots
        ]
        worst = {name: own.worst() for name, own in self.evaluations.items()}
        rivals: dict[str, Metrics] = {}
        for name, own in self.evaluations.items():
            for rival, metrics in own.baselines.items():
                rivals.setdefault(rival, {}).update({metric_key(name, key): value for key, value in metrics.items()})
        return {"pictures": pictures, "worst": worst.pop("", []), "worst_by_set": worst, "rivals": rivals}


def metric_key(name: str, metric: str) -> str:
    return f"{name}/{metric}" if name else metric
