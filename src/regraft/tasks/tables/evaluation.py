"""Evaluates a table model: each target beside the trivial baseline, and how much each input matters."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from regraft.core.progress import log
from regraft.evaluation import plots as pictures
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, binary_metrics, divide, mean, mean_of_defined, roc_auc
from regraft.tasks.tables.columns.targets import LOOSE, Classes, Extras, Labels, Quantity, Target
from regraft.tasks.tables.columns.types import MOST_VALUES, Labelled
from regraft.tasks.tables.drift import drift
from regraft.tasks.tables.model import NO_EXTRAS, Prepared, Row, TabularModel, in_slices
from regraft.tasks.tables.reading import TIME, WEIGHT, readable

SHUFFLES = 5
MOST_CALIBRATED = 1 << 22  # Outputs.
UNSEEN_LOSS = math.log(MOST_VALUES)  # Of a class that training lacked. It is the same for every model.


class CalibratedFold(NamedTuple):
    """Some rows, and the targets as they were calibrated without them."""

    rows: list[int]
    targets: Sequence[Target]


class GroundTruth:
    """The targets of some rows. `outputs` are as `TabularModel.outputs` gives them."""

    def __init__(self, targets: Sequence[Target], rows: Sequence[Row], groups: NDArray[Any] | None = None) -> None:
        self.targets, self.rows, self.groups = targets, rows, groups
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
        self._calibrate(self.targets, outputs, np.ones(len(self.rows), bool), prior)

    def cross_fitted(self, outputs: Sequence[Any], fold_ids: NDArray[Any], prior: float) -> list[CalibratedFold]:
        """Each fold's rows, with a temperature and a threshold that the other folds chose."""
        folds = []
        for fold in np.unique(fold_ids[fold_ids >= 0]):
            targets = [target.uncalibrated() for target in self.targets]
            self._calibrate(targets, outputs, fold_ids != fold, prior)
            folds.append(CalibratedFold(np.flatnonzero(fold_ids == fold).tolist(), targets))
        return folds

    def calibrate_forecasts(self, outputs: Sequence[Any], training: Sequence[Row]) -> None:
        """With data.time, an interval is made of the errors on rows later than all in `training`, or is refused."""
        if TIME not in training[0]:
            return
        times, last_trained = np.array([row.get(TIME, -math.inf) for row in self.rows]), max(r[TIME] for r in training)
        for target, output, (gold, known) in zip(self.targets, outputs, self.encoded, strict=True):
            if target.column.type == "number":
                rows = [row for row in np.argsort(times, kind="stable") if known[row] and times[row] >= last_trained]
                target.calibrate(output[rows], gold[rows], self.weights[rows])
                errors = (output[rows] - gold[rows])[:, 0].double().numpy()
                target.fit.drift = drift(errors) if rows else "no held-out row is later than the training rows"

    def losses(self, outputs: Sequence[Any], folds: Sequence[CalibratedFold] = ()) -> list[Values]:
        """For each target, [rows]: its weighted loss, and zero where it is missing."""
        found = []
        for number, (output, (gold, known), given) in enumerate(zip(outputs, self.encoded, self.given, strict=True)):
            losses = torch.empty(len(self.rows))
            for target, rows in self._batches(number, folds):
                losses[rows] = target.held_out_losses(output[rows], gold[rows])
            found.append((self.targets[number].fit.weight * losses.where(known, UNSEEN_LOSS)).double().numpy() * given)
        return found

    def loss(self, counts: Counts, losses: list[Values]) -> Values:
        counts = counts * self._weights
        sizes = [(counts @ given).clip(1e-300) for given in self.given]
        return sum((counts @ own / size for own, size in zip(losses, sizes, strict=True)), np.zeros(len(counts)))

    def mean_loss(self, outputs: Sequence[Any]) -> float:
        return float(self.loss(np.ones((1, len(self.rows))), self.losses(outputs))[0])

    def evaluation(
        self,
        outputs: Sequence[Any],
        extras: Extras = NO_EXTRAS,
        folds: Sequence[CalibratedFold] = (),
        model_ids: NDArray[Any] | None = None,
    ) -> Evaluation:
        """`model_ids` numbers the model that gave each row's outputs, if there were several."""
        losses, (added, choices) = self.losses(outputs, folds), self._predictions(outputs, extras, folds)
        measures: list[tuple[str, list[int], Callable[[Counts], dict[str, Values]]]] = []
        drawn, facts = [], {}
        for target, output, values in zip(self.targets, outputs, self.values, strict=True):
            given = [row for row, value in enumerate(values) if value is not None]
            truth, predicted = (
                [column[row] for row in given] for column in (values, added[f"{target.name}_prediction"])
            )
            facts[f"{target.name}/count"] = len(given)
            if not given:
                continue
            if isinstance(target, Classes):
                chosen, scores = choices[target.name][given], target.probabilities(output[given]).numpy()
                places = {name: place for place, name in enumerate(dict.fromkeys([*target.names, *truth]))}
                gold = np.array([places[value] for value in truth])
                by_model = np.zeros(len(given)) if model_ids is None else model_ids[given]
                measures.append((target.name, given, partial(_of_classes, target, gold, chosen, scores, by_model)))
                drawn.append(pictures.confusion(target.name, truth, [target.names[place] for place in chosen]))
                continue
            measures.append((target.name, given, _measure(target, truth, predicted, extras)))
            if target.column.type == "number":
                drawn.append(pictures.scatter(target.name, "true", "predicted", zip(truth, predicted, strict=True)))
        faults = np.sum(losses, 0).tolist()

        def measure(counts: Counts) -> dict[str, Values]:
            weighted = counts * self._weights
            each = {f"{name}/{m}": v for name, given, own in measures for m, v in own(weighted[:, given]).items()}
            return {"loss": self.loss(counts, losses), **each}

        def results(row: int) -> dict[str, Any]:
            return {name: column[row] for name, column in added.items()} | {"loss": faults[row]}

        def inputs(row: int) -> dict[str, Any]:
            return readable(self.rows[row])

        return Evaluation(len(self.rows), measure, inputs, results, faults, drawn, facts, groups=self.groups)

    def _calibrate(self, targets: Sequence[Target], outputs: Sequence[Any], among: NDArray[Any], prior: float) -> None:
        for target, output, (gold, known) in zip(targets, outputs, self.encoded, strict=True):
            rows = np.flatnonzero(known.numpy() & among).tolist()
            rows = rows[:: len(rows) * target.width // MOST_CALIBRATED + 1]
            target.calibrate(output[rows], gold[rows], self.weights[rows], prior)

    def _batches(self, number: int, folds: Sequence[CalibratedFold]) -> Iterator[tuple[Target, list[int]]]:
        for rows, targets in folds or [CalibratedFold(list(range(len(self.rows))), self.targets)]:
            yield from ((targets[number], rows[batch]) for batch in in_slices(len(rows)))

    def _predictions(
        self, outputs: Sequence[Any], extras: Extras, folds: Sequence[CalibratedFold]
    ) -> tuple[dict[str, list[Any]], dict[str, NDArray[Any]]]:
        """The columns that `predict` adds; and for each target with classes, the place of each row's choice."""
        added: dict[str, list[Any]] = defaultdict(lambda: [None] * len(self.rows))
        choices: dict[str, NDArray[Any]] = defaultdict(lambda: np.zeros(len(self.rows), int))
        for number, output in enumerate(outputs):
            for target, rows in self._batches(number, folds):
                for ending, values in target.predict(batch := output[rows], extras).items():
                    column = added[f"{target.name}_{ending}"]
                    for row, value in zip(rows, values, strict=True):
                        column[row] = value
                if isinstance(target, Classes):
                    choices[target.name][rows] = target.choices(batch).numpy()
        return added, choices


def importance(model: TabularModel, prepared: Prepared, gold: GroundTruth) -> dict[str, float]:
    """How much the loss rises when one input's cells are shuffled among the rows. Each cell is encoded once."""
    with model.inference():
        folds = [] if model.ensemble else list(model.encode_all(prepared))
        vectors = {name: torch.cat([part[name] for part in folds]) for name in prepared.features if folds}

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
    target: Target, values: list[Any], predicted: list[Any], extras: Extras
) -> Callable[[Counts], dict[str, Values]]:
    if isinstance(target, Quantity):
        ours, truth = (np.array(own, np.float64).reshape(len(values), -1) for own in (predicted, values))
        margin = target.margin(extras.interval) if extras.interval and target.column.type == "number" else None
        return partial(_of_numbers, ours, np.array(target.column.mean), truth, margin)
    assert isinstance(target, Labels)
    usual = {name for name, share in zip(target.column.labels, target.fit.usual, strict=True) if share > 0.5}
    return partial(_of_sets, {"": _overlaps(predicted, values), "baseline_": _overlaps([usual] * len(values), values)})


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


def _roc_auc_by_model(counts: Counts, positive: Any, scores: Values, model_ids: Any) -> Values:
    """Ranks only pairs of rows that one model scored. Each fold's model leans against its own rows' classes."""
    areas, pairs = np.zeros(len(counts)), np.zeros(len(counts))
    for rows in (model_ids == model for model in np.unique(model_ids)):
        count = (counts @ (rows & positive)) * (counts @ (rows & ~positive))
        areas += np.nan_to_num(roc_auc(counts[:, rows], positive[rows], scores[rows])) * count
        pairs += count
    return divide(areas, pairs)


def _of_classes(
    target: Classes, gold: Any, chosen: Any, scores: Values, model_ids: Any, counts: Counts
) -> dict[str, Values]:
    """ROC AUC and F1 are means over the classes that are counted; for a binary target, those of `true`."""
    classes = [1] if target.column.type == "binary" else np.union1d(gold, chosen).tolist()
    known = [own for own in classes if own < scores.shape[1] and np.isfinite(scores).all()]
    areas = [_roc_auc_by_model(counts, gold == place, scores[:, place], model_ids) for place in known]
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
    return found | {name: own for name, own in binary_metrics(*cases).items() if name not in found}
