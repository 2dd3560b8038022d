"""`explain=true`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logit

import regraft
from regraft.tasks.tables.columns.background import fit_background
from regraft.tasks.tables.columns.schema import Schema
from regraft.tasks.tables.columns.targets import NumberTarget, TargetFit
from regraft.tasks.tables.columns.types import BACKGROUND_ROWS, Category, Number
from regraft.tasks.tables.explanation import explain

import tiny
from servers import call, serving

TARGETS = ["liked", "price", "home", "traits", "corner"]
INPUTS = ["review", "animal", "size", "tame", "seen", "places", "position"]


def totals(row, target):
    return np.add(row[f"{target}_base"], np.sum(list(row[f"{target}_contributions"].values()), 0))


def test_contributions_are_the_shapley_values_of_sums_and_products():
    cells = np.random.default_rng(0).normal(size=(BACKGROUND_ROWS + 3, 4))
    background, rows = cells[:BACKGROUND_ROWS], cells[BACKGROUND_ROWS:]

    def outputs(values):
        return [torch.from_numpy(3 * values[:, :1] + values[:, 1:2] * values[:, 2:3])]

    target = NumberTarget(Number(name="y", mean=[0], deviation=[1]), TargetFit())
    schema = Schema([Number(name=name) for name in "abcd"], [target])
    columns = explain(schema, lambda indices: outputs(np.take_along_axis(cells, indices, 0)), outputs(rows))
    for row, contributions in zip(rows, columns["y_contributions"], strict=True):
        change, middle = row - background, (row + background) / 2
        expected = [3 * change[:, 0], change[:, 1] * middle[:, 2], change[:, 2] * middle[:, 1], 0 * change[:, 3]]
        assert list(contributions.values()) == pytest.approx(np.mean(expected, 1))


def test_the_background_has_a_columns_spread_and_none_of_its_rare_values():
    number, category, sizes = Number(name="size"), Category(name="who"), np.exp(np.linspace(0, 3, 60)).tolist()
    number.fit(sizes, target=False)
    background = fit_background(number, sizes + [None] * 20, 0)
    assert background.count(None) == 2 and not {*background} & {*sizes}
    assert np.mean(list(filter(None, background))) == pytest.approx(np.mean(sizes))
    category.fit(names := ["us"] * 4 + list("abcd"), target=False)
    assert sorted(fit_background(category, names, 0)) == [""] * 4 + ["us"] * 4


@pytest.mark.parametrize(
    "settings",
    [
        {"callbacks": [lambda record: record["step"] >= 2]},
        {"train.max_steps": 60, "train.learning_rate": 0.01, "train.eval_every": 1000, "encoder.trainable": True},
        pytest.param({}, marks=pytest.mark.thorough),
    ],
    ids=["linear", "network", "ensemble"],
)
def test_every_types_contributions_add_up_in_any_batch_and_everywhere(backbone, cli, settings):
    new, data = tiny.table(6, 1), {"train": tiny.table(60), "eval": tiny.table(20, 2)}
    new[1] |= dict.fromkeys(INPUTS)
    model = regraft.train(
        task="tabular", model=backbone("bert"), data=data, output_features=TARGETS, output="run", **settings
    )
    rows = model.predict(new, explain=True).to_dict("records")
    for row in rows:
        for target in TARGETS:
            assert list(row[f"{target}_contributions"]) == INPUTS
            is_number = target in ("price", "corner")
            expected = row[f"{target}_prediction"] if is_number else logit(row[f"{target}_probability"])
            assert totals(row, target) == pytest.approx(expected, abs=1e-6)
    largest = {t: pd.DataFrame([row[f"{t}_contributions"] for row in rows]).abs().mean().idxmax() for t in TARGETS[:3]}
    assert largest["price"] in ("size", "position") and (largest["liked"], largest["home"]) == ("review", "animal")
    assert model.predict(pd.DataFrame(new)[:0], explain=True)["price_contributions"].empty

    pd.DataFrame(new[2:5]).to_json("new.jsonl", orient="records", lines=True)
    code, lines, errors = cli("predict", "run", "new.jsonl", "explain=true")
    assert code == 0, errors
    printed = json.loads(lines.splitlines()[1])
    with serving("run") as (port, _, _):
        [served] = call(port, "/predict", {"rows": new[3:4], "explain": True})[1]["predictions"]
    for other in (printed, served):
        for name in (f"{target}_contributions" for target in TARGETS):
            np.testing.assert_allclose(list(other[name].values()), list(rows[3][name].values()), atol=1e-3)
    for column in model.schema.inputs:  # As in a model of an earlier release.
        column.background = []
    [row] = model.predict(new[:1], explain=True).to_dict("records")
    assert totals(row, "price") == pytest.approx(row["price_prediction"])
