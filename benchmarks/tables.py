"""Table models beside CatBoost, a linear model on TF-IDF, and AutoGluon at the same time limit.

The figure is RMSE for a number and log loss for a class, on test rows. Each side runs in a process of its own, and the
peers in the Python of `--peers`, which needs autogluon.tabular[lightgbm,catboost,xgboost,fastai] and openpyxl.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from public_tables import DEVELOPMENT, REPORTED, TABLES, Table


def ours(table: Table, train: pd.DataFrame, test: pd.DataFrame, settings: dict[str, Any]) -> Any:
    import regraft

    logging.getLogger("regraft").setLevel(logging.WARNING)
    regraft.tune_process()
    target = {"name": table.target, "type": "number" if table.is_number else None}
    settings = {"output_features": [target], "output": "run", "overwrite": True, **settings}
    model = regraft.train(task="tabular", data={"train": train}, **settings)
    predictions = model.predict(test, probabilities=not table.is_number)
    if table.is_number:
        return predictions[f"{table.target}_prediction"]
    return predictions[[f"{table.target}_probability_{name}" for name in sorted(train[table.target].unique())]]


def catboost(table: Table, train: pd.DataFrame, test: pd.DataFrame, limit: float) -> Any:
    """With its defaults. It is told which columns are texts."""
    import catboost

    words = [name for name in test if not pd.api.types.is_numeric_dtype(test[name])]
    options = {"cat_features": [name for name in words if name not in table.texts], "text_features": list(table.texts)}
    model = (catboost.CatBoostRegressor if table.is_number else catboost.CatBoostClassifier)(verbose=0, **options)
    inputs, new = (split[test.columns].fillna(dict.fromkeys(words, "")) for split in (train, test))
    model.fit(inputs, train[table.target], callbacks=[Deadline(time.monotonic() + limit)])
    return model.predict(new) if table.is_number else model.predict_proba(new)


class Deadline:
    def __init__(self, end: float) -> None:
        self.end = end

    def after_iteration(self, info: Any) -> bool:
        return time.monotonic() < self.end


def linear(table: Table, train: pd.DataFrame, test: pd.DataFrame, limit: float) -> Any:
    """On TF-IDF bigrams and all other columns, with its penalty cross-validated."""
    from sklearn import compose, impute, linear_model, model_selection, pipeline, preprocessing
    from sklearn.feature_extraction.text import TfidfVectorizer

    numbers = [name for name in test if pd.api.types.is_numeric_dtype(test[name])]
    words = [name for name in test if name not in numbers]
    columns = compose.make_column_transformer(
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), numbers),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [name for name in words if name not in table.texts]),
        *((TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True), name) for name in table.texts),
    )
    inputs, new = (split[test.columns].fillna(dict.fromkeys(words, "")) for split in (train, test))
    model = linear_model.Ridge() if table.is_number else linear_model.LogisticRegression(max_iter=500)
    grid = {"alpha" if table.is_number else "C": [0.03, 0.1, 0.3, 1, 3, 10, 30]}
    search = model_selection.GridSearchCV(model, grid, scoring=None if table.is_number else "neg_log_loss", cv=3)
    search.fit(columns.fit_transform(inputs), train[table.target])
    return (search.predict if table.is_number else search.predict_proba)(columns.transform(new))


def autogluon(table: Table, train: pd.DataFrame, test: pd.DataFrame, limit: float) -> Any:
    """Bagged and stacked. Its check for overfitted stacks is off, as that would take a quarter of so short a time."""
    from autogluon.tabular import TabularPredictor

    kind = {"problem_type": "regression"} if table.is_number else {"eval_metric": "log_loss"}
    options = {"dynamic_stacking": False, "ag_args_ensemble": {"fold_fitting_strategy": "sequential_local"}}
    model = TabularPredictor(table.target, path="run", verbosity=0, **kind)
    model.fit(
        train, presets="best_quality", time_limit=limit, num_cpus=int(os.environ.get("OMP_NUM_THREADS", 2)), **options
    )
    return model.predict(test) if table.is_number else model.predict_proba(test)[sorted(train[table.target].unique())]


SIDES = {
    "best": lambda table, train, test, limit: ours(table, train, test, {"time_limit": limit}),
    "fast": lambda table, train, test, limit: ours(table, train, test, {"quality": "fast"}),
    "unregularized": lambda table, train, test, limit: ours(table, train, test, {"combiner.regularized": False}),
    "linear": linear,
    "catboost": catboost,
    "autogluon": autogluon,
}


def errors_of(side: str, table: Table, train: pd.DataFrame, test: pd.DataFrame, limit: float) -> Any:
    """Each test row's squared error or log loss."""
    predictions, truth = np.array(SIDES[side](table, train, test.drop(columns=table.target), limit)), test[table.target]
    if table.is_number:
        return np.square(predictions - truth.to_numpy())
    classes = np.searchsorted(sorted(train[table.target].unique()), truth.to_numpy())
    return -np.log(predictions[np.arange(len(predictions)), classes].clip(1e-12))


def run_side(side: str, name: str, arguments: argparse.Namespace) -> None:
    train, test = TABLES[name].split(arguments.folder)
    orders = [train, *(train.sample(frac=1, random_state=seed) for seed in range(1, arguments.samples))]
    errors = [errors_of(side, TABLES[name], rows[: arguments.rows], test, arguments.limit) for rows in orders]
    np.save("errors.npy", np.mean(errors, 0))


def compare(name: str, arguments: argparse.Namespace) -> None:
    finish, first = np.sqrt if TABLES[name].is_number else np.asarray, None
    for side in arguments.sides:
        with tempfile.TemporaryDirectory() as scratch:
            python = arguments.peers if side in ("catboost", "autogluon") else sys.executable
            options = [f"--{key}={value}" for key in ("limit", "rows", "samples") if (value := getattr(arguments, key))]
            words = [arguments.folder.resolve(), *options, "--run", side, name]
            started, cold = time.monotonic(), {"REGRAFT_CACHE": scratch} if side == "best" else {}
            subprocess.run([python, Path(__file__).resolve(), *words], cwd=scratch, check=True, env=cold | os.environ)
            seconds, errors = time.monotonic() - started, np.load(Path(scratch, "errors.npy"))
        first = errors if first is None else first
        draws = np.random.default_rng(0).integers(len(errors), size=(1000, len(errors)))
        low, high = np.percentile(finish(first[draws].mean(1)) / finish(errors[draws].mean(1)), [2.5, 97.5])
        ratio = f"{arguments.sides[0]} is {finish(first.mean()) / finish(errors.mean()):.3f} of it"
        ratio += f" ({low:.3f} to {high:.3f})"
        print(f"{name}, {side}: {finish(errors.mean()):.5g} in {seconds:.0f} s; {ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="+", choices=list(TABLES), default=list(DEVELOPMENT | REPORTED))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--limit", type=float, default=120, help="in seconds")
    parser.add_argument("--rows", type=int, help="train on at most so many")
    parser.add_argument("--samples", type=int, default=1, help="average over so many draws of those")
    parser.add_argument("--ablate", action="store_true", help="measure what each member of our ensemble adds")
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--run", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        run_side(arguments.run[0], arguments.run[1], arguments)
    elif arguments.ablate:
        from table_ablation import ablate  # The peers' Python has no regraft.

        ablate(arguments.tables, arguments.folder, arguments.rows or 1000)
    else:
        for name in arguments.tables:
            compare(name, arguments)


if __name__ == "__main__":
    main()
