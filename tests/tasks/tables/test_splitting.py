"""A table's held-out score is what new rows would get."""

import json
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import regraft
from regraft.commands.train import make_recipe
from regraft.core.errors import DataError, SettingsError
from regraft.data.splits.stored import Splits
from regraft.evaluation.calibration import WEAK_PRIOR
from regraft.tasks.tables.columns.targets import ClassTarget, TargetFit
from regraft.tasks.tables.columns.types import Binary, Category
from regraft.tasks.tables.ensemble import mlp
from regraft.tasks.tables.evaluation import GroundTruth
from regraft.tasks.tables.splitting import stratified_folds
from regraft.tasks.tables.task import TabularTask


@pytest.fixture(autouse=True)
def shorter_fits(short_fits, monkeypatch):
    monkeypatch.setattr(mlp, "MAX_EPOCHS", 2)


def noise(count, seed=0):
    inputs = np.random.default_rng(seed).normal(size=(count, 8)).round(3)
    return pd.DataFrame(inputs).add_prefix("x").assign(y=np.arange(count) % 2 == 0)


def recipe(rows, **settings):
    dotted = {key.replace("__", "."): value for key, value in settings.items()}
    return {"task": "tabular", "output": "run", "data.train": rows, "output_features": "y"} | dotted


def read(rows, **settings):
    data = TabularTask.read_data(make_recipe(None, recipe(rows, **settings)), Splits())
    return data.train[""].data, data.held_out


def reported(rows, **settings):
    regraft.train(overwrite=True, **recipe(rows, **settings))
    return json.loads(Path("run/run.json").read_text())["result"]["after"]


def test_houses_that_come_twice_are_scored_as_fresh_ones_are():
    def houses(count, seed):
        table = noise(count, seed)
        return table.assign(y=(50 * table["x0"] + np.random.default_rng([seed, 1]).normal(0, 100, count)).round())

    metrics = reported(pd.concat([houses(400, 0)] * 2))
    assert metrics["y/rmse"] == pytest.approx(regraft.evaluate("run", houses(1000, 1))["y/rmse"], rel=0.1)


@pytest.mark.parametrize("count_column", ["id", "line"])
def test_duplicates_share_a_fold_and_a_group_for_intervals_though_a_count_tells_them_apart(count_column):
    training, held_out = read(pd.concat([noise(40)] * 3).assign(**{count_column: range(120)}))
    for numbers in (training.folds, held_out[""].groups):
        assert (numbers.reshape(3, 40) == numbers[:40]).all()
    assert len(set(training.folds)) == 5 and len(set(held_out[""].groups)) == 40


@pytest.mark.parametrize(
    "column",
    [np.repeat(["crm", "web", "mail"], 40), pd.date_range("2025-01-01", periods=120, freq="7h"), np.arange(120) ** 2],
    ids=["source", "timestamp", "epoch"],
)
def test_duplicates_that_differ_in_where_or_when_they_were_recorded_share_a_fold(column):
    training, _ = read(pd.concat([noise(40)] * 3).assign(recorded=list(column)))
    assert (training.folds.reshape(3, 40) == training.folds[:40]).all()


def test_a_text_in_other_punctuation_or_with_another_annotator_shares_a_fold():
    notes = [f"parcel {row} came late{end}" for end in ("", ".", " !") for row in range(40)]
    table = pd.DataFrame({"note": notes, "by": np.repeat(["a", "b", "c"], 40), "y": np.arange(120) % 2 == 0})
    training, _ = read(table, encoder__backbone=False)
    assert (training.folds.reshape(3, 40) == training.folds[:40]).all()


def test_rows_of_one_city_are_no_duplicates():
    cities = pd.concat([noise(12)[["x0", "x1"]].add_prefix("city_")] * 10, ignore_index=True)
    _, held_out = read(noise(120, 1).join(cities))
    assert len(set(held_out[""].groups)) == 120


def test_rows_that_share_a_long_text_stay_together_and_boilerplate_links_nothing():
    notes = [f"the parcel {row // 2} came late and was torn" for row in range(60)]
    table = noise(100).assign(note=notes + ["I have nothing more to say about it"] * 40)
    training, _ = read(table, encoder__backbone=False)
    assert (training.folds[:60:2] == training.folds[1:60:2]).all() and len(set(training.folds[60:])) == 5


def test_rows_that_repeat_by_nature_are_on_both_sides():
    table = (noise(400)[["x0", "x1", "x2"]] > 0).assign(y=np.arange(400) % 2 == 0)
    training, held_out = read(table, quality="fast")
    assert len(held_out[""]) == 40 and all(row in training.values for row in held_out[""].values)


@pytest.mark.parametrize("repeats", [1, 2])
@pytest.mark.parametrize("sizes", [[60, 30, 2, 1], [2] * 30, [4, 4, 4, 4, 4, 1]], ids=["uneven", "pairs", "small"])
def test_folds_are_even_and_each_trains_on_every_class(sizes, repeats):
    table = noise(sum(sizes)).assign(y=np.repeat([f"class {index}" for index in range(len(sizes))], sizes))
    training, _ = read(pd.concat([table] * repeats), types={"y": "category"})
    labels = np.array([row["y"] for row in training.values])
    for fold in range(5):
        assert set(labels[training.folds != fold]) == set(labels)
    counts = pd.crosstab(labels[training.folds >= 0], training.folds[training.folds >= 0])
    assert np.ptp(counts.to_numpy(), axis=1).max() <= repeats and counts.sum().min() > counts.sum().max() / 2


@pytest.mark.parametrize("count", [2, 3, 12])
def test_each_group_is_in_one_fold_however_few_there_are(count):
    training, _ = read(noise(120).assign(who=np.arange(120) % count, y=np.arange(120) ** 0.5), data__group="who")
    assert (training.folds.reshape(-1, count) == training.folds[:count]).all()
    assert set(training.folds) == set(range(min(count, 5)))


def test_thousands_of_groups_stay_whole_and_a_rare_class_among_them_is_spread_over_the_folds():
    groups = np.arange(6000) // 2
    rows = [{"y": "rare" if row % 1200 == 1 else "common"} for row in range(6000)]
    folds = stratified_folds(rows, groups, Category(name="y"), seed=0)
    assert (folds[::2] == folds[1::2]).all() and np.bincount(folds).tolist() == [1200] * 5
    assert sorted(folds[1::1200]) == [0, 1, 2, 3, 4]


def test_with_a_time_the_folds_are_periods_that_keep_each_day_whole():
    training, _ = read(noise(200).assign(day=np.arange(200) // 4), data__time="day")
    assert training.folds.tolist() == np.repeat(range(5), 36).tolist()


def test_given_rows_that_repeat_training_rows_are_counted(caplog):
    reported(noise(40)[:30], data__eval=noise(40)[27:], train__max_steps=1)
    assert "data.eval: 3 of 13 rows repeat a training row" in caplog.text
    assert "3 held-out rows repeat a training row" in Path("run/report.html").read_text()


def test_the_rows_that_score_an_ensemble_had_no_part_in_any_of_its_choices(monkeypatch, one_nested_fold):
    """With their targets flipped, they must get the same outputs, so that the ROC AUC is mirrored."""
    monkeypatch.setattr("regraft.tasks.tables.splitting.training_folds", lambda rows, *_: np.arange(len(rows)) // 12)
    table = noise(60)
    flipped = table.assign(y=table["y"] ^ (table.index < 12))
    first, second = reported(table), reported(flipped)
    assert first["count"] == 12 and first["y/roc_auc"] != 0.5
    assert first["y/roc_auc"] + second["y/roc_auc"] == pytest.approx(1)
    assert first["y/accuracy"] + second["y/accuracy"] == pytest.approx(1)


def test_a_threshold_is_scored_on_rows_that_did_not_choose_it():
    random, accuracies = np.random.default_rng(0), []
    for _ in range(60):
        target = ClassTarget(
            Binary(name="y"), TargetFit(class_weights=[1, 1], usual=[0.5, 0.5], threshold_for="accuracy")
        )
        truth = GroundTruth([target], [{"y": row % 2 == 0} for row in range(30)])
        outputs = [target.prior_outputs() + target.prior_outputs().new_tensor(random.normal(size=(30, 1)))]
        truth.calibrate(outputs)
        folds = truth.cross_fitted(outputs, np.arange(30) // 6, WEAK_PRIOR)
        accuracies.append([truth.evaluation(outputs, folds=used).metrics["y/accuracy"] for used in ((), folds)])
    on_its_rows, cross_fitted = np.mean(accuracies, 0)
    assert on_its_rows > 0.57 and cross_fitted == pytest.approx(0.5, abs=0.03)


def test_a_network_reports_a_loss_whose_temperature_other_rows_chose():
    held_out = noise(20, 1)
    metrics = reported(
        noise(40), data__eval=held_out, train__max_steps=30, train__learning_rate=0.05, train__keep="last"
    )
    assert metrics["loss"] > regraft.evaluate("run", held_out)["loss"] + 1e-3


def test_the_latest_rows_are_held_out_whatever_their_offsets_from_utc():
    zones = [timezone(timedelta(hours=hours)) for hours in (9, -8)]
    times = [datetime(2025, 3, 4, tzinfo=UTC) + timedelta(minutes=10 * row) for row in range(100)]
    written = [time.astimezone(zones[row % 2]).isoformat() for row, time in enumerate(times)]
    table = noise(100).assign(at=written, y=np.arange(100) + 0.5)
    assert [row["y"] for row in read(table, data__time="at")[1][""].values] == table["y"][90:].tolist()
    with pytest.raises(DataError, match="zones cannot be compared"):
        read(table.assign(at=["2025-03-04T00:00:00", *written[1:]]), data__time="at")


@pytest.mark.parametrize("quality", ["fast", "best"])
@pytest.mark.thinned(2)
def test_an_interval_holds_later_rows_of_a_steady_series_and_is_refused_for_a_rising_one(quality):
    table = noise(1000)[["x0"]].assign(day=range(1000), y=noise(1000)["x0"] + noise(1000)["x1"])
    settings = {"data__time": "day", "data__eval": 0.4, "input_features": ["x0"], "quality": quality}
    reported(table[:500], **settings)
    assert regraft.evaluate("run", table[500:], interval=0.9)["y/coverage"] == pytest.approx(0.9, abs=0.05)
    reported(table.assign(y=table["y"] + table["day"] / 50)[:500], **settings)
    with pytest.raises(SettingsError, match=r"No interval of 'y' can be promised for later rows: .* too low"):
        regraft.load("run").predict(table[500:], interval=0.9)
