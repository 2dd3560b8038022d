"""The result of evaluating a model: metrics as functions of the examples' counts, and each example's outcome."""

import math
import re
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import SettingsError
from regraft.core.files import nonfinite_to_none
from regraft.evaluation.plots import Plot, for_display
from regraft.evaluation.statistics import Counts, Values, means

LOWER_IS_BETTER = ("loss", "perplexity", "rmse", "mae", "kl", "unscored", "calibration_error")
ONE_REWARD = re.compile(r"(?:.*/)?(?:reward|pass@\d+)/([^/]+)")
ERROR_RATES = re.compile(r"(?!(.*/)?reward/)(.*/)?[wc]er")  # Not just any name that ends so, such as `answer`.
WORST_SHOWN, REPLIES_SHOWN = 8, 4

Metrics = dict[str, float | None]
ByIndex = Callable[[int], Mapping[str, Any]]


@dataclass(frozen=True)
class Evaluation:
    size: int
    measure: Callable[[Counts], dict[str, Values]]  # For each metric, [resamples]. NaN where it is undefined.
    inputs: ByIndex  # From an example's index to its inputs.
    results: ByIndex  # From an example's index to the model's outputs and scores.
    errors: Sequence[float | None]  # How badly each example went, to pick the worst for the report.
    plots: Sequence[Plot] = ()
    extra_metrics: Mapping[str, float] = field(default_factory=dict)  # Reported, but never bootstrapped.
    baselines: Mapping[str, Metrics] = field(default_factory=dict)  # Other methods' metrics on the same examples.
    groups: Sequence[int] | NDArray[Any] | None = None  # Duplicates share a number. By default, grouped by prompt.
    written: Sequence[int] = ()  # The examples for which the model wrote a reply. The report shows the first.
    shown: ByIndex | None = None  # An example's cells in the report, where those are not its inputs and results.
    # Plots that are too slow for every evaluation. A run calls this as it ends, with the weights that it keeps.
    final_plots: Callable[[], list[Plot]] | None = None

    @cached_property
    def group_ids(self) -> NDArray[np.int64]:
        """Each example's group, from 0. Duplicates are not independent, so a resample draws them together."""
        if self.groups is not None:
            return _factorize(self.groups)
        rows = map(self.inputs, range(self.size))
        by_prompt = _factorize(repr(row.get("prompt") or row.get("query") or row) for row in rows)
        return by_prompt if by_prompt.any() else _factorize(repr(self.inputs(index)) for index in range(self.size))

    @cached_property
    def estimates(self) -> dict[str, Values]:
        """Each metric with every example counted once, as an array of one value."""
        return self.measure(np.ones((1, self.size)))

    @cached_property
    def metrics(self) -> Metrics:
        measured: Metrics = {name: float(values[0]) for name, values in self.estimates.items()}
        return nonfinite_to_none(measured | {"count": self.size, **self.extra_metrics})

    def worst(self) -> list[dict[str, Any]]:
        errors = {index: error for index, error in enumerate(self.errors) if error is not None}
        return self.displayed(sorted(errors, key=lambda index: -errors[index])[:WORST_SHOWN])

    def displayed(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        if self.shown:
            return [dict(self.shown(index)) for index in indices]
        rows = ({**self.inputs(index), **self.results(index)} for index in indices)
        return [{name: for_display(cell) for name, cell in row.items()} for row in rows]

    def among(self, whole: "Evaluation", rows: Sequence[int]) -> "Evaluation":
        """This evaluation as one of all the examples of `whole`, of which its own are those at `rows`."""
        positions = {row: position for position, row in enumerate(rows)}
        return replace(
            whole,
            measure=lambda counts: self.measure(counts[:, rows]),
            results=lambda i: self.results(positions[i]) if i in positions else dict.fromkeys(self.results(0)),
            errors=[self.errors[positions[i]] if i in positions else None for i in range(whole.size)],
            plots=self.plots,
            written=[rows[position] for position in self.written],
        )


def combine(first: Evaluation, second: Evaluation, only: Container[str] | None = None) -> Evaluation:
    """Two evaluations of the same examples as one. The first picks the worst. `only` limits what the second adds."""

    def select(values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if only is None or name in only}

    if shared := first.estimates.keys() & select(second.estimates):
        raise SettingsError(f"A reward logs a metric named {min(shared)}, and so does this evaluation. Rename it.")
    return replace(
        first,
        measure=lambda counts: first.measure(counts) | select(second.measure(counts)),
        results=lambda i: {**first.results(i), **select(second.results(i))},
        plots=[*first.plots, *second.plots],
    )


def _factorize(keys: Iterable[Hashable]) -> NDArray[np.int64]:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def signed_metric(name: str | None, metrics: Mapping[str, float | None] | None) -> float:
    """The metric, negated if lower is better, or -inf if it is missing."""
    value = (metrics or {}).get(name or "")
    if value is None:
        return -math.inf
    return -value if is_lower_better(str(name)) else value


def is_lower_better(metric: str) -> bool:
    if reward := ONE_REWARD.fullmatch(metric):  # Such as `reward/low_perplexity`. A table's target may be `reward`.
        return reward[1].removeprefix("baseline_") in LOWER_IS_BETTER
    return metric.endswith(LOWER_IS_BETTER) or bool(ERROR_RATES.fullmatch(metric))


def evaluation_of_means(
    scores: Sequence[Mapping[str, float | None]], inputs: ByIndex, errors: Sequence[float | None], plot: Plot
) -> Evaluation:
    """`scores` are each example's results, and the metrics are their means."""
    measure = means({name: [row[name] for row in scores] for name in scores[0]})
    return Evaluation(len(scores), measure, inputs, scores.__getitem__, errors, [plot])


Evaluator = Callable[[Any], Evaluation]  # It is called with a model.
AnyEvaluator = Callable[[Any], Evaluation | Metrics]  # A user's evaluator may return metrics, which get no intervals.


class EvalResults:
    """The results of all the evaluators at one step. A named set's metrics are keyed `NAME/metric`."""

    def __init__(self, evaluators: Mapping[str, AnyEvaluator], model: Any) -> None:
        self.evaluations: dict[str, Evaluation] = {}
        self.metrics: Metrics = {}
        for name, evaluate in evaluators.items():
            result = evaluate(model)
            if isinstance(result, Evaluation):
                self.evaluations[name], result = result, result.metrics
            self.metrics |= {metric_key(name, key): value for key, value in result.items()}

    def details(self) -> dict[str, Any]:
        """The plots, worst examples and baselines, under the keys that a run stores for its report."""
        plots, worst, baselines = list[Plot](), {}, dict[str, Metrics]()
        for name, evaluation in self.evaluations.items():
            plots += [plot | {"title": f"{name}: {plot['title']}"} if name else plot for plot in evaluation.plots]
            worst[name] = evaluation.worst()
            for method, metrics in evaluation.baselines.items():
                baselines.setdefault(method, {}).update({metric_key(name, key): metrics[key] for key in metrics})
        details = {"pictures": plots, "worst": worst.pop("", []), "worst_by_set": worst, "rivals": baselines}
        replies = {name: e.displayed(e.written[:REPLIES_SHOWN]) for name, e in self.evaluations.items() if e.written}
        return details | {"replies": replies} if replies else details


def metric_key(name: str, metric: str) -> str:
    return f"{name}/{metric}" if name else metric
