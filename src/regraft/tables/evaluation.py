"""Evaluates a table model: each target beside the trivial baseline, and how much each input matters."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.metrics import portrait
from regraft.tables.columns.targets import Classes, Labels, Quantity, Target
from regraft.tables.model import ROWS_AT_ONCE, Prepared, Row, TabularModel
from regraft.training.task import Metrics

SHUFFLES = 5


class Gold:
    """The targets of some rows."""

    def __init__(self, targets: Sequence[Target], rows: Sequence[Row]) -> None:
        self.targets, self.size = targets, len(rows)
        self.values = [[row[target.name] for row in rows] for target in targets]
        self.encoded = [target.encode(values) for target, values in zip(targets, self.values, strict=True)]

    def calibrate(self, outputs: Sequence[Tensor]) -> None:
        for target, own, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True):
            target.calibrate(own[known], gold[known])

    def loss(self, outputs: Sequence[Tensor]) -> float:
        return sum(
            target.objective.weight * float(target.held_out_losses(own[known], gold[known]).mean())
            for target, own, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True)
            if known.any()
        )

    def metrics(self, outputs: Sequence[Tensor]) -> Metrics:
        found: Metrics = {"loss": self.loss(outputs)}
        for target, own, values in zip(self.targets, outputs, self.values, strict=True):
            given = [value for value in values if value is not None]
            figures = _measure(target, own[[value is not None for value in values]], given) if given else {}
            found |= {f"{target.name}/{name}": value for name, value in (figures | {"count": len(given)}).items()}
        return found | {"count": self.size}

    def portray(self, outputs: Sequence[Tensor], rows: Sequence[Row]) -> tuple[list[Any], list[Any]]:
        """A picture for each target that suits one, and the rows of greatest loss."""
        pictures, faults, said = [], torch.zeros(self.size), {}
        for target, own, values, (gold, known) in zip(self.targets, outputs, self.values, self.encoded, strict=True):
            faults += target.objective.weight * target.held_out_losses(own, gold) * known
            said[f"predicted {target.name}"] = predicted = (
                [target.names[place] for place in target.choices(own).tolist()]
                if isinstance(target, Classes)
                else target.predict(own)["prediction"]
            )
            pairs = [pair for pair in zip(values, predicted, strict=True) if pair[0] is not None]
            if isinstance(target, Classes):
                pictures.append(portrait.confusion(target.name, [true for true, _ in pairs], [own for _, own in pairs]))
            elif target.column.type == "number":
                pictures.append(portrait.scatter(target.name, "true", "predicted", pairs))
        return pictures, portrait.worst(
            faults.numpy(),
            lambda i: {**{name: own[i] for name, own in said.items()}, **dict(reversed(list(rows[i].items())))},
        )


def importance(model: TabularModel, prepared: Prepared, gold: Gold) -> Metrics:
    """How much the loss rises when one input's cells are shuffled among the rows. Each cell is encoded once."""
    with model.inference():
        parts = list(model.encode_all(prepared))
        vectors = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        def loss(shuffled: dict[str, Tensor]) -> float:
            whole = vectors | shuffled
            starts = range(0, prepared.size, ROWS_AT_ONCE)
            outputs = [model({name: own[i : i + ROWS_AT_ONCE] for name, own in whole.items()}) for i in starts]
            return gold.loss([torch.cat(own).cpu() for own in zip(*outputs, strict=True)])

        orders = [np.random.default_rng(seed).permutation(prepared.size) for seed in range(SHUFFLES)]
        plain = loss({})
        rises = {name: fmean(loss({name: own[order]}) for order in orders) - plain for name, own in vectors.items()}
    return {f"importance/{name}": rises[name] for name in sorted(rises, key=rises.__getitem__, reverse=True)}


def _measure(target: Target, outputs: Tensor, values: list[Any]) -> Metrics:
    from sklearn import metrics

    if isinstance(target, Quantity):
        truth = np.array(values, np.float64).reshape(len(values), -1)
        errors = target.column.restored(outputs.numpy()) - truth
        return {
            "rmse": float(np.sqrt(np.square(errors).mean())),
            "baseline_rmse": float(np.sqrt(np.square(truth - target.column.mean).mean())),
            "mae": float(np.abs(errors).mean()),
            "r2": float(1 - np.square(errors).mean() / truth.var(0).mean()) if truth.var(0).any() else None,
        }
    if isinstance(target, Labels):
        usual = {name for name, share in zip(target.column.labels, target.objective.usual, strict=True) if share > 0.5}
        predicted = list(map(set, target.predict(outputs)["prediction"]))
        return {
            "f1": _set_f1(predicted, values),
            "baseline_f1": _set_f1([usual] * len(values), values),
            "accuracy": fmean(found == set(value) for found, value in zip(predicted, values, strict=True)),
            "baseline_accuracy": fmean(usual == set(value) for value in values),
        }
    assert isinstance(target, Classes)
    places, known = target.encode(values)
    gold, chosen = torch.where(known, places, -1).numpy(), target.choices(outputs).numpy()
    scores = target.probabilities(outputs.double()).numpy()
    areas = [metrics.roc_auc_score(gold == c, scores[:, c]) for c in np.unique(gold[gold >= 0]) if (gold != c).any()]
    scored = [1] if target.column.type == "binary" else np.union1d(gold, chosen)
    return {
        "accuracy": float((chosen == gold).mean()),
        "baseline_accuracy": float((gold == np.argmax(target.objective.usual)).mean()),
        "roc_auc": fmean(areas) if areas and np.isfinite(scores).all() else None,
        "f1": float(metrics.f1_score(gold, chosen, labels=scored, average="macro", zero_division=0)),
    }


def _set_f1(predicted: list[set[str]], values: list[list[str]]) -> float:
    right = sum(len(found.intersection(value)) for found, value in zip(predicted, values, strict=True))
    return 2 * right / (sum(map(len, predicted)) + sum(map(len, values)) or 1)
