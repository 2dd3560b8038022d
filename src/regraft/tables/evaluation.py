"""Evaluates a table model: each target beside the trivial baseline, and how much each input matters."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch

from regraft.evaluation import pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, mean, mean_of_defined, of_decisions, roc_auc
from regraft.progress import log
from regraft.tables.columns.targets import LOOSE, Classes, Extras, Labels, Quantity, Target
from regraft.tables.columns.types import MOST_VALUES, Labelled
from regraft.tables.model import NO_EXTRAS, Prepared, Row, TabularModel, in_slices, predictions
from regraft.tables.reading import WEIGHT, readable

SHUFFLES = 5
MOST_CALIBRATED = 1 << 22  # Outputs.
UNSEEN_LOSS = math.log(MOST_VALUES)  # Of a class that training lacked. It is the same for every model.


class Gold:
    """The targets of some rows. `outputs` are as `TabularModel.outputs` gives them."""

    def __init__(self, targets: Sequence[Target], rows: Sequence[Row]) -> None:
        self.targets, self.rows = targets, rows
        self.values = [[row[target.name] for row in rows] for target in targets]
        self.encoded = [target.encode(values) for target, values in zip(targets, self.values, strict=True)]
        self.given = [np.array([value is not None for value in values]) for values in self.values]
        self._weights = np.array([row.get(WEIGHT, 1.0) for row in rows])
        self.weights = torch.from_numpy(self._weights / self._weights.mean()).float()

    def name_unseen(self) -> None:
        for target, values in zip(self.targets, self.values, strict=True):
            if isinstance(column := target.column, Labelled):
                names = (name for own in values if own for name in (own if isinstance(own, list) else [own]))
                if unseen := Counter(name for name in names if name not in column.places):
                    listed = ", ".join(f"{name!r} ({count})" for name, count in unseen.most_common())
                    log.warning("Training never saw these of %r, so they count as wrong: %.300s.", column.name, listed)

    def calibrate(self, outputs: Sequence[Any], prior: float = LOOSE) -> None:
        for target, own, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True):
            rows = known.nonzero()[:, 0].tolist()
            rows = rows[:: len(rows) * target.width // MOST_CALIBRATED + 1]
            target.calibrate(own[rows], gold[rows], self.weights[rows], prior)

    def losses(self, outputs: Sequence[Any]) -> list[Values]:
        """For each target, [rows]: its weighted loss, and zero where it is missing."""
        found = []
        for target, own, (gold, known), given in zip(self.targets, outputs, self.encoded, self.given, strict=True):
            losses = torch.cat([target.held_out_losses(own[rows], gold[rows]) for rows in in_slices(len(own))])
            found.append((target.fit.weight * losses.where(known, UNSEEN_LOSS)).double().numpy() * given)
        return found

    def loss(self, counts: Counts, losses: list[Values]) -> Values:
        counts = counts * self._weights
        sizes = [(counts @ given).clip(1e-300) for given in self.given]
        return sum((counts @ own / size for own, size in zip(losses, sizes, strict=True)), np.zeros(len(counts)))

    def evaluation(self, outputs: Sequence[Any], extras: Extras = NO_EXTRAS) -> Evaluation:
        losses, added, measures, drawn, facts = (
            self.losses(outputs),
            predictions(self.targets, outputs, extras),
            [],
            [],
            {},
        )
        for target, own, values in zip(self.targets, outputs, self.values, strict=True):
            given = [row for row, value in enumerate(values) if value is not None]
            truth, predicted = (
                [column[row] for row in given] for column in (values, added[f"{target.name}_prediction"])
            )
            facts[f"{target.name}/count"] = len(given)
            measures += [(target.name, given, _measure(target, own, given, truth, predicted, extras))] if given else []
            if isinstance(target, Classes):
                chosen = [target.names[place] for place in target.choices(own[given]).tolist()]
                drawn.append(pictures.confusion(target.name, truth, chosen))
            elif target.column.type == "number":
                drawn.append(pictures.scatter(target.name, "true", "predicted", zip(truth, predicted, strict=True)))
        faults = np.sum(losses, 0).tolist()

        def measure(counts: Counts) -> dict[str, Values]:
            weighted = counts * self._weights
            each = {f"{name}/{m}": v for name, given, own in measures for m, v in own(weighted[:, given]).items()}
            return {"loss": self.loss(counts, losses), **each}

        def results(row: int) -> dict[str, Any]:
            return {name: column[row] for name, column in added.items()} | {"loss": faults[row]}

        return Evaluation(len(self.rows), measure, lambda row: readable(self.rows[row]), results, faults, drawn, facts)


def importance(model: TabularModel, prepared: Prepared, gold: Gold) -> dict[str, float]:
    """How much the loss rises when one input's cells are shuffled among the rows. Each cell is encoded once."""
    with model.inference():
        parts = [] if model.ensemble else list(model.encode_all(prepared))
        vectors = {name: torch.cat([part[name] for part in parts]) for name in prepared.features if parts}

        def loss(name: str, order: list[int]) -> float:
            if model.ensemble:
                features = prepared.features | {name: prepared.features[name].take(order)}
                outputs = model.outputs(prepared._replace(features=features))
            else:
                whole = vectors | {name: vectors[name][order]}
                outputs = model.decoded(
                    {key: own[rows] for key, own in whole.items()} for rows in in_slices(len(order))
                )
            return float(gold.loss(np.ones((1, prepared.size)), gold.losses(outputs))[0])

        orders = [np.random.default_rng(seed).permutation(prepared.size).tolist() for seed in range(SHUFFLES)]
        plain = loss(next(iter(prepared.features)), list(range(prepared.size)))
        rises = {name: fmean(loss(name, order) for order in orders) - plain for name in prepared.features}
    return {f"importance/{name}": rises[name] for name in sorted(rises, key=rises.__getitem__, reverse=True)}


def _measure(
    target: Target, outputs: Any, rows: list[int], values: list[Any], predicted: list[Any], extras: Extras
) -> Callable[[Counts], dict[str, Values]]:
    """`values` and `predicted` are of those `rows`."""
    if isinstance(target, Quantity):
        ours, truth = (np.array(own, np.float64).reshape(len(values), -1) for own in (predicted, values))
        margin = target.margin(extras.interval) if extras.interval and target.column.type == "number" else None
        return partial(_of_numbers, ours, np.array(target.column.mean), truth, margin)
    if isinstance(target, Labels):
        usual = {name for name, share in zip(target.column.labels, target.fit.usual, strict=True) if share > 0.5}
        return partial(
            _of_sets, {"": _overlaps(predicted, values), "baseline_": _overlaps([usual] * len(rows), values)}
        )
    assert isinstance(target, Classes)
    places = {name: place for place, name in enumerate(dict.fromkeys([*target.names, *values]))}
    gold, own = np.array([places[value] for value in values]), outputs[rows]
    return partial(_of_classes, target, gold, target.choices(own).numpy(), target.probabilities(own).numpy())


def _of_numbers(
    predicted: Values, usual: Values, truth: Values, margin: float | None, counts: Counts
) -> dict[str, Values]:
    """`predicted` and `truth` are [rows, numbers]. Each metric is a mean over those numbers."""

    def each(values: Values) -> Values:
        return divide(counts @ values, counts.sum(1, keepdims=True))

    squared, centred = each(np.square(predicted - truth)), truth - truth[0]
    variance = each(np.square(centred)) - np.square(each(centred))
    return {
        "rmse": np.sqrt(squared).mean(1),
        "baseline_rmse": np.sqrt(each(np.square(truth - usual))).mean(1),
        "mae": each(np.abs(predicted - truth)).mean(1),
        "r2": np.where(variance == 0, squared == 0, 1 - divide(squared, variance)).mean(1),
    } | ({} if margin is None else {"coverage": each((np.abs(predicted - truth) <= margin).astype(float))[:, 0]})


def _overlaps(predicted: Sequence[Any], values: list[list[str]]) -> Values:
    """[2, rows]: twice the labels that are right, and the labels on both sides together."""
    return np.array([(2 * len({*a} & {*b}), len(a) + len(b)) for a, b in zip(predicted, values, strict=True)], float).T


def _of_sets(overlaps: dict[str, Values], counts: Counts) -> dict[str, Values]:
    f1 = {f"{whose}f1": counts @ right / (counts @ both).clip(1e-300) for whose, (right, both) in overlaps.items()}
    return f1 | {f"{whose}accuracy": mean(counts, right == both) for whose, (right, both) in overlaps.items()}


def _of_classes(target: Classes, gold: Any, chosen: Any, scores: Values, counts: Counts) -> dict[str, Values]:
    """ROC AUC and F1 are means over the classes that are counted; for a binary target, those of `true`."""
    classes = [1] if target.column.type == "binary" else np.union1d(gold, chosen).tolist()
    known = [own for own in classes if own < scores.shape[1] and np.isfinite(scores).all()]
    areas = [roc_auc(counts, gold == own, scores[:, own]) for own in known]
    pairs = ((1.0 * (gold == own), 1.0 * (chosen == own)) for own in classes)
    f1s = [divide(2 * counts @ (true * said), counts @ (true + said)) for true, said in pairs]
    found = {
        "accuracy": mean(counts, chosen == gold),
        "baseline_accuracy": mean(counts, gold == np.argmax(target.fit.usual)),
        "roc_auc": mean_of_defined(areas or [counts[:, 0] * np.nan]),
        "f1": np.nan_to_num(mean_of_defined(f1s)),
    }
    if target.fit.threshold is None and target.fit.threshold_for is None:
        return found
    cases = (counts @ ((gold == true) & (chosen == said)) for true, said in ((1, 1), (0, 1), (1, 0), (0, 0)))
    return found | {name: own for name, own in of_decisions(*cases).items() if name not in found}
