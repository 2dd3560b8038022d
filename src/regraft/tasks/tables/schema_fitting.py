"""Chooses a table's input and target columns and their types, and fits them to the training rows."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from statistics import fmean, mode
from typing import Any, TypeVar

import numpy as np
from scipy import stats

from regraft.core.errors import DataError, SettingsError
from regraft.core.media import KINDS
from regraft.core.progress import log
from regraft.data.cells import BadRow, columns_named
from regraft.data.shapes.entities import holds_tags
from regraft.data.spelling import Spelling, Spellings
from regraft.tasks.tables.columns.background import fit_background
from regraft.tasks.tables.columns.inference import TypeGuess, fit_spelling, guess_type
from regraft.tasks.tables.columns.leakage import missingness_leak, predicts_target
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.targets import TARGETS, Target, TargetFit
from regraft.tasks.tables.columns.types import (
    BACKBONE_TYPES,
    MAX_VALUES,
    TYPES,
    Binary,
    Column,
    Labelled,
    Number,
    Set,
    Standardised,
    Text,
    label,
    labels_in,
)
from regraft.tasks.tables.reading import TIME, RawTable
from regraft.tasks.tables.settings import Feature, InputFeature, OutputFeature

F = TypeVar("F", bound=Feature)
TARGET_GAP = 1000.0  # A target may have a few large values, so only a far wider gap makes an outlier.
MIN_SKEWNESS = 1.0
MIN_ROWS_AT_LIMIT, MIN_SHARE_AT_LIMIT = 5, 0.01
TYPES_BY_SETTING = {
    "true_label": ("binary",),
    "separator": ("set",),
    "encoder": BACKBONE_TYPES,
    "threshold": ("binary", "set"),
    "fill": ("number", "binary", "category", "set", "date", "vector", "text"),
    "width": ("category", "set", "text"),
    "loss": ("number", "vector"),
    "class_weights": ("binary", "category", "set"),
}
IMPUTABLE_TYPES = {"mean": ("number",), "mode": ("number", "binary", "category", "date", "text")}


def choose_columns(
    table: RawTable,
    inputs: list[InputFeature] | None,
    outputs: list[OutputFeature],
    types: Mapping[str, Any],
    excluded: Sequence[str],
    saved_columns: Mapping[str, Column],
) -> tuple[list[InputFeature], list[OutputFeature], dict[str, Column]]:
    """The inputs that are kept and the targets, each with its type; and a column for each.

    A resumed run has `saved_columns`, which its weights are made for. Any other column is not fitted yet.
    """
    outputs = [feature.updated({"name": find_column(feature.name, table)}) for feature in outputs]
    inputs = [feature.updated({"name": find_column(feature.name, table)}) for feature in inputs or ()]
    names = [feature.name for feature in (*outputs, *inputs)]
    unused = [find_column(name, table) for name in table.settings.unused]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(f"The column {repeated!r} is named twice among input_features and output_features.")
    if clash := next((name for name in names if name in unused), None):
        raise SettingsError(f"The column {clash!r} is in data.unused, and among input_features or output_features.")
    if not inputs:
        not_inputs = (*names, *excluded, *unused, table.split_column)
        inputs = [InputFeature(name=name) for name in table.columns if name not in not_inputs]
    declared = {feature.name: feature.type for feature in (*inputs, *outputs)}
    for name, type_name in types.items():
        if declared.get(find_column(name, table), "unused") not in (None, type_name):
            raise SettingsError(f"types.{name}={type_name} is for a column that is not used, or has another type.")
        declared[find_column(name, table)] = type_name
    for name in (feature.name for feature in outputs if not (declared[feature.name] or saved_columns)):
        if holds_tags([record.cells for record in table.records], name):
            raise DataError(
                f"{name!r} has a tag for each word, or spans, and a table model would lose their places. Use task=tag. "
                f"To predict only which tags occur in a row, set types.{name}=set."
            )
    spelling = Spelling(table.settings.decimal, table.settings.dates)
    spellings = Spellings([record.cells for record in table.records], spelling)
    columns, lines = {}, [("Column", "Use", "Type", "Why")]

    def with_type(feature: F) -> F:
        name, target = feature.name, isinstance(feature, OutputFeature)
        cells, guess = table.cells(name), TypeGuess(declared[name], "as given")
        saved = saved_columns.get(name)
        if not declared[name]:
            guess = TypeGuess(saved.type, saved.reason) if saved else _guess(feature, table, is_listed=name in names)
        type_name, reason = guess
        feature = feature.updated({"type": type_name})
        lines.append((name, "target" if target else "input" if type_name else "left out", type_name or "", reason))
        if type_name or target:
            columns[name] = column = _make_column(feature, reason, spellings.of(name))
            if saved and saved.type == type_name:
                columns[name] = column = saved.model_copy(update={"fill": None})
            else:
                fit_spelling(column, cells)
            try:
                is_boolean = type_name == "binary" and isinstance(feature.fill, bool)  # It must not set the spelling.
                column.fill = feature.fill if is_boolean else column.read(feature.fill)
            except BadRow as problem:
                raise SettingsError(f"fill: {problem}.") from None
        return feature

    inputs, outputs = list(map(with_type, inputs)), list(map(with_type, outputs))
    log.info("%s", format_table(lines))
    if dropped := [feature.name for feature in inputs if not feature.type]:
        listing = ", ".join(map(repr, dropped))
        log.warning("Left out as ids or as empty: %s. To use one, set types.COLUMN=TYPE.", listing)
    if len(dropped) == len(inputs):
        raise DataError(f"{table.name} has no column left to predict from.")
    return [feature for feature in inputs if feature.type], outputs, columns


def fit_schema(
    inputs: Sequence[InputFeature],
    outputs: Sequence[OutputFeature],
    columns: dict[str, Column],
    rows: list[dict[str, Any]],
    held_out: list[dict[str, Any]],
) -> Schema:
    """Fits only on the training `rows`. Missing cells are filled in place, in the `held_out` rows too."""
    for index, feature in enumerate(inputs):
        name, column = feature.name, columns[feature.name]
        if feature.encoder and isinstance(column, Text):
            column.ngrams.longest = feature.encoder.ngrams or 0
        if feature.missing in ("mean", "mode"):
            present = _present_values(name, rows)
            column.fill = fmean(present) if feature.missing == "mean" else mode(present)
            for row in (*rows, *held_out):
                if row[name] is None:
                    row[name] = column.fill
        values = _present_values(name, rows)
        if not column.is_restored:
            column.fit(values, target=False)
            column.background = fit_background(column, [row[name] for row in rows], seed=index)
    targets = [_fit_target(feature, columns[feature.name], rows) for feature in outputs]
    schema = Schema([columns[feature.name] for feature in inputs], targets)
    hint = "If it is not known when predicting, it is a leak: leave it out with data.unused."
    for target, source in product(targets, schema.inputs):
        if evidence := predicts_target(source, target.column, rows):
            log.warning("%r alone all but gives %r away (%s). %s", source.name, target.name, evidence, hint)
        elif evidence := missingness_leak(source, target.column, rows):
            log.warning("%r %s. %s", source.name, evidence, hint)
    return schema


def _present_values(name: str, rows: list[dict[str, Any]]) -> list[Any]:
    if not (values := [row[name] for row in rows if row[name] is not None]):
        raise DataError(f"The column {name!r} is empty in all training rows. Leave it out.")
    return values


def find_column(name: str, table: RawTable) -> str:
    matches = columns_named(name, table.columns)
    if len(matches) == 1:
        return matches[0]
    nearest = matches or difflib.get_close_matches(name, table.columns, n=1)
    if nearest:
        raise DataError(f"{table.name} has no column {name!r}. Did you mean {nearest[0]!r}?")
    listing = ", ".join(map(repr, table.columns))
    raise DataError(f"{table.name} has no column {name!r}. Its columns are: {listing:.300}.")


def _guess(feature: Feature, table: RawTable, is_listed: bool) -> TypeGuess:
    implied = "as its settings imply"
    if feature.true_label or feature.separator:
        return TypeGuess("binary" if feature.true_label else "set", implied)
    is_target = isinstance(feature, OutputFeature)
    guess = guess_type(feature.name, table.cells(feature.name), is_target, table.folder, is_listed)
    return TypeGuess("text", implied) if getattr(feature, "encoder", None) and guess.type not in KINDS else guess


def _check_outliers(feature: OutputFeature, column: Standardised, values: list[Any]) -> None:
    """Refuse a huge target value, which would dominate a squared loss, unless the user chose the loss."""
    if not feature.loss and (is_far := column.outliers(values, TARGET_GAP)).any():
        raise DataError(
            f"The target {feature.name!r} is {values[is_far.argmax()]!s:.60} in {is_far.sum()} rows, vastly beyond its "
            "other values. If that means missing, empty those cells. If it is true, set its `loss` to huber or squared."
        )
    if feature.loss != "huber":
        column.outlier_gap = None


def _make_column(feature: Feature, reason: str, spelling: Spelling) -> Column:
    if isinstance(feature, OutputFeature) and feature.type not in TARGETS:
        sft_hint = "To write text, use task=sft with data.template and data.target; else give"
        hint = sft_hint if feature.type == "text" else "Give"
        raise SettingsError(
            f"The target {feature.name!r} is {feature.type or 'empty'} ({reason}), which a table model cannot predict. "
            f"{hint} it one of the types {', '.join(TARGETS)}."
        )
    assert feature.type is not None
    for key, types in TYPES_BY_SETTING.items():
        if getattr(feature, key, None) is not None and feature.type not in types:
            hint = " If it has two classes, name one as its true_label." if key == "threshold" else ""
            raise SettingsError(f"`{key}` has no effect on {feature.name!r}, which is of type {feature.type}.{hint}")
    missing = getattr(feature, "missing", None)
    if missing and (feature.fill is not None or feature.type not in IMPUTABLE_TYPES.get(missing, TYPES)):
        raise SettingsError(f"`missing: {missing}` does not go with `fill`, or with the type of {feature.name!r}.")
    fields = feature.model_dump(include={"name", "type", "true_label", "separator"}, exclude_none=True)
    return TYPES[feature.type](**fields, reason=reason, spelling=spelling)


def _fit_target(feature: OutputFeature, column: Column, rows: list[dict[str, Any]]) -> Target:
    values = _present_values(column.name, rows)
    if missing := len(rows) - len(values):
        log.warning("%d training rows have no %r, and are left out of its loss.", missing, column.name)
    if not column.is_restored:
        if isinstance(column, Standardised):
            _check_outliers(feature, column, values)
        column.fit(values, target=True)
        if isinstance(column, Number):
            numbers = np.array(values)
            column.limits = _limits(numbers, may_grow=TIME in rows[0])
            is_skewed = np.ptp(numbers) > 0 and stats.skew(column.standardised(values)[:, 0]) > MIN_SKEWNESS
            column.skewed = bool(is_skewed and numbers.min() >= 0 and not feature.loss)
    threshold = feature.threshold
    if isinstance(column, Set):
        if isinstance(threshold, str) and threshold != "f1":
            raise SettingsError(f"The threshold of the set {column.name!r} is a probability or f1, not {threshold}.")
        threshold = threshold or (None if feature.class_weights else "f1")
    threshold_key = "threshold_for" if isinstance(threshold, str) else "threshold"
    fit = TargetFit.model_validate({"weight": feature.weight, "loss": feature.loss, threshold_key: threshold})
    if isinstance(column, Binary | Labelled):
        counts = Counter(name for value in values for name in labels_in(value))
        names: list[Any] = [False, True] if isinstance(column, Binary) else column.labels
        if len(counts) < (1 if isinstance(column, Set) else 2):
            raise DataError(f"The target {column.name!r} has only one value in the training rows.")
        if len(counts) > MAX_VALUES:
            raise DataError(f"The target {column.name!r} has {len(counts):,} values, over the limit of {MAX_VALUES:,}.")
        fit.usual = [counts[name] / len(values) for name in names]
        fit.class_weights = _class_weights(feature, column, names, fit.usual)
    return TARGETS[column.type](column, fit)


def _limits(numbers: Any, may_grow: bool) -> tuple[float | None, float | None]:
    """A target's range: zero if it has one sign, an end at which many rows lie, and the 1 or 100 of a share."""
    least, greatest = float(numbers.min()), float(numbers.max())
    low, high = 0.0 if least >= 0 else None, 0.0 if greatest <= 0 and least < 0 else None
    if may_grow:
        return low, high
    many = max(MIN_ROWS_AT_LIMIT, MIN_SHARE_AT_LIMIT * len(numbers))
    for whole in (1.0, 100.0):
        if least >= 0 and greatest <= whole and (numbers > 0.9 * whole).sum() >= many:
            high = whole
    return least if (numbers == least).sum() >= many else low, greatest if (numbers == greatest).sum() >= many else high


def _class_weights(feature: OutputFeature, column: Column, names: list[Any], rates: list[float]) -> list[float]:
    if feature.class_weights == "balanced":
        return [max(1 - rate, 1e-4) / rate if column.type == "set" else 1 / (len(names) * rate) for rate in rates]
    ids: dict[str, int] = {label(name): index for index, name in enumerate(names)}
    if isinstance(column, Binary):
        ids |= {"0": 0, "1": 1} | {text: ids[truth] for truth, text in column.spelled.items()}
    weights = [1.0] * len(names)
    for name, weight in (feature.class_weights or {}).items():
        name = column.canonical_label(label(name)) if isinstance(column, Labelled) else name
        if label(name) not in ids:
            raise SettingsError(f"class_weights: {column.name!r} has no class {name!r}, only {', '.join(ids):.200}.")
        weights[ids[label(name)]] = weight
    return weights


def format_table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
