"""Compares a table model's outputs with the true targets: losses, calibration, metrics and permutation importance."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from regraft.core.progress import log
from regraft.evaluation import plots
from regraft.evaluation.calibration import WEAK_PRIOR
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values
from regraft.tasks.tables import metrics
from regraft.tasks.tables.columns import intervals
from regraft.tasks.tables.columns.targets import ClassTarget, Extras, NumberTarget, NumericTarget, SetTarget, Target
from regraft.tasks.tables.columns.types import MAX_VALUES, Column, Labelled, Row, labels_in
from regraft.tasks.tables.explanation import explanation_plots
from regraft.tasks.tables.model import NO_EXTRAS, PreparedRows, TabularModel, batch_slices, interval_columns
from regraft.tasks.tables.reading import TIME, WEIGHT, display_row

SHUFFLES = 5
EXPLAINED_CELLS, EXPLAINED_ROWS = 800, (4, 60)  # In a report.
MAX_CALIBRATION_CELLS = 1 << 22  # Rows times width. Above this, calibration uses a subsample.
UNSEEN_LOSS = math.log(MAX_VALUES)  # The loss for a class not seen in training, the same for every model.


class CalibratedFold(NamedTuple):
    """A fold's row indices, and the targets as calibrated on the other folds."""

    rows: list[int]
    targets: Sequence[Target]


class GroundTruth:
    """The targets of some rows. `outputs` are as `TabularModel.outputs` gives them."""

    def __init__(self, targets: Sequence[Target], rows: Sequence[Row], groups: NDArray[Any] | None = None) -> None:
        self.targets, self.rows, self.groups = targets, rows, groups
        self.values = [[row[target.name] for row in rows] for target in targets]
        self.encoded = [target.encode(values) for target, values in zip(targets, self.values, strict=True)]
        self.present = [np.array([value is not None for value in values]) for values in self.values]
        self._weights = np.array([row.get(WEIGHT, 1.0) for row in rows])
        self.weights = torch.from_numpy(self._weights / self._weights.mean()).float()

    def warn_of_unseen_classes(self) -> None:
        for target, values in zip(self.targets, self.values, strict=True):
            if isinstance(column := target.column, Labelled):
                names = chain.from_iterable(map(labels_in, values))
                if unseen := Counter(name for name in names if name not in column.label_ids):
                    listing = ", ".join(f"{name!r} ({count})" for name, count in unseen.most_common())
                    log.warning("Training never saw these of %r, so they count as wrong: %.300s.", column.name, listing)

    def calibrate(self, outputs: Sequence[Any], prior: float = WEAK_PRIOR) -> None:
        self._calibrate(self.targets, outputs, np.ones(len(self.rows), bool), prior)

    def cross_fitted(self, outputs: Sequence[Any], fold_ids: NDArray[Any], prior: float) -> list[CalibratedFold]:
        """Each fold's rows, with a temperature and a threshold that the other folds chose."""
        folds = []
        for fold in np.unique(fold_ids[fold_ids >= 0]):
            targets = [target.uncalibrated() for target in self.targets]
            self._calibrate(targets, outputs, fold_ids != fold, prior)
            folds.append(CalibratedFold(np.flatnonzero(fold_ids == fold).tolist(), targets))
        return folds

    def fit_intervals(
        self,
        inputs: Sequence[Column],
        outputs: Sequence[Any],
        training: Sequence[Row],
        trained: tuple[Sequence[Row], Sequence[Any]] | None = None,
    ) -> None:
        """With data.time, only rows from the end of `training` on are used, and they are checked for drift.

        `trained` are some training rows and their outputs, which shape the intervals if they outnumber these.
        """
        order, is_forecast = np.arange(len(self.rows)), TIME in training[0]
        if is_forecast:
            times = np.array([row.get(TIME, -math.inf) for row in self.rows])
            order = np.argsort(times, kind="stable")
            order = order[times[order] >= max(row[TIME] for row in training)]
        for index, target in enumerate(self.targets):
            if isinstance(target, NumberTarget):
                rows = order[self.present[index][order]]
                rows = rows[sample_indices(len(rows), intervals.MAX_ROWS)]
                held_out = target.sample([self.rows[row] for row in rows], outputs[index][rows])
                target.fit_intervals(inputs, held_out, trained and target.sample(trained[0], trained[1][index]))
                if is_forecast:
                    none_later = "no held-out row is later than the training rows"
                    target.fit.drift = metrics.drift(held_out.predicted - held_out.truth) if len(rows) else none_later

    def losses(self, outputs: Sequence[Any], folds: Sequence[CalibratedFold] = ()) -> list[Values]:
        """For each target, each row's weighted loss, or zero where the target is missing."""
        by_target = []
        for index, (output, (labels, known)) in enumerate(zip(outputs, self.encoded, strict=True)):
            losses = torch.empty(len(self.rows))
            for target, rows in self._batches(index, folds):
                losses[rows] = target.held_out_losses(output[rows], labels[rows])
            losses = self.targets[index].fit.weight * losses.where(known, UNSEEN_LOSS)
            by_target.append(losses.double().numpy() * self.present[index])
        return by_target

    def loss(self, counts: Counts, losses: list[Values]) -> Values:
        counts = counts * self._weights
        pairs = zip(losses, self.present, strict=True)
        return sum((counts @ loss / (counts @ present).clip(1e-300) for loss, present in pairs), np.zeros(len(counts)))

    def mean_loss(self, outputs: Sequence[Any]) -> float:
        return float(self.loss(np.ones((1, len(self.rows))), self.losses(outputs))[0])

    def evaluation(
        self,
        outputs: Sequence[Any],
        extras: Extras = NO_EXTRAS,
        folds: Sequence[CalibratedFold] = (),
        model_ids: NDArray[Any] | None = None,
        input_columns: Sequence[Column] = (),
    ) -> Evaluation:
        """`model_ids` says which model gave each row's outputs, if there were several. Intervals read the inputs."""
        losses, (columns, choices) = self.losses(outputs, folds), self._predictions(outputs, extras, folds)
        for target in self.targets:
            columns |= interval_columns(target, input_columns, self.rows, columns, extras.interval)
        measures: list[tuple[str, list[int], Callable[[Counts], dict[str, Values]]]] = []
        figures, sizes = [], {}
        for target, output, values in zip(self.targets, outputs, self.values, strict=True):
            name, rows = target.name, [row for row, value in enumerate(values) if value is not None]
            sizes[f"{name}/count"] = len(rows)
            if not rows:
                continue
            truth, predicted = ([column[row] for row in rows] for column in (values, columns[f"{name}_prediction"]))
            if isinstance(target, ClassTarget):
                chosen, scores = choices[name][rows], target.probabilities(output[rows]).numpy()
                ids = {label: index for index, label in enumerate(dict.fromkeys([*target.names, *truth]))}
                labels = np.array([ids[value] for value in truth])
                row_models = np.zeros(len(rows)) if model_ids is None else model_ids[rows]
                confidences = np.array(columns[f"{name}_probability"])[rows]
                measure = partial(
                    metrics.classification_metrics, target, labels, chosen, scores, confidences, row_models
                )
                figures.append(plots.confusion(name, truth, [target.names[index] for index in chosen]))
            elif isinstance(target, NumericTarget):
                y_pred, y_true = (np.array(side, np.float64).reshape(len(rows), -1) for side in (predicted, truth))
                has_interval = extras.interval and isinstance(target, NumberTarget)
                ends = np.c_[columns[f"{name}_low"], columns[f"{name}_high"]][rows] if has_interval else None
                measure = partial(metrics.regression_metrics, y_pred, y_true, np.array(target.column.mean), ends)
                if target.column.type == "number":
                    figures.append(plots.scatter(name, "true", "predicted", zip(truth, predicted, strict=True)))
            else:
                assert isinstance(target, SetTarget)
                majority = list(compress(target.column.labels, np.array(target.fit.usual) > 0.5))
                overlaps, baseline = (metrics.set_overlaps(sets, truth) for sets in (predicted, [majority] * len(rows)))
                probabilities = [columns[f"{name}_probability"][row] for row in rows]
                confidences = metrics.set_confidences(predicted, probabilities, truth)
                measure = partial(metrics.set_metrics, overlaps, baseline, confidences)
            measures.append((name, rows, measure))
        row_losses = np.sum(losses, 0).tolist()

        def measure_all(counts: Counts) -> dict[str, Values]:
            measured, weighted = {"loss": self.loss(counts, losses)}, counts * self._weights
            for name, rows, measure in measures:
                measured |= {f"{name}/{metric}": values for metric, values in measure(weighted[:, rows]).items()}
            return measured

        def results(row: int) -> dict[str, Any]:
            return {name: column[row] for name, column in columns.items()} | {"loss": row_losses[row]}

        def inputs(row: int) -> dict[str, Any]:
            return display_row(self.rows[row])

        return Evaluation(len(self.rows), measure_all, inputs, results, row_losses, figures, sizes, groups=self.groups)

    def _calibrate(self, targets: Sequence[Target], outputs: Sequence[Any], mask: NDArray[Any], prior: float) -> None:
        for target, output, (labels, known) in zip(targets, outputs, self.encoded, strict=True):
            rows = np.flatnonzero(known.numpy() & mask).tolist()
            rows = rows[:: len(rows) * target.width // MAX_CALIBRATION_CELLS + 1]
            target.calibrate(output[rows], labels[rows], self.weights[rows], prior)

    def _batches(self, index: int, folds: Sequence[CalibratedFold]) -> Iterator[tuple[Target, list[int]]]:
        for rows, targets in folds or [CalibratedFold(list(range(len(self.rows))), self.targets)]:
            yield from ((targets[index], rows[batch]) for batch in batch_slices(len(rows)))

    def _predictions(
        self, outputs: Sequence[Any], extras: Extras, folds: Sequence[CalibratedFold]
    ) -> tuple[dict[str, list[Any]], dict[str, NDArray[Any]]]:
        """The columns that `predict` adds; and for each target with classes, the index of each row's choice."""
        columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(self.rows))
        choices: dict[str, NDArray[Any]] = defaultdict(lambda: np.zeros(len(self.rows), int))
        for index, output in enumerate(outputs):
            for target, rows in self._batches(index, folds):
                for suffix, values in target.predict(batch := output[rows], extras).items():
                    column = columns[f"{target.name}_{suffix}"]
                    for row, value in zip(rows, values, strict=True):
                        column[row] = value
                if isinstance(target, ClassTarget):
                    choices[target.name][rows] = target.choices(batch).numpy()
        return columns, choices


def sample_indices(size: int, count: int) -> list[int]:
    """A fixed random choice of at most `count` indices below `size`, in order."""
    return sorted(np.random.default_rng(0).permutation(size)[:count].tolist())


def report_plots(model: TabularModel, rows: Sequence[Row]) -> list[plots.Plot]:
    """The contributions to the predictions for some of the rows."""
    count = int(np.clip(EXPLAINED_CELLS // len(model.schema.inputs), *EXPLAINED_ROWS))
    prepared = model.prepare([rows[row] for row in sample_indices(len(rows), count)], cached=True)
    return explanation_plots(model.schema, model.explain(prepared, model.outputs(prepared)))


def importance(model: TabularModel, prepared: PreparedRows, truth: GroundTruth) -> dict[str, float]:
    """How much the loss rises when one input's cells are shuffled among the rows. Each cell is encoded once."""
    with model.inference():
        batches = [] if model.ensemble else list(model.encode_all(prepared))
        vectors = {name: torch.cat([batch[name] for batch in batches]) for name in prepared.features if batches}

        def loss(name: str, order: list[int]) -> float:
            if model.ensemble:
                features = prepared.features | {name: prepared.features[name].take(order)}
                return truth.mean_loss(model.outputs(prepared._replace(features=features)))
            shuffled = vectors | {name: vectors[name][order]}
            slices = ({key: tensor[rows] for key, tensor in shuffled.items()} for rows in batch_slices(len(order)))
            return truth.mean_loss(model.decode(slices))

        orders = [np.random.default_rng(seed).permutation(prepared.size).tolist() for seed in range(SHUFFLES)]
        unshuffled = loss(next(iter(prepared.features)), list(range(prepared.size)))
        deltas = {name: fmean(loss(name, order) for order in orders) - unshuffled for name in prepared.features}
    return {f"importance/{name}": deltas[name] for name in sorted(deltas, key=deltas.__getitem__, reverse=True)}
