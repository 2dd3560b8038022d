"""Intervals that follow their row, a target's range, and skewed targets."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import regraft
from regraft.tasks.tables.columns.intervals import Intervals, Sample
from regraft.tasks.tables.columns.targets import NumberTarget, TargetFit
from regraft.tasks.tables.columns.types import Binary, Number
from regraft.tasks.tables.ensemble import log_scale
from regraft.tasks.tables.schema_fitting import _limits

INPUTS = [Binary(name="unsure")]


def prices(count, seed=0):
    """The error grows with the price, and is three times as large where `unsure`."""
    random = np.random.default_rng(seed)
    (size, place, noise), unsure = random.normal(size=(3, count)), random.random(count) < 0.3
    expected = np.exp(3 + 0.8 * size + 0.6 * place)
    price = expected * np.exp(noise * np.where(unsure, 0.3, 0.1))
    return pd.DataFrame({"size": size, "place": place, "unsure": unsure, "expected": expected, "price": price})


def sample(table):
    return Sample(table.to_dict("records"), table["expected"].to_numpy(), table["price"].to_numpy())


def is_covered(intervals, new, level):
    low, high = intervals.margins(INPUTS, new.rows, new.predicted, level).T
    return pd.Series((low <= new.truth - new.predicted) & (new.truth - new.predicted <= high))


def fit(rows, target="price", output="run", **settings):
    settings |= {"data.train": rows, "input_features": ["size", "place", "unsure"], "output_features": [target]}
    return regraft.train(task="tabular", output=output, **settings)


@pytest.mark.parametrize("level", [0.5, 0.9])
def test_the_level_holds_in_each_fifth_and_for_each_kind_of_row(level):
    intervals, new = Intervals.fit(INPUTS, sample(prices(4000)), 1.0), prices(10_000, 1)
    covered = is_covered(intervals, sample(new), level)
    for groups in (pd.qcut(new["expected"], 5, labels=False), new["unsure"]):
        assert covered.groupby(groups).mean().to_numpy() == pytest.approx(level, abs=0.05)


@pytest.mark.parametrize("shaped_by_training", [False, True])
def test_few_held_out_rows_give_the_level_on_average(shaped_by_training):
    new, coverages, table = sample(prices(500, 100)), [], prices(20_000, 101)
    memorised = table[:400].assign(price=lambda rows: 0.9 * rows["expected"] + 0.1 * rows["price"])
    trained = Intervals.fit(INPUTS, sample(memorised), 1.0)
    for start in range(400, 400 + 40 * 29, 29):
        held_out = sample(table[start : start + 29])
        intervals = trained.model_copy(deep=True) if shaped_by_training else Intervals.fit(INPUTS, held_out, 1.0)
        if shaped_by_training:
            intervals.conformalize(INPUTS, held_out)
        coverages.append(is_covered(intervals, new, 0.9).mean())
    assert np.mean(coverages) == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize("count", [1, 9, 1000])
@pytest.mark.parametrize("error", [0.0, 2.0])
def test_equal_predictions_and_equal_errors_give_an_interval_around_the_prediction(count, error):
    rows = sample(prices(count).assign(expected=5.0, price=5 + error))
    intervals = Intervals.fit(INPUTS, rows, 1.0)
    low, high = intervals.margins(INPUTS, rows.rows, rows.predicted, 0.5).T
    assert (low <= 0).all() and high == pytest.approx(error, abs=1e-3)


@pytest.mark.parametrize(
    ("numbers", "limits"),
    [
        (np.linspace(-1, 1, 200), (None, None)),
        (np.linspace(3, 500, 200), (0, None)),
        (np.linspace(-9, -1, 200), (None, 0)),
        (np.linspace(0.1, 0.99, 200), (0, 1)),
        (np.linspace(20, 99, 200), (0, 100)),
        (np.arange(200) % 5 + 1, (1, 5)),
    ],
)
def test_a_targets_range(numbers, limits):
    assert _limits(numbers, may_grow=False) == limits
    assert _limits(numbers, may_grow=True)[1] in (None, 0)


def test_a_model_of_an_earlier_release_keeps_its_intervals():
    target = NumberTarget(Number(name="y", mean=[5], deviation=[1]), TargetFit(residuals=[1, 2, 7], residual_count=3))
    assert target.interval([], [{}], [5.0], 0.75).tolist() == [[-2, 12]]


@pytest.mark.parametrize("quality", ["best", pytest.param("fast", marks=pytest.mark.thorough)])
def test_a_skewed_price_needs_no_setting(quality):
    rows, new = prices(2000), prices(4000, 1)
    settings = {"quality": quality, "data.eval": prices(500, 2)}
    settings |= {"callbacks": [lambda record: record["step"] >= 2]} if quality == "best" else {}
    fit(rows, **settings)
    model, plain = regraft.load("run"), fit(rows, {"name": "price", "loss": "squared"}, "plain", **settings)
    assert regraft.evaluate(model, new)["price/rmse"] < regraft.evaluate(plain, new)["price/rmse"]
    predicted = model.predict(new, interval=0.9)
    covered = new["price"].between(predicted["price_low"], predicted["price_high"])
    fifths = pd.qcut(predicted["price_prediction"], 5, labels=False)
    assert covered.groupby(fifths).mean().between(0.85, 0.95).all()
    assert predicted["price_prediction"].mean() == pytest.approx(new["price"].mean(), rel=0.03)
    far = pd.concat([new, new[:2].assign(size=[-1e6, 1e6])])
    for ends in (either.predict(far, interval=0.9) for either in (model, plain)):
        assert ends["price_low"].min() >= 0 and np.isfinite(ends["price_high"]).all()
        assert ends["price_prediction"].between(ends["price_low"], ends["price_high"]).all()
    assert not any(repr(value) in json.dumps(model.schema.as_json()) for value in rows["size"][:200])
    assert Path("run/report.html").read_text().count("What moves price") == 2


def test_a_skewed_sum_with_zeros_and_gaps_stays_on_its_own_scale():
    rows = prices(200).assign(size=lambda rows: rows["expected"])
    rows["price"] = (rows["size"] - 5).clip(lower=0).mask(rows.index < 9)
    model = fit(rows, callbacks=[lambda record: record["step"] >= 2], **{"data.eval": rows[-20:]})
    assert model.schema.targets[0].column.skewed and log_scale.KEY not in model.ensemble.members[0]["linear"].tensors
    assert regraft.evaluate(model, rows, interval=0.9)["price/r2"] > 0.99
