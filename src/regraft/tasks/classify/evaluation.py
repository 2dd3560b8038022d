"""Evaluates a classifier on labelled rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from scipy import sparse, special

from regraft.core.errors import DataError
from regraft.core.progress import log
from regraft.data.label_set import MULTI_LABEL, REGRESSION, LabelSet
from regraft.data.shapes.reader import Examples
from regraft.data.store import tracked_chunks
from regraft.evaluation import plots
from regraft.evaluation.calibration import calibration_error
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, divide, mean, mean_of_defined, pearson, roc_auc, spearman
from regraft.models.classifiers.classifier import Classifier
from regraft.models.model import Floats

# The metrics, each row's part in one of them, each row's error, and a plot.
Scored = tuple[Callable[[Counts], dict[str, Values]], dict[str, Any], Any, plots.Plot]


def check_labels(label_set: LabelSet, data: Examples) -> None:
    """Warn of labels that the model cannot predict, and refuse rows that have no others."""
    if label_set.problem_type == REGRESSION:
        label_set.targets(data)
        return
    labels = [pair for row in data for pair in zip(label_set.labels_of(row), label_set.indices(row), strict=True)]
    if unknown := Counter(str(label) for label, index in labels if index < 0):
        names = f"{', '.join(unknown):.200}"
        if unknown.total() == len(labels):
            raise DataError(f"The labels ({names}) are none of the model's: {', '.join(label_set.names):.200}.")
        log.warning("%d labels are not among the model's classes, and count as errors: %s.", unknown.total(), names)


def evaluate_classifier(model: Classifier, data: Examples) -> Evaluation:
    chunks = tracked_chunks("Evaluating", data, len(data), 256)
    logits = np.concatenate([model.logits([row.input for row in chunk]) for chunk in chunks])
    score = {REGRESSION: _score_numbers, MULTI_LABEL: _score_labels}.get(model.label_set.problem_type, _score_classes)
    measure, by_row, errors, plot = score(model, data, logits)
    columns = model.to_columns(logits) | {name: values.tolist() for name, values in by_row.items()}

    def inputs(index: int) -> Mapping[str, Any]:
        return {**data[index].input_cells, "label": data[index].label}

    def results(index: int) -> Mapping[str, Any]:
        return {name: column[index] for name, column in columns.items()}

    return Evaluation(len(data), measure, inputs, results, errors.tolist(), [plot])


def _score_numbers(model: Classifier, data: Examples, logits: Floats) -> Scored:
    predicted, gold = logits[:, 0].astype(float), model.label_set.targets(data)
    errors = np.abs(predicted - gold)

    def measure(counts: Counts) -> dict[str, Values]:
        sizes = {"rmse": np.sqrt(mean(counts, errors**2)), "mae": mean(counts, errors)}
        return sizes | {"pearson": pearson(counts, predicted, gold), "spearman": spearman(counts, predicted, gold)}

    points = zip(gold, predicted, strict=True)
    return (
        measure,
        {"mae": errors},
        errors,
        plots.scatter("The prediction against the label", "label", "prediction", points),
    )


def _score_classes(model: Classifier, data: Examples, logits: Floats) -> Scored:
    gold, predicted, rows = model.label_set.targets(data), logits.argmax(1), np.arange(len(data))
    logprobs = special.log_softmax(logits.astype(float), 1)
    losses, is_right = -logprobs[rows, gold], predicted == gold
    known_losses = [loss if label >= 0 else None for loss, label in zip(losses.tolist(), gold, strict=True)]
    # The labels that the model lacks make one more class.
    is_gold, is_chosen = (labels[:, None] == np.arange(-1, logits.shape[1]) for labels in (gold, predicted))
    macro_f1 = _macro_f1(is_gold, is_chosen)

    def measure(counts: Counts) -> dict[str, Values]:
        metrics = {"accuracy": mean(counts, is_right), "macro_f1": macro_f1(counts)}
        if logits.shape[1] == 2:
            metrics["roc_auc"] = roc_auc(counts, gold == 1, logits[:, 1] - logits[:, 0])
        error = calibration_error(counts, np.exp(logprobs.max(1)), is_right)
        return metrics | {"loss": mean(counts, known_losses), "calibration_error": error}

    names = model.label_set.names
    gold_names = [names[label] if label >= 0 else str(data[row].label) for row, label in enumerate(gold)]
    plot = _most_confused(zip(gold_names, (names[label] for label in predicted), strict=True))
    return measure, {"accuracy": 1 * is_right}, np.where(gold >= 0, losses, -logprobs.min(1)), plot


def _score_labels(model: Classifier, data: Examples, logits: Floats) -> Scored:
    is_gold, probabilities = model.label_set.targets(data), model.to_probabilities(logits)
    is_chosen, num_unknown = model.is_chosen(probabilities), [model.label_set.indices(row).count(-1) for row in data]
    hits, num_chosen, num_gold = (is_gold & is_chosen).sum(1), is_chosen.sum(1), is_gold.sum(1) + num_unknown
    is_right = 2 * hits == num_chosen + num_gold
    losses = (np.logaddexp(0, logits) - logits * is_gold).sum(1)
    macro_f1, (rows, labels) = _macro_f1(is_gold, is_chosen), is_chosen.nonzero()

    def measure(counts: Counts) -> dict[str, Values]:
        return {
            "f1": divide(2 * counts @ hits, counts @ (num_chosen + num_gold)),
            "precision": divide(counts @ hits, counts @ num_chosen),
            "recall": divide(counts @ hits, counts @ num_gold),
            "macro_f1": macro_f1(counts),
            "accuracy": mean(counts, is_right),
            "loss": mean(counts, losses),
            "calibration_error": calibration_error(counts[:, rows], probabilities[rows, labels], is_gold[rows, labels]),
        }

    # A label that was missed is set against each that was wrongly chosen in its row.
    names, pairs = np.array(model.label_set.names), list[tuple[str, str]]()
    for gold, chosen in zip(is_gold, is_chosen, strict=True):
        missed, extra = (names[mask].tolist() or ["(none)"] for mask in (gold & ~chosen, chosen & ~gold))
        pairs += [(name, name) for name in names[gold & chosen].tolist()]
        pairs += [(first, second) for first in missed for second in extra if first != second]
    return measure, {"accuracy": 1 * is_right}, losses, _most_confused(pairs)


def _macro_f1(is_gold: Any, is_chosen: Any) -> Callable[[Counts], Values]:
    """The mean F1 of the classes that are true or predicted of some row. Both arrays are [rows, classes]."""
    hits, gold, chosen = (sparse.csr_array(mask).astype(float) for mask in (is_gold & is_chosen, is_gold, is_chosen))
    return lambda counts: mean_of_defined(divide(2 * (counts @ hits), counts @ (gold + chosen)).T)


def _most_confused(gold_and_predicted: Iterable[tuple[str, str]]) -> plots.Plot:
    """The confusion matrix of the classes of the commonest mistakes."""
    pairs = Counter(gold_and_predicted)
    ranked = sorted(pairs, key=lambda pair: (pair[0] == pair[1], -pairs[pair]))
    labels = list(dict.fromkeys(name for pair in ranked for name in pair))[: plots.MAX_CLASSES]
    counts = [[pairs[true, guess] for guess in labels] for true in labels]
    return {"title": "The classes that are most confused", "labels": labels, "counts": counts}
