"""Evaluates a table model: each target beside the trivial baseline, and how much each input matters."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.evaluation import pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, mean, roc_auc
from regraft.tables.columns.targets import Classes, Labels, Quantity, Target
from regraft.tables.model import ROWS_AT_ONCE, Prepared, Row, TabularModel

SHUFFLES = 5


class Gold:
    """The targets of some rows."""

    def __init__(self, targets: Sequence[Target], rows: Sequence[Row]) -> None:
        self.targets, self.rows = targets, rows
        self.values = [[row[target.name] for row in rows] for target in targets]
        self.encoded = [target.encode(values) for target, values in zip(targets, self.values, strict=True)]

    def calibrate(self, outputs: Sequence[Tensor]) -> None:
        for target, own, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True):
            target.calibrate(own[known], gold[known])

    def losses(self, outputs: Sequence[Tensor]) -> list[Values]:
        """For each target, [rows]: its weighted loss, and zero where it is not known."""
        return [
            (target.fit.weight * target.held_out_losses(own, gold) * known).double().numpy()
            for target, own, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True)
        ]

    def loss(self, counts: Counts, losses: list[Values]) -> Values:
        sizes = [(counts @ known.numpy()).clip(1) for _, known in self.encoded]
        return sum((counts @ own / size for own, size in zip(losses, sizes, strict=True)), np.zeros(len(counts)))

    def evaluation(self, outputs: Sequence[Tensor]) -> Evaluation:
        losses, measures, added, drawn, facts = self.losses(outputs), [], dict[str, Any](), [], {}
        for target, own, values in zip(self.targets, outputs, self.values, strict=True):
            given = [row for row, value in enumerate(values) if value is not None]
            truth, predicted = [values[row] for row in given], target.predict(own)
            added |= {f"{target.name}_{ending}": column for ending, column in predicted.items()}
            facts[f"{target.name}/count"] = len(given)
            measures += [(target.name, given, _measure(target, own[given], truth))] if given else []
            if isinstance(target, Classes):
                chosen = [target.names[place] for place in target.choices(own[given]).tolist()]
                drawn.append(pictures.confusion(target.name, truth, chosen))
            elif target.column.type == "number":
                points = ((values[row], predicted["prediction"][row]) for row in given)
                drawn.append(pictures.scatter(target.name, "true", "predicted", points))
        faults = np.sum(losses, 0).tolist()

        def measure(counts: Counts) -> dict[str, Values]:
            each = {f"{name}/{m}": v for name, given, own in measures for m, v in own(counts[:, given]).items()}
            return {"loss": self.loss(counts, losses), **each}

        def results(row: int) -> dict[str, Any]:
            return {name: column[row] for name, column in added.items()} | {"loss": faults[row]}

        return Evaluation(len(self.rows), measure, self.rows.__getitem__, results, faults, drawn, facts)


def importance(model: TabularModel, prepared: Prepared, gold: Gold) -> dict[str, float]:
    """How much the loss rises when one input's cells are shuffled among the rows. Each cell is encoded once."""
    with model.inference():
        parts = list(model.encode_all(prepared))
        vectors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        def loss(shuffled: dict[str, Tensor]) -> float:
            whole = vectors | shuffled
            starts = range(0, prepared.size, ROWS_AT_ONCE)
            outputs = [model({name: own[i : i + ROWS_AT_ONCE] for name, own in whole.items()}) for i in starts]
            losses = gold.losses([torch.cat(own).cpu() for own in zip(*outputs, strict=True)])
            return float(gold.loss(np.ones((1, prepared.size)), losses)[0])

        orders = [np.random.default_rng(seed).permutation(prepared.size) for seed in range(SHUFFLES)]
        plain = loss({})
        rises = {name: fmean(loss({name: own[order]}) for order in orders) - plain for name, own in vectors.items()}
    return {f"importance/{name}": rises[name] for name in sorted(rises, key=rises.__getitem__, reverse=True)}


def _measure(target: Target, outputs: Tensor, values: list[Any]) -> Callable[[Counts], dict[str, Values]]:
    if isinstance(target, Quantity):
        truth = np.array(values, np.float64).reshape(len(values), -1)
        return partial(_of_numbers, target.column.restored(outputs.numpy()), np.array(target.column.mean), truth)
    if isinstance(target, Labels):
        usual = {name for name, share in zip(target.column.labels, target.fit.usual, strict=True) if share > 0.5}
        ours, trivial = target.predict(outputs)["prediction"], [usual] * len(values)
        return partial(_of_sets, {"": _overlaps(ours, values), "baseline_": _overlaps(trivial, values)})
    assert isinstance(target, Classes)
    places, known = target.encode(values)
    gold, scores = torch.where(known, places, -1).numpy(), target.probabilities(outputs.double()).numpy()
    return partial(_of_classes, target, gold, target.choices(outputs).numpy(), scores)


def _of_numbers(predicted: Values, usual: Values, truth: Values, counts: Counts) -> dict[str, Values]:
    """`predicted` and `truth` are [rows, numbers]."""
    squared, centred = mean(counts, np.square(predicted - truth).mean(1)), truth - truth[0]
    centre = divide(counts @ centred, counts.sum(1, keepdims=True))
    variance = mean(counts, np.square(centred).mean(1)) - np.square(centre).mean(1)
    return {
        "rmse": np.sqrt(squared),
        "baseline_rmse": np.sqrt(mean(counts, np.square(truth - usual).mean(1))),
        "mae": mean(counts, np.abs(predicted - truth).mean(1)),
        "r2": 1 - divide(squared, variance),
    }


def _overlaps(predicted: Sequence[Any], values: list[list[str]]) -> Values:
    """[2, rows]: twice the labels that are right, and the labels on both sides together."""
    return np.array([(2 * len({*a} & {*b}), len(a) + len(b)) for a, b in zip(predicted, values, strict=True)], float).T


def _of_sets(overlaps: dict[str, Values], counts: Counts) -> dict[str, Values]:
    f1 = {f"{whose}f1": counts @ right / (counts @ both).clip(1) for whose, (right, both) in overlaps.items()}
    return f1 | {f"{whose}accuracy": mean(counts, right == both) for whose, (right, both) in overlaps.items()}


def _of_classes(target: Classes, gold: Any, chosen: Any, scores: Values, counts: Counts) -> dict[str, Values]:
    """ROC AUC and F1 are means over the classes that are counted; for a binary target, those of `true`."""
    classes = [1] if target.column.type == "binary" else np.union1d(gold, chosen).tolist()
    areas = [roc_auc(counts, gold == c, scores[:, c]) for c in classes if c >= 0 and np.isfinite(scores).all()]
    pairs = ((1.0 * (gold == c), 1.0 * (chosen == c)) for c in classes)
    f1s = [divide(2 * counts @ (true * said), counts @ (true + said)) for true, said in pairs]
    area, f1 = (divide(np.nansum(own, 0), np.isfinite(own).sum(0)) for own in (areas or [counts[:, 0] * np.nan], f1s))
    return {
        "accuracy": mean(counts, chosen == gold),
        "baseline_accuracy": mean(counts, gold == np.argmax(target.fit.usual)),
        "roc_auc": area,
        "f1": np.nan_to_num(f1),
    }
