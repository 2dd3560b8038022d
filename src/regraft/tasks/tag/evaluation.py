"""Evaluates a tagger. As in seqeval, an entity is right only if its label and both its ends are."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from regraft.core.progress import log
from regraft.data.shapes.entities import Span
from regraft.data.shapes.reader import Examples
from regraft.data.store import text_hash, tracked_chunks
from regraft.evaluation.plots import MAX_TEXT_LENGTH, confusion, marked_text
from regraft.evaluation.result import Evaluation
from regraft.evaluation.statistics import Counts, Values, binary_metrics, mean
from regraft.models.tagger import CHUNK_SIZE, Tagger

NOTHING, OTHER_ENDS = "(none)", "(other ends)"


def warn_of_unknown_labels(model: Tagger, data: Examples) -> None:
    if unknown := {span.label for row in data for span in row.spans} - model.scheme.labels:
        names = (", ".join(sorted(labels)) for labels in (unknown, model.scheme.labels))
        log.warning("The model never gives %.200s, so those entities count as missed. Its labels are: %.200s.", *names)


def evaluate_tagger(model: Tagger, data: Examples, by_label: bool = False) -> Evaluation:
    """With `by_label`, each of the data's labels also gets an F1 of its own."""
    chunks = tracked_chunks("Evaluating", data, len(data), CHUNK_SIZE)
    entities = [found for chunk in chunks for found in model.find_entities(chunk)]
    gold = [row.spans for row in data]
    predicted = [[Span(entity["start"], entity["end"], entity["label"]) for entity in found] for found in entities]
    # For each text: its right, its spurious and its missed entities.
    outcomes = [(p & g, p - g, g - p) for g, p in zip(map(set, gold), map(set, predicted), strict=True)]
    totals = np.array([list(map(len, outcome)) for outcome in outcomes])
    errors = totals[:, 1:].sum(1)
    by_labels = [[Counter(span.label for span in spans) for spans in outcome] for outcome in outcomes]
    labels = sorted({span.label for spans in gold for span in spans}) if by_label else []
    label_totals = {label: np.array([[count[label] for count in row] for row in by_labels]) for label in labels}

    def measure(counts: Counts) -> dict[str, Values]:
        def scores(table: Any) -> dict[str, Values]:
            tp, fp, fn = (counts @ table).T
            return binary_metrics(tp, fp, fn, np.zeros_like(tp))

        metrics = {name: scores(totals)[name] for name in ("f1", "precision", "recall")}
        metrics["exact_match"] = mean(counts, errors == 0)
        return metrics | {f"f1/{label}": scores(table)["f1"] for label, table in label_totals.items()}

    def inputs(index: int) -> dict[str, Any]:
        text = data[index].text
        return {"text": text, "given_spans": [s._asdict() | {"text": text[s.start : s.end]} for s in gold[index]]}

    def results(index: int) -> dict[str, Any]:
        counts = dict(zip(("right", "spurious", "missed"), totals[index].tolist(), strict=True))
        return {"spans": entities[index], **counts, "exact_match": int(not errors[index])}

    def shown(index: int) -> dict[str, Any]:
        text, (_, spurious, missed) = data[index].text, outcomes[index]
        first_error = min(spurious | missed, default=Span(0, 0, "")).start
        start = max(0, min(first_error - MAX_TEXT_LENGTH // 4, len(text) - MAX_TEXT_LENGTH))
        sides = {"true": gold[index], "predicted": predicted[index]}
        cells = {name: marked_text(text, spans, spurious | missed, start) for name, spans in sides.items()}
        return cells | {"spurious": len(spurious), "missed": len(missed)}

    pairs = [pair for sides in zip(gold, predicted, strict=True) for pair in _label_pairs(*sides)]
    plot = confusion("Entities by their true and predicted label", [g for g, _ in pairs], [p for _, p in pairs])
    groups, badness = [text_hash(row.text) for row in data], errors.tolist()
    return Evaluation(len(data), measure, inputs, results, badness, [plot], groups=groups, shown=shown)


def _label_pairs(gold: Sequence[Span], predicted: Sequence[Span]) -> Iterator[tuple[str, str]]:
    """The true and the predicted label of each true entity, and of each predicted one that touches none."""
    labels = {span[:2]: span.label for span in predicted}
    in_gold, in_predicted = ({i for span in spans for i in range(*span[:2])} for spans in (gold, predicted))
    for start, end, label in gold:
        yield label, labels.get((start, end), NOTHING if in_predicted.isdisjoint(range(start, end)) else OTHER_ENDS)
    yield from ((NOTHING, label) for start, end, label in predicted if in_gold.isdisjoint(range(start, end)))
