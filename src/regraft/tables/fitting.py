"""From a recipe and a raw table to typed, fitted columns, with the rows divided for training and evaluation."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from regraft.errors import DataError, SettingsError
from regraft.io.cells import columns_named
from regraft.io.spelling import Spelling, Spellings
from regraft.progress import log
from regraft.tables.columns.giveaways import give_away
from regraft.tables.columns.inference import guess_type, is_numeric
from regraft.tables.columns.schema import Schema
from regraft.tables.columns.targets import TARGETS, Target, TargetFit
from regraft.tables.columns.types import MOST_VALUES, SEPARATORS, TYPES, Binary, Category, Column, Labelled, Set, label
from regraft.tables.reading import RawTable
from regraft.tables.settings import Feature, InputFeature, OutputFeature

F = TypeVar("F", bound=Feature)
HELD_OUT_SHARE = 0.1
ONLY_FOR = {
    "true_label": ("binary",),
    "separator": ("set",),
    "encoder": ("text",),
    "width": ("category", "set", "text"),
    "loss": ("number", "vector"),
    "class_weights": ("binary", "category", "set"),
}


def choose_columns(
    table: RawTable, inputs: list[InputFeature] | None, outputs: list[OutputFeature], types: Mapping[str, Any]
) -> tuple[list[InputFeature], list[OutputFeature], dict[str, Column]]:
    """The inputs that are kept and the targets, each with its type; and an unfitted column for each."""
    outputs = [feature.updated({"name": _find(feature.name, table)}) for feature in outputs]
    inputs = inputs and [feature.updated({"name": _find(feature.name, table)}) for feature in inputs]
    names = [feature.name for feature in (*outputs, *(inputs or ()))]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(f"The column {repeated!r} is named twice among input_features and output_features.")
    if inputs is None:
        inputs = [InputFeature(name=name) for name in table.columns if name not in (*names, table.split_column)]
    given = {feature.name: feature.type for feature in (*inputs, *outputs)}
    for name, kind in types.items():
        if given.get(_find(name, table), "unused") not in (None, kind):
            raise SettingsError(f"types.{name}={kind} is for a column that is not used, or that is given another type.")
        given[_find(name, table)] = kind
    spellings = Spellings([r.cells for r in table.records], Spelling(table.settings.decimal, table.settings.dates))
    columns, lines = {}, [("Column", "Use", "Type", "Why")]

    def typed(feature: F) -> F:
        name, target = feature.name, isinstance(feature, OutputFeature)
        kind, reason = (given[name], "as given") if given[name] else guess_type(name, table.cells(name), target)
        if not given[name] and (feature.true_label or feature.separator or getattr(feature, "encoder", None)):
            kind = "binary" if feature.true_label else "set" if feature.separator else "text"
            reason = "as its settings imply"
        feature = feature.updated({"type": kind})
        lines.append((name, "target" if target else "input" if kind else "left out", kind or "", reason))
        if kind or target:
            columns[name] = _column(feature, reason, spellings.of(name))
            _note_habits(columns[name], table.cells(name))
        return feature

    inputs, outputs = list(map(typed, inputs)), list(map(typed, outputs))
    log.info("%s", _aligned(lines))
    if left := [feature.name for feature in inputs if not feature.type]:
        log.warning("Left out as ids or as empty: %s. To use one, set types.COLUMN=TYPE.", ", ".join(map(repr, left)))
    if len(left) == len(inputs):
        raise DataError(f"{table.name} has no column left to predict from.")
    return [feature for feature in inputs if feature.type], outputs, columns


def hold_out(
    rows: list[dict[str, Any]], target: Column, share: float, seed: int
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The rows to train on, and a `share` to evaluate on that follows the target's classes or range."""
    random = np.random.default_rng([seed, len(rows)])
    values, stride = [row[target.name] for row in rows], 1 / share

    def stratum(row: int) -> tuple[bool, Any]:
        return values[row] is None, (values[row] or 0) if target.type == "number" else str(values[row])

    order = sorted(random.permutation(len(rows)).tolist(), key=stratum)
    places = (random.integers(int(stride)) + np.arange(len(rows)) * stride + 1e-6).astype(int)
    chosen = {order[place] for place in places if place < len(rows) >= stride}
    if isinstance(target, Category | Binary):  # A class's only row must be trained on.
        counts = Counter(values)
        chosen = {i for i in chosen if counts[values[i]] > 1}
    return [row for i, row in enumerate(rows) if i not in chosen], [rows[i] for i in sorted(chosen)]


def fit_schema(
    inputs: Sequence[InputFeature],
    outputs: Sequence[OutputFeature],
    columns: dict[str, Column],
    rows: list[dict[str, Any]],
) -> Schema:
    """Everything is fitted on `rows`, the training rows, alone."""
    values = {name: [row[name] for row in rows if row[name] is not None] for name in columns}
    for feature in (*inputs, *outputs):
        if not values[feature.name]:
            raise DataError(f"The column {feature.name!r} is empty in all training rows. Leave it out.")
        columns[feature.name].fit(values[feature.name], isinstance(feature, OutputFeature))
    schema = Schema([columns[f.name] for f in inputs], [_target(f, columns[f.name], values[f.name]) for f in outputs])
    for target in schema.targets:
        if missing := len(rows) - len(values[target.name]):
            log.warning("%d training rows have no %r, and are left out of its loss.", missing, target.name)
        for column in schema.inputs:
            if evidence := give_away(column, target.column, rows):
                mend = "If it is not known when predicting, leave it out of input_features."
                log.warning("%r alone all but gives %r away (%s). %s", column.name, target.name, evidence, mend)
    return schema


def _find(name: str, table: RawTable) -> str:
    found = columns_named(name, table.columns)
    if len(found) == 1:
        return found[0]
    nearest = found or difflib.get_close_matches(name, table.columns, n=1)
    hint = (
        f"Did you mean {nearest[0]!r}?" if nearest else f"Its columns are: {', '.join(map(repr, table.columns)):.300}."
    )
    raise DataError(f"{table.name} has no column {name!r}. {hint}")


def _column(feature: Feature, reason: str, spelling: Spelling) -> Column:
    if isinstance(feature, OutputFeature) and feature.type not in TARGETS:
        writing = "To write text, use task=sft with data.template and data.target; else give"
        mend = writing if feature.type == "text" else "Give"
        raise SettingsError(
            f"The target {feature.name!r} is {feature.type or 'empty'} ({reason}), which a table model cannot predict. "
            f"{mend} it one of the types {', '.join(TARGETS)}."
        )
    assert feature.type is not None
    for key, types in ONLY_FOR.items():
        if getattr(feature, key, None) is not None and feature.type not in types:
            raise SettingsError(f"`{key}` has no effect on {feature.name!r}, which is of type {feature.type}.")
    own = feature.model_dump(include={"name", "type", "true_label", "separator"}, exclude_none=True)
    return TYPES[feature.type](**own, reason=reason, spelling=spelling)


def _note_habits(column: Column, cells: list[Any]) -> None:
    if isinstance(column, Category) and is_numeric(cells):
        column.holds_text = False
    texts = [cell for cell in cells if isinstance(cell, str) and cell]
    if isinstance(column, Set) and texts and not (column.separator or any(map(SEPARATORS.search, texts))):
        column.separator = " "


def _target(feature: OutputFeature, column: Column, values: list[Any]) -> Target:
    fit = TargetFit(weight=feature.weight, loss=feature.loss)
    if isinstance(column, Binary | Labelled):
        counts = Counter(name for value in values for name in (value if isinstance(column, Set) else [value]))
        names: list[Any] = [False, True] if isinstance(column, Binary) else column.labels
        if len(counts) < 2 - isinstance(column, Set):
            raise DataError(
                f"The target {column.name!r} has one value in all training rows, so there is nothing to learn."
            )
        if len(counts) > MOST_VALUES:
            raise DataError(
                f"The target {column.name!r} has {len(counts):,} values, over the limit of {MOST_VALUES:,}."
            )
        fit.usual = [counts[name] / len(values) for name in names]
        fit.class_weights = _class_weights(feature, column, names, fit.usual)
    return TARGETS[column.type](column, fit)


def _class_weights(feature: OutputFeature, column: Column, names: list[Any], shares: list[float]) -> list[float]:
    if feature.class_weights == "balanced":
        return [max(1 - share, 1e-4) / share if column.type == "set" else 1 / (len(names) * share) for share in shares]
    places: dict[str, int] = {label(name): place for place, name in enumerate(names)}
    if isinstance(column, Binary):
        places |= {"0": 0, "1": 1} | {text: places[truth] for truth, text in column.spelled.items()}
    weights = [1.0] * len(names)
    for name, weight in (feature.class_weights or {}).items():
        if label(name) not in places:
            raise SettingsError(f"class_weights: {column.name!r} has no class {name!r}, only {', '.join(places):.200}.")
        weights[places[label(name)]] = weight
    return weights


def _aligned(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
