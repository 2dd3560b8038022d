"""Probabilities, intervals, splits, weights and thresholds, and the metrics beside scikit-learn's."""

import json
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.preprocessing import MultiLabelBinarizer

import regraft
from regraft.commands.train import make_recipe
from regraft.core.errors import DataError, SettingsError
from regraft.data.splits.stored import Splits
from regraft.tasks.tables.task import TabularTask

import tiny


def noisy(count, seed=0):
    random = np.random.default_rng(seed)
    x, noise = random.normal(size=(2, count))
    columns = {"x": x.round(1), "y": x + noise, "rare": x + noise > 1.5, "pair": np.c_[x + noise, 9 * noise].tolist()}
    columns["kind"] = np.array(list("abc"))[np.digitize(x + noise, [-1, 0.3])]
    columns["tags"] = [
        list(compress(["any", "high", "loud"], [True, a > 0, b > 1])) for a, b in zip(x, noise, strict=True)
    ]
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(50, size=count), "D")
    return pd.DataFrame(columns | {"w": random.random(count) * 3, "who": random.integers(20, size=count), "day": days})


def settings_for(rows, targets, **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return {"task": "tabular", "data.train": rows, "input_features": ["x"], "output_features": targets} | dotted


def fit(rows, targets, output="run", **settings):
    defaults = {"train__epochs": 4, "train__learning_rate": 1e-2, "train__batch_size": 32}
    return regraft.train(output=output, **settings_for(rows, targets, **defaults | settings))


def split_rows(rows, **settings):
    data = TabularTask.read_data(make_recipe(None, settings_for(rows, "y", quality="fast", **settings)), Splits())
    splits = {"train": data.train[""].data, **data.held_out}
    return {name: rows[rows["y"].isin([row["y"] for row in split.values])] for name, split in splits.items()}


@pytest.mark.parametrize("weight", [None, "w"])
def test_every_metric_is_scikit_learns(weight):
    model = fit(noisy(200), [{"name": "rare", "threshold": 0.3}, "y", "kind", "tags", "pair"])
    rows = noisy(150, 1)
    reported, predicted = (
        regraft.evaluate(model, rows, data={"weight": weight}),
        model.predict(rows, probabilities=True),
    )
    probabilities, sets = (
        predicted[[f"kind_probability_{name}" for name in "abc"]],
        MultiLabelBinarizer().fit(rows["tags"]).transform,
    )
    sides = {
        name: (rows[name].tolist(), predicted[f"{name}_prediction"].tolist()) for name in ("rare", "y", "kind", "pair")
    }
    sides["tags"] = sets(rows["tags"]), sets(predicted["tags_prediction"])
    decisions = {"precision": metrics.precision_score, "recall": metrics.recall_score, "mcc": metrics.matthews_corrcoef}
    decisions |= {"f1": metrics.f1_score, "balanced_accuracy": metrics.balanced_accuracy_score}
    errors = {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    weights = {"sample_weight": rows[weight] if weight else None}
    expected = {f"rare/{name}": metric(*sides["rare"], **weights) for name, metric in decisions.items()}
    expected |= {f"{t}/{name}": metric(*sides[t], **weights) for name, metric in errors.items() for t in ("y", "pair")}
    expected |= {f"{t}/accuracy": metrics.accuracy_score(*sides[t], **weights) for t in ("rare", "kind", "tags")}
    expected |= {
        "rare/roc_auc": metrics.roc_auc_score(rows["rare"], predicted["rare_probability"], **weights),
        "kind/roc_auc": metrics.roc_auc_score(rows["kind"], probabilities, multi_class="ovr", **weights),
        "kind/f1": metrics.f1_score(*sides["kind"], average="macro", **weights),
        "tags/f1": metrics.f1_score(*sides["tags"], average="micro", **weights),
    }
    chosen = predicted.explode(["tags_prediction", "tags_probability"]).dropna(subset="tags_prediction")
    chosen["right"] = [name in tags for name, tags in zip(chosen["tags_prediction"], chosen["tags"], strict=True)]
    outcomes = {"rare": (predicted, rows["rare"]), "kind": (predicted, rows["kind"] == predicted["kind_prediction"])}
    for name, (table, outcome) in (outcomes | {"tags": (chosen, chosen["right"])}).items():
        probability, counts = table[f"{name}_probability"].to_numpy(float), table[weight] if weight else 1 + 0 * outcome
        gaps = np.histogram(probability, 15, (0, 1), weights=counts * (probability - outcome))[0]
        expected[f"{name}/calibration_error"] = np.abs(gaps).sum() / counts.sum()
    not_in_sklearn = ("baseline", "count", "loss", "skipped")
    assert {k: v for k, v in reported.items() if not any(word in k for word in not_in_sklearn)} == pytest.approx(
        expected, abs=1e-6
    )


def test_the_command_gives_every_classes_probability(cli):
    fit(noisy(100), ["kind", "rare"])
    noisy(5, 1)[["x"]].to_csv("new.csv", index=False)
    lines = cli("predict", "run", "new.csv", "probabilities=true")[1].splitlines()
    assert len(lines) == 5
    for row in map(json.loads, lines):
        assert sum(row[f"kind_probability_{name}"] for name in "abc") == pytest.approx(1)
        assert row["kind_probability"] == row[f"kind_probability_{row['kind_prediction']}"]
        assert row["rare_probability_True"] == row["rare_probability"]
    assert "a target that is a number" in cli("predict", "run", "new.csv", "interval=0.9")[2]


@pytest.mark.parametrize("quality", ["fast", "best"])
def test_intervals_hold_their_share_of_new_rows(quality, one_nested_fold):
    held_out = {"data__eval": 0.8} if quality == "fast" else {}
    model, new = regraft.train(**settings_for(noisy(600), "y", quality=quality, **held_out)), noisy(3000, 1)
    for level in (0.5, 0.9):
        predicted = model.predict(new, interval=level)
        covered = new["y"].between(predicted["y_low"], predicted["y_high"]).mean()
        assert covered == pytest.approx(level, abs=0.05)
        assert regraft.evaluate(model, new, interval=level)["y/coverage"] == pytest.approx(covered)
    with pytest.raises(SettingsError, match=r"allow at most interval=0\.99"):
        model.predict(new, interval=0.9999)


def test_groups_stay_whole_and_the_latest_rows_are_held_out():
    splits = split_rows(noisy(200), data__group="who", data__test=0.2)
    assert sum(split["who"].nunique() for split in splits.values()) == 20 and sum(map(len, splits.values())) == 200
    assert len(splits["test"]) == pytest.approx(40, abs=8)
    splits = split_rows(noisy(200), data__time="day", data__test=0.2)
    assert (
        splits["train"]["day"].max() < splits[""]["day"].min() <= splits[""]["day"].max() < splits["test"]["day"].min()
    )
    with pytest.raises(DataError, match="rows both to train on and to evaluate on"):
        split_rows(noisy(50), data__group="who", data__eval=noisy(50, 1))


def test_eval_honours_the_split_column_of_training_and_two_ways_to_split_are_refused():
    rows = noisy(40).assign(fold=["train", "train", "validation", "test"] * 10)
    model = fit(rows, "y", data__split="fold")
    assert (regraft.evaluate(model, rows)["count"], regraft.evaluate(model, noisy(7))["count"]) == (10, 7)
    with pytest.raises(DataError, match="Did you mean 'fold'"):
        regraft.evaluate(model, rows, data={"split": "fodl"})
    with pytest.raises(SettingsError, match="would each decide the split"):
        split_rows(rows, data__group="who", data__time="day")


def test_a_rows_weight_counts_as_so_many_copies():
    rows = pd.DataFrame({"x": [0.0, 1, 2, 3], "y": [1.5, 0.25, 2.5, 7.5], "w": [3, 1, 0, 2]})
    defaults = {"train__learning_rate": 0, "train__epochs": 1, "model__dropout": 0, "data__eval": rows}
    model = fit(rows, [{"name": "y", "type": "number"}], data__weight="w", **defaults)
    errors = (model.predict(rows)["y_prediction"] - rows["y"]) / model.schema.targets[0].column.deviation[0]
    [step], _ = tiny.read_metrics(Path("run"))
    assert step["loss"] == pytest.approx(np.square(errors).repeat(rows["w"]).mean(), rel=1e-5)
    with pytest.raises(DataError, match="row 2"):
        fit(rows.assign(w=[1, -1, 1, 1]), "y", "other", data__weight="w")


def test_a_threshold_is_the_best_for_its_metric_on_the_held_out_rows():
    held_out = noisy(200, 1)
    predicted = fit(noisy(300), [{"name": "rare", "threshold": "f1"}], data__eval=held_out).predict(held_out)
    scores = predicted["rare_probability"]
    best = max(metrics.f1_score(predicted["rare"], scores >= threshold) for threshold in set(scores))
    assert (
        metrics.f1_score(predicted["rare"], predicted["rare_prediction"])
        == best
        > metrics.f1_score(predicted["rare"], scores > 0.5)
    )
    with pytest.raises(SettingsError, match="threshold"):
        fit(noisy(40), [{"name": "kind", "threshold": "f1"}], "other")


def test_a_set_gets_thresholds_that_find_a_label_which_is_never_likely():
    rows, new = (noisy(count, seed) for count, seed in ((600, 0), (1000, 1)))
    for table in (rows, new):
        table["tags"] = [["odd"] if x > 0 and w < 1.2 else [] for x, w in zip(table["x"], table["w"], strict=True)]

    def metrics_with(output, **keys):
        settings = settings_for(rows, [{"name": "tags", "type": "set", **keys}], data__eval=new[:20])
        model = regraft.train(output=output, callbacks=[lambda record: record["step"] >= 2], **settings)
        return regraft.evaluate(model, new)

    fitted, halved = metrics_with("fitted"), metrics_with("halved", threshold=0.5)
    assert fitted["tags/f1"] > 0.5 > 0.3 > halved["tags/f1"] and fitted["tags/calibration_error"] < 0.1
    with pytest.raises(SettingsError, match="a probability or f1"):
        metrics_with("other", threshold="mcc")
