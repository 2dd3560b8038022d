"""From a recipe to a run's rows: those to train on, those to evaluate on, and the settings that follow from them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from regraft.errors import DataError, SettingsError
from regraft.progress import log
from regraft.tables.columns.types import Number, Text
from regraft.tables.fitting import choose_columns, find_column, fit_schema
from regraft.tables.reading import (
    GROUP,
    STRATUM,
    TIME,
    WEIGHT,
    RawTable,
    Rows,
    of_split,
    rows_to_evaluate,
    table_shape,
    with_targets,
)
from regraft.tables.recipe import TabularRecipe
from regraft.tables.settings import InputFeature
from regraft.tables.splitting import hold_out
from regraft.tasks import Found
from regraft.tasks.sets import fraction_of, named_sets

HELD_OUT_SHARE = 0.1
ROLES = {GROUP: "group", TIME: "time", STRATUM: "stratify", WEIGHT: "weight"}


def read_run_data(
    recipe: TabularRecipe, read: Callable[[Any, Any, str], RawTable]
) -> tuple[Rows, dict[str, Rows], Found]:
    """An ensemble that is given no rows to evaluate on is judged on its training rows, out of fold."""
    data, seed = recipe.data, recipe.train.seed
    _check(recipe)
    table, share = read(data.train, data, "train"), fraction_of(data.eval)
    roles = {key: find_column(name, table) for key, setting in ROLES.items() if (name := getattr(data, setting))}
    given = recipe.input_features and list(map(InputFeature.model_validate, recipe.input_features))
    no_inputs = [roles[key] for key in (GROUP, WEIGHT) if key in roles]
    inputs, outputs, columns = choose_columns(table, given, recipe.output_features, recipe.types, no_inputs)
    if recipe.loss.function and any(feature.loss or feature.class_weights for feature in outputs):
        raise SettingsError("A target's `loss` and `class_weights` have no effect with loss.function.")
    inputs, targets = recipe.with_encoders(inputs), [feature.name for feature in outputs]
    needed = [feature.name for feature in inputs if feature.missing == "drop"]
    rows, splits = table.read(table_shape(list(columns.values()), roles, needed))
    training = with_targets(Rows(of_split(rows, splits, "train")), targets, table.name).values
    held_out = {"": of_split(rows, splits, "validation") if data.eval is None else []}
    if unused := len(splits) - splits.count("train") - len(held_out[""]):
        log.info("%d rows are not used, by their %s.", unused, table.split_column)
    quality, size = recipe.quality_for(training, [columns[name] for name in targets]), len(training)
    if data.test:
        training, held_out["test"] = hold_out(training, columns[targets[0]], data.test, seed)
    if share or (data.eval is None and not held_out[""] and (quality == "fast" or data.time)):
        share = (share or HELD_OUT_SHARE) * size / len(training)
        training, held_out[""] = hold_out(training, columns[targets[0]], share, seed)
        log.info("Holding out %s%d rows to evaluate on.", "the latest " * bool(data.time), len(held_out[""]))
    for feature in inputs:
        if feature.encoder and isinstance(column := columns[feature.name], Text):
            column.ngrams.longest = feature.encoder.ngrams or 0
    schema = fit_schema(inputs, outputs, columns, training, [row for own in held_out.values() for row in own])
    schema = replace(schema, split_column=table.split_column)
    if data.eval is not None and share is None:
        other = read(data.eval, data, "test")
        own = {key: name for key, name in roles.items() if key in (GROUP, WEIGHT) and name in other.columns}
        held_out[""] = rows_to_evaluate(other, table_shape(schema.columns, own, needed), "validation").values
    if shared := {row.get(GROUP) for row in training} & {row.get(GROUP) for row in held_out[""]} - {None}:
        raise DataError(
            f"data.group: {min(map(str, shared))!r} has rows both to train on and to evaluate on, as they are given."
        )
    judged = {name: with_targets(Rows(own), targets, "The held-out data") for name, own in held_out.items() if own}
    if "" in judged and not any(t.encode([row[t.name] for row in judged[""].values])[1].any() for t in schema.targets):
        unseen = sorted({repr(row[targets[0]]) for row in judged[""].values})
        raise DataError(f"Every held-out {targets[0]!r} is a class that training lacks: {', '.join(unseen):.200}.")
    if "" not in judged and quality == "best":
        judged = {"": Rows(training), **judged}
    if "" not in judged and (chosen := [feature.name for feature in outputs if isinstance(feature.threshold, str)]):
        raise SettingsError(f"The threshold of {chosen[0]!r} is chosen on held-out rows. Give them as data.eval.")
    if quality == "best":
        found = recipe.for_ensemble(inputs)
    else:
        found = recipe.for_network(inputs, len(training), "" in judged)
        for column in schema.inputs:
            if isinstance(column, Number) and (ramps := found["combiner"].ramps):
                column.fit_ramps([row[column.name] for row in training if row[column.name] is not None], ramps)
    return Rows(training, rows.skipped, schema, rows.ledger), judged, found | {"output_features": outputs}


def _check(recipe: TabularRecipe) -> None:
    data = recipe.data
    if data.columns or data.unused:
        key = "columns" if data.columns else "unused"
        raise SettingsError(f"A table's columns are named by input_features and output_features, not data.{key}.")
    if any(any(named_sets(getattr(data, key), key)) for key in ("train", "eval")):
        raise SettingsError("A table model has one data.train and one data.eval. Give several files as a list.")
    if len(ways := [key for key in ("group", "time", "stratify") if getattr(data, key)]) > 1:
        raise SettingsError(f"data.{ways[0]} and data.{ways[1]} would each decide the split. Give one of them.")
    if str(recipe.train.best_metric).startswith("test/") and data.test:
        raise SettingsError("The rows of data.test choose nothing, so train.best_metric cannot be of them.")
    if (fraction_of(data.eval) or HELD_OUT_SHARE) + (data.test or 0) >= 1 and data.test:
        raise SettingsError("data.eval and data.test together leave no rows to train on.")
