"""From a recipe and a raw table to typed, fitted columns."""

import difflib
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, TypeVar

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data.cells import BadRow, columns_named
from regraft.data.spelling import Spelling, Spellings
from regraft.tasks.tables.columns.inference import Guess, guess_type
from regraft.tasks.tables.columns.label_spelling import fit_spelling
from regraft.tasks.tables.columns.leakage import give_away, telling_blanks
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.targets import TARGETS, Target, TargetFit
from regraft.tasks.tables.columns.types import MOST_VALUES, TYPES, Binary, Column, Labelled, Set, Standardised, label
from regraft.tasks.tables.reading import RawTable, folder_of
from regraft.tasks.tables.settings import Feature, InputFeature, OutputFeature

F = TypeVar("F", bound=Feature)
TARGET_GAP = 1000.0  # A target may have a few large values, so only a far wider gap makes an outlier.
ONLY_FOR = {
    "true_label": ("binary",),
    "separator": ("set",),
    "encoder": ("text", "image"),
    "threshold": ("binary",),
    "fill": ("number", "binary", "category", "set", "date", "vector", "text"),
    "width": ("category", "set", "text"),
    "loss": ("number", "vector"),
    "class_weights": ("binary", "category", "set"),
}


def choose_columns(
    table: RawTable,
    inputs: list[InputFeature] | None,
    outputs: list[OutputFeature],
    types: Mapping[str, Any],
    no_inputs: Sequence[str],
    saved_columns: Mapping[str, Column],
) -> tuple[list[InputFeature], list[OutputFeature], dict[str, Column]]:
    """The inputs that are kept and the targets, each with its type; and a column for each.

    A run that goes on has `saved_columns`, which its weights are made for. Any other column is not fitted yet.
    """
    outputs = [feature.updated({"name": find_column(feature.name, table)}) for feature in outputs]
    inputs = inputs and [feature.updated({"name": find_column(feature.name, table)}) for feature in inputs]
    names = [feature.name for feature in (*outputs, *(inputs or ()))]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SettingsError(f"The column {repeated!r} is named twice among input_features and output_features.")
    if unused := next((name for name in names if name in _unused(table)), None):
        raise SettingsError(f"The column {unused!r} is in data.unused, and among input_features or output_features.")
    if inputs is None:
        no_inputs = [*no_inputs, *_unused(table)]
        inputs = [
            InputFeature(name=name) for name in table.columns if name not in (*names, *no_inputs, table.split_column)
        ]
    given = {feature.name: feature.type for feature in (*inputs, *outputs)}
    for name, kind in types.items():
        if given.get(find_column(name, table), "unused") not in (None, kind):
            raise SettingsError(f"types.{name}={kind} is for a column that is not used, or that is given another type.")
        given[find_column(name, table)] = kind
    spellings = Spellings([r.cells for r in table.records], Spelling(table.settings.decimal, table.settings.dates))
    columns, lines = {}, [("Column", "Use", "Type", "Why")]

    def typed(feature: F) -> F:
        name, target = feature.name, isinstance(feature, OutputFeature)
        cells, guess = table.cells(name), Guess(given[name], "as given")
        saved = saved_columns.get(name)
        if not given[name]:
            guess = Guess(saved.type, saved.reason) if saved else _guess(feature, table, is_listed=name in names)
        kind, reason = guess
        feature = feature.updated({"type": kind})
        lines.append((name, "target" if target else "input" if kind else "left out", kind or "", reason))
        if kind or target:
            columns[name] = column = _column(feature, reason, spellings.of(name))
            if saved and saved.type == kind:
                columns[name] = column = saved.model_copy(update={"fill": None})
            else:
                fit_spelling(column, cells)
            try:
                is_truth = kind == "binary" and isinstance(feature.fill, bool)  # That is no spelling of the table's.
                column.fill = feature.fill if is_truth else column.read(feature.fill)
            except BadRow as problem:
                raise SettingsError(f"fill: {problem}.") from None
        return feature

    inputs, outputs = list(map(typed, inputs)), list(map(typed, outputs))
    log.info("%s", format_table(lines))
    if left := [feature.name for feature in inputs if not feature.type]:
        log.warning("Left out as ids or as empty: %s. To use one, set types.COLUMN=TYPE.", ", ".join(map(repr, left)))
    if len(left) == len(inputs):
        raise DataError(f"{table.name} has no column left to predict from.")
    return [feature for feature in inputs if feature.type], outputs, columns


def fit_schema(
    inputs: Sequence[InputFeature],
    outputs: Sequence[OutputFeature],
    columns: dict[str, Column],
    rows: list[dict[str, Any]],
    held_out: list[dict[str, Any]],
) -> Schema:
    """Everything is fitted on `rows`, the training rows, alone. Missing cells are filled, in those `held_out` too."""
    for own in (feature for feature in inputs if feature.missing in ("mean", "mode")):
        if given := [row[own.name] for row in rows if row[own.name] is not None]:
            columns[own.name].fill = fill = (
                fmean(given) if own.missing == "mean" else Counter(given).most_common(1)[0][0]
            )
            for row in (row for row in (*rows, *held_out) if row[own.name] is None):
                row[own.name] = fill
    values = {name: [row[name] for row in rows if row[name] is not None] for name in columns}
    for feature in (*inputs, *outputs):
        if not values[feature.name]:
            raise DataError(f"The column {feature.name!r} is empty in all training rows. Leave it out.")
        if columns[feature.name].is_restored:
            continue
        if isinstance(feature, OutputFeature) and isinstance(column := columns[feature.name], Standardised):
            _check_outliers(feature, column, values[feature.name])
        columns[feature.name].fit(values[feature.name], isinstance(feature, OutputFeature))
    schema = Schema([columns[f.name] for f in inputs], [_target(f, columns[f.name], values[f.name]) for f in outputs])
    for target in schema.targets:
        if missing := len(rows) - len(values[target.name]):
            log.warning("%d training rows have no %r, and are left out of its loss.", missing, target.name)
        mend = "If it is not known when predicting, it is a leak: leave it out with data.unused."
        for source in schema.inputs:
            if evidence := give_away(source, target.column, rows):
                log.warning("%r alone all but gives %r away (%s). %s", source.name, target.name, evidence, mend)
            elif evidence := telling_blanks(source, target.column, rows):
                log.warning("%r %s. %s", source.name, evidence, mend)
    return schema


def find_column(name: str, table: RawTable) -> str:
    found = columns_named(name, table.columns)
    if len(found) == 1:
        return found[0]
    nearest = found or difflib.get_close_matches(name, table.columns, n=1)
    hint = (
        f"Did you mean {nearest[0]!r}?" if nearest else f"Its columns are: {', '.join(map(repr, table.columns)):.300}."
    )
    raise DataError(f"{table.name} has no column {name!r}. {hint}")


def _unused(table: RawTable) -> list[str]:
    return [find_column(name, table) for name in table.settings.unused]


def _guess(feature: Feature, table: RawTable, is_listed: bool) -> Guess:
    implied = "as its settings imply"
    if feature.true_label or feature.separator:
        return Guess("binary" if feature.true_label else "set", implied)
    is_target = isinstance(feature, OutputFeature)
    guess = guess_type(feature.name, table.cells(feature.name), is_target, folder_of(table.name), is_listed)
    return Guess("text", implied) if getattr(feature, "encoder", None) and guess.type != "image" else guess


def _check_outliers(feature: OutputFeature, column: Standardised, values: list[Any]) -> None:
    """One vast target would decide a squared loss alone. Huber's loss bears it, on the scale of the others."""
    if not feature.loss and (wild := column.outliers(values, TARGET_GAP)).any():
        raise DataError(
            f"The target {feature.name!r} is {values[wild.argmax()]!s:.60} in {wild.sum()} rows, vastly beyond its "
            "other values. If that means missing, empty those cells. If it is true, set its `loss` to huber or squared."
        )
    if feature.loss != "huber":
        column.outlier_gap = None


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
            mend = " If it has two classes, name one as its true_label." * (key == "threshold")
            raise SettingsError(f"`{key}` has no effect on {feature.name!r}, which is of type {feature.type}.{mend}")
    missing, fillable = (
        getattr(feature, "missing", None),
        {"mean": ("number",), "mode": ("number", "binary", "category", "date", "text")},
    )
    if missing and (feature.fill is not None or feature.type not in fillable.get(missing, TYPES)):
        raise SettingsError(f"`missing: {missing}` does not go with `fill`, or with the type of {feature.name!r}.")
    own = feature.model_dump(include={"name", "type", "true_label", "separator"}, exclude_none=True)
    return TYPES[feature.type](**own, reason=reason, spelling=spelling)


def _target(feature: OutputFeature, column: Column, values: list[Any]) -> Target:
    threshold: dict[str, Any] = {
        "threshold_for" if isinstance(feature.threshold, str) else "threshold": feature.threshold
    }
    fit = TargetFit(weight=feature.weight, loss=feature.loss, **threshold)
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
        name = column.usual_form(label(name)) if isinstance(column, Labelled) else name
        if label(name) not in places:
            raise SettingsError(f"class_weights: {column.name!r} has no class {name!r}, only {', '.join(places):.200}.")
        weights[places[label(name)]] = weight
    return weights


def format_table(lines: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
