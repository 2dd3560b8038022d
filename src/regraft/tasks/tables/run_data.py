"""From a recipe to a run's rows: those to train on, those to evaluate on, and the settings that follow from them."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data.sets import eval_fraction, named_sets
from regraft.data.splits.stored import Splits
from regraft.tasks.tables import splitting
from regraft.tasks.tables.columns.schema import Schema, saved_columns
from regraft.tasks.tables.columns.types import Number
from regraft.tasks.tables.duplicates import DuplicateFinder
from regraft.tasks.tables.reading import GROUP, STRATUM, TIME, WEIGHT, RawTable, Rows, labelled_rows, table_shape
from regraft.tasks.tables.recipe import TabularRecipe
from regraft.tasks.tables.schema_fitting import choose_columns, find_column, fit_schema
from regraft.tasks.tables.settings import InputFeature
from regraft.tasks.tables.splitting import RowList, cluster_ids, find_clusters
from regraft.training.task import RunData, TrainingSet

HELD_OUT_FRACTION = 0.1
ROLES = {GROUP: "group", TIME: "time", STRATUM: "stratify", WEIGHT: "weight"}


def read_run_data(recipe: TabularRecipe, read: Callable[[Any, Any, str], RawTable], splits: Splits) -> RunData:
    data, seed, started = recipe.data, recipe.train.seed, time.monotonic()
    _check(recipe)
    saved = saved_columns(splits.manifest)
    table, fraction = read(data.train, data, "train"), eval_fraction(data.eval)
    roles = {key: find_column(name, table) for key, setting in ROLES.items() if (name := getattr(data, setting))}
    listed = list(map(InputFeature.model_validate, recipe.input_features)) if recipe.input_features else None
    excluded = [roles[key] for key in (GROUP, WEIGHT) if key in roles]
    inputs, outputs, columns = choose_columns(table, listed, recipe.output_features, recipe.types, excluded, saved)
    if TIME in roles and not saved:  # A resumed run has its split already.
        table.check_zones(roles[TIME])
    if recipe.loss.function and any(feature.loss or feature.class_weights for feature in outputs):
        raise SettingsError("A target's `loss` and `class_weights` have no effect with loss.function.")
    inputs, targets = recipe.with_encoders(inputs), [feature.name for feature in outputs]
    required = [feature.name for feature in inputs if feature.missing == "drop"]

    rows, by_split = table.read(table_shape(list(columns.values()), roles, required))
    training = labelled_rows(Rows(by_split["train"]), targets, table.name).values
    held_out = {"": by_split["validation"] if data.eval is None else []}
    if unused := len(rows) - len(by_split["train"]) - len(held_out[""]):
        log.info("%d rows are not used, by their %s.", unused, table.split_column)
    target_columns, size = [columns[name] for name in targets], len(training)
    quality = recipe.quality_for(training, target_columns)
    duplicates = DuplicateFinder([columns[feature.name] for feature in inputs], target_columns, training)

    def hold_out(name: str, rows: RowList, fraction: float) -> tuple[RowList, RowList]:
        sides = splits.get(name, rows, partial(splitting.hold_out, rows, duplicates, target_columns[0], fraction, seed))
        if unused := int((sides == splitting.UNUSED).sum()):
            log.info("%d of the latest rows repeat earlier ones, and are left out.", unused)
        return list(compress(rows, sides == splitting.TRAINED)), list(compress(rows, sides == splitting.HELD_OUT))

    if data.test:
        training, held_out["test"] = hold_out("test", training, data.test)
    if fraction or (data.eval is None and not held_out[""] and (quality == "fast" or data.time)):
        fraction_of_rest = (fraction or HELD_OUT_FRACTION) * size / len(training)
        training, held_out[""] = hold_out("eval", training, fraction_of_rest)
        log.info("Holding out %s%d rows to evaluate on.", "the latest " if data.time else "", len(held_out[""]))

    schema = fit_schema(inputs, outputs, columns, training, list(chain(*held_out.values())))
    schema = replace(schema, split_column=table.split_column)
    if data.eval is not None and fraction is None:
        eval_table = read(data.eval, data, "test")
        eval_roles = {key: name for key, name in roles.items() if key != STRATUM and name in eval_table.columns}
        shape = table_shape(schema.columns, eval_roles, required)
        held_out[""] = eval_table.rows_to_evaluate(shape, "validation").values
    if shared := {row.get(GROUP) for row in training} & {row.get(GROUP) for row in held_out[""]} - {None}:
        raise DataError(f"data.group: {min(map(str, shared))!r} has rows both to train on and to evaluate on.")
    eval_sets = {name: _eval_set(values, targets, duplicates) for name, values in held_out.items() if values}
    if eval_set := eval_sets.get(""):
        _check_known_classes(schema, eval_set.values)
        if quality == "fast":
            make = partial(splitting.stratified_folds, eval_set.values, eval_set.groups, target_columns[0], seed)
            eval_sets[""] = replace(eval_set, folds=splits.get("calibration folds", eval_set.values, make))
    elif quality == "best":  # The ensemble is scored on its training rows, by nested cross-validation.
        eval_sets = {"": Rows(training, groups=cluster_ids(find_clusters(training, duplicates))), **eval_sets}
    elif tuned := [feature.name for feature in outputs if isinstance(feature.threshold, str)]:
        raise SettingsError(f"The threshold of {tuned[0]!r} is chosen on held-out rows. Give them as data.eval.")

    if quality == "best":
        make = partial(splitting.training_folds, training, duplicates, target_columns[0], seed)
        resolved, folds = recipe.for_ensemble(inputs), splits.get("folds", training, make)
    else:
        resolved, folds = recipe.for_network(inputs, len(training), "" in eval_sets), None
        for target in schema.targets:
            target.fit.log_link = (
                isinstance(target.column, Number) and target.column.skewed and not recipe.loss.function
            )
        for column in schema.inputs:
            if isinstance(column, Number) and not column.is_restored and (ramps := resolved["combiner"].ramps):
                column.fit_ramps([row[column.name] for row in training if row[column.name] is not None], ramps)
    rows = replace(rows, values=training, schema=schema, read_at=started, duplicate_keys=duplicates.keys, folds=folds)
    return RunData({"": TrainingSet(rows, recipe.loss)}, eval_sets, resolved | {"output_features": outputs})


def _eval_set(values: RowList, targets: list[str], duplicates: DuplicateFinder) -> Rows:
    rows = labelled_rows(Rows(values), targets, "The held-out data")
    return replace(rows, duplicate_keys=duplicates.keys, groups=cluster_ids(find_clusters(rows.values, duplicates)))


def _check_known_classes(schema: Schema, rows: RowList) -> None:
    if not any(target.encode([row[target.name] for row in rows])[1].any() for target in schema.targets):
        name = schema.targets[0].name
        unseen = ", ".join(sorted({repr(row[name]) for row in rows}))
        raise DataError(f"Every held-out {name!r} is a class that training lacks: {unseen:.200}.")


def _check(recipe: TabularRecipe) -> None:
    data = recipe.data
    if data.columns:
        raise SettingsError("A table's columns are named by input_features and output_features, not data.columns.")
    if any(any(named_sets(getattr(data, key), key)) for key in ("train", "eval")):
        raise SettingsError("A table model has one data.train and one data.eval. Give several files as a list.")
    if len(ways := [key for key in ("group", "time", "stratify") if getattr(data, key)]) > 1:
        raise SettingsError(f"data.{ways[0]} and data.{ways[1]} would each decide the split. Give one of them.")
    if str(recipe.train.best_metric).startswith("test/") and data.test:
        raise SettingsError("The rows of data.test choose nothing, so train.best_metric cannot be their metric.")
    if data.test and (eval_fraction(data.eval) or HELD_OUT_FRACTION) + data.test >= 1:
        raise SettingsError("data.eval and data.test together leave no rows to train on.")
