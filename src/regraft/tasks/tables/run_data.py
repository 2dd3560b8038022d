"""From a recipe to a run's rows: those to train on, those to evaluate on, and the settings that follow from them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from regraft.core.errors import DataError, SettingsError
from regraft.core.progress import log
from regraft.data.sets import eval_fraction, named_sets
from regraft.data.splits.stored import Splits
from regraft.tasks.tables.columns.schema import saved_columns
from regraft.tasks.tables.columns.types import Column, Number, Text
from regraft.tasks.tables.duplicates import Twins
from regraft.tasks.tables.reading import (
    GROUP,
    STRATUM,
    TIME,
    WEIGHT,
    RawTable,
    Rows,
    check_zones,
    of_split,
    rows_to_evaluate,
    table_shape,
    with_targets,
)
from regraft.tasks.tables.recipe import TabularRecipe
from regraft.tasks.tables.schema_fitting import choose_columns, find_column, fit_schema
from regraft.tasks.tables.settings import InputFeature
from regraft.tasks.tables.splitting import (
    HELD_OUT,
    TRAINED,
    UNUSED,
    Values,
    dealt,
    folds,
    hold_out,
    stratified,
    unit_numbers,
    units_of,
)
from regraft.training.task import ResolvedSettings

HELD_OUT_SHARE, FOLDS = 0.1, 5
ROLES = {GROUP: "group", TIME: "time", STRATUM: "stratify", WEIGHT: "weight"}


def read_run_data(
    recipe: TabularRecipe, read: Callable[[Any, Any, str], RawTable], splits: Splits
) -> tuple[Rows, dict[str, Rows], ResolvedSettings]:
    """An ensemble that is given no rows to evaluate on is judged on its training rows, by nested folds."""
    data, seed = recipe.data, recipe.train.seed
    _check(recipe)
    saved = saved_columns(splits.manifest)
    table, share = read(data.train, data, "train"), eval_fraction(data.eval)
    roles = {key: find_column(name, table) for key, setting in ROLES.items() if (name := getattr(data, setting))}
    given = recipe.input_features and list(map(InputFeature.model_validate, recipe.input_features))
    no_inputs = [roles[key] for key in (GROUP, WEIGHT) if key in roles]
    inputs, outputs, columns = choose_columns(table, given, recipe.output_features, recipe.types, no_inputs, saved)
    if TIME in roles and not saved:  # A run that goes on has its split already.
        check_zones(roles[TIME], table.cells(roles[TIME]))
    if recipe.loss.function and any(feature.loss or feature.class_weights for feature in outputs):
        raise SettingsError("A target's `loss` and `class_weights` have no effect with loss.function.")
    inputs, targets = recipe.with_encoders(inputs), [feature.name for feature in outputs]
    needed = [feature.name for feature in inputs if feature.missing == "drop"]
    rows, given_sides = table.read(table_shape(list(columns.values()), roles, needed))
    training = with_targets(Rows(of_split(rows, given_sides, "train")), targets, table.name).values
    held_out = {"": of_split(rows, given_sides, "validation") if data.eval is None else []}
    if unused := len(given_sides) - given_sides.count("train") - len(held_out[""]):
        log.info("%d rows are not used, by their %s.", unused, table.split_column)
    target_columns, size = [columns[name] for name in targets], len(training)
    quality = recipe.quality_for(training, target_columns)
    twins = Twins([columns[feature.name] for feature in inputs], target_columns, training)
    divider = Divider(splits, twins, target_columns[0], seed)
    if data.test:
        training, held_out["test"] = divider.hold_out("test", training, data.test)
    if share or (data.eval is None and not held_out[""] and (quality == "fast" or data.time)):
        training, held_out[""] = divider.hold_out("eval", training, (share or HELD_OUT_SHARE) * size / len(training))
        log.info("Holding out %s%d rows to evaluate on.", "the latest " if data.time else "", len(held_out[""]))
    for feature in inputs:
        if feature.encoder and isinstance(column := columns[feature.name], Text):
            column.ngrams.longest = feature.encoder.ngrams or 0
    schema = fit_schema(inputs, outputs, columns, training, [row for own in held_out.values() for row in own])
    schema = replace(schema, split_column=table.split_column)
    if data.eval is not None and share is None:
        other = read(data.eval, data, "test")
        its_roles = {key: name for key, name in roles.items() if key != STRATUM and name in other.columns}
        held_out[""] = rows_to_evaluate(other, table_shape(schema.columns, its_roles, needed), "validation").values
    if shared := {row.get(GROUP) for row in training} & {row.get(GROUP) for row in held_out[""]} - {None}:
        raise DataError(
            f"data.group: {min(map(str, shared))!r} has rows both to train on and to evaluate on, as they are given."
        )
    judged = {name: with_targets(Rows(own), targets, "The held-out data") for name, own in held_out.items() if own}
    if "" in judged and not any(t.encode([row[t.name] for row in judged[""].values])[1].any() for t in schema.targets):
        unseen = sorted({repr(row[targets[0]]) for row in judged[""].values})
        raise DataError(f"Every held-out {targets[0]!r} is a class that training lacks: {', '.join(unseen):.200}.")
    judged = {name: divider.grouped(held) for name, held in judged.items()}
    if "" in judged and quality == "fast":
        judged[""] = replace(judged[""], folds=divider.calibration_folds(judged[""].values))
    if "" not in judged and quality == "best":
        judged = {"": replace(divider.grouped(Rows(training)), twin_keys=None), **judged}
    if "" not in judged and (chosen := [feature.name for feature in outputs if isinstance(feature.threshold, str)]):
        raise SettingsError(f"The threshold of {chosen[0]!r} is chosen on held-out rows. Give them as data.eval.")
    if quality == "best":
        found = recipe.for_ensemble(inputs)
    else:
        found = recipe.for_network(inputs, len(training), "" in judged)
        for column in schema.inputs:
            if isinstance(column, Number) and not column.is_restored and (ramps := found["combiner"].ramps):
                column.fit_ramps([row[column.name] for row in training if row[column.name] is not None], ramps)
    division = divider.folds(training) if quality == "best" else None
    trained = Rows(training, rows.skipped, schema, rows.column_usage, twin_keys=twins.keys, folds=division)
    return trained, judged, found | {"output_features": outputs}


@dataclass(frozen=True)
class Divider:
    """Makes each of a run's splits once, and stores it with the run."""

    splits: Splits
    twins: Twins
    target: Column
    seed: int

    def hold_out(self, name: str, rows: Values, share: float) -> tuple[Values, Values]:
        sides = self.splits.get(name, rows, partial(hold_out, rows, self.twins, self.target, share, self.seed))
        if unused := int((sides == UNUSED).sum()):
            log.info("%d of the latest rows repeat earlier ones, and are left out.", unused)
        return list(compress(rows, sides == TRAINED)), list(compress(rows, sides == HELD_OUT))

    def folds(self, rows: Values) -> NDArray[np.int32]:
        return self.splits.get("folds", rows, partial(folds, rows, self.twins, self.target, FOLDS, self.seed))

    def calibration_folds(self, rows: Values) -> NDArray[np.int32]:
        def make() -> NDArray[np.int64]:
            units = stratified(rows, units_of(rows, self.twins), self.target, np.random.default_rng(self.seed))
            return dealt(units, FOLDS)

        return self.splits.get("calibration folds", rows, make)

    def grouped(self, rows: Rows) -> Rows:
        return replace(rows, twin_keys=self.twins.keys, groups=unit_numbers(units_of(rows.values, self.twins)))


def _check(recipe: TabularRecipe) -> None:
    data = recipe.data
    if data.columns:
        raise SettingsError("A table's columns are named by input_features and output_features, not data.columns.")
    if any(any(named_sets(getattr(data, key), key)) for key in ("train", "eval")):
        raise SettingsError("A table model has one data.train and one data.eval. Give several files as a list.")
    if len(ways := [key for key in ("group", "time", "stratify") if getattr(data, key)]) > 1:
        raise SettingsError(f"data.{ways[0]} and data.{ways[1]} would each decide the split. Give one of them.")
    if str(recipe.train.best_metric).startswith("test/") and data.test:
        raise SettingsError("The rows of data.test choose nothing, so train.best_metric cannot be of them.")
    if (eval_fraction(data.eval) or HELD_OUT_SHARE) + (data.test or 0) >= 1 and data.test:
        raise SettingsError("data.eval and data.test together leave no rows to train on.")
