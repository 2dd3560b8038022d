"""Tables as they are really kept."""

import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.datasets import load_digits

import regraft
from regraft.errors import DataError

import tiny

SIZES = np.random.default_rng(0).normal(size=60).round(2)


def fit(rows, target="y", output="run", **settings):
    rows = pd.DataFrame({"y": SIZES[::-1] * 3} | rows) if isinstance(rows, dict) else rows
    usual = {"data.train": rows, "train.max_steps": 1}
    return regraft.train(task="tabular", output=output, output_features=target, **usual | settings)


def test_a_count_that_was_0_or_1_in_training_may_be_2_later(caplog):
    never, once, twice = fit({"claims": [0, 1] * 30}).predict({"claims": [0, 1, 2]})["y_prediction"]
    assert never != pytest.approx(once) == twice and "1 values of 'claims' lie far beyond" in caplog.text


def test_digits_whose_corners_are_nearly_always_blank():
    frame = load_digits(as_frame=True).frame
    model = fit(frame[:300], "target", **{"train.max_steps": 100})
    assert regraft.evaluate(model, frame[300:])["target/accuracy"] > 0.7


def test_labels_that_differ_in_case_are_one_and_words_for_missing_are_none(caplog):
    rows = {"x": SIZES, "mood": ["positive", "positive", "Positive", "POSITIVE", "negative", "negative"] * 10}
    rows["pet"] = ["cat", "dog", "NaN", "None", "NULL", "cat"] * 10
    rows["harm"] = ["None", "Mild", "CPAP"] * 20
    model = fit(rows, ["mood", "pet", "harm"])
    classes = [set(target.names) for target in model.schema.targets]
    assert classes == [{"positive", "negative"}, {"cat", "dog"}, {"None", "Mild", "CPAP"}]
    assert "differ only in case are one" in caplog.text and "mean missing (30 cells)" in caplog.text
    assert regraft.evaluate(model, pd.DataFrame(rows | {"y": 0}))["pet/count"] == 30
    assert len(fit(rows, "mood", "apart", **{"data.verbatim": True}).schema.targets[0].names) == 4


def test_case_is_kept_where_nothing_else_differs_and_a_fill_is_no_spelling():
    rows = {"x": SIZES, "gene": ["A", "a"] * 30, "paid": ["yes", "no", None] * 20}
    gene, paid = fit(rows, ["gene", {"name": "paid", "fill": False}]).schema.targets
    assert (sorted(gene.names), paid.column.written(False)) == (["A", "a"], "no")


def test_names_of_pictures_that_are_not_there_are_pointed_out(caplog):
    fit({"x": SIZES, "photo": [f"p/{row}.png" for row in range(60)]})
    assert "'photo' names pictures, such as 'p/0.png', but they are not under" in caplog.text


def test_held_out_labels_that_training_lacks_are_named_and_count_against_it(caplog):
    rows = pd.DataFrame({"x": SIZES, "pet": ["cat", "dog", "owl"] * 20})
    fit(rows, "pet", **{"data.eval": rows[:4].assign(pet=["yak", "yak", "yak", "cat"])})
    assert "'yak' (3)" in caplog.text and tiny.read_metrics(Path("run"))[1][-1]["eval"]["loss"] > 5
    with pytest.raises(DataError, match="a class that training lacks: 'yak'"):
        fit(rows, "pet", "other", **{"data.eval": rows[:4].assign(pet="yak")})


def test_a_workbook_gets_the_number_that_was_read(cli):
    Path("t.csv").write_text("km;y\n" + "".join(f"1.{234 + i};{i},5\n" for i in range(30)))
    fit("t.csv")
    assert cli("predict", "run", "t.csv", "-o", "out.xlsx")[0] == 0
    assert openpyxl.load_workbook("out.xlsx").active["A2"].value == 1234


@pytest.mark.parametrize(
    ("form", "factor"),
    [
        ("({:.2f})", -1),
        ("{:.2f}-", -1),
        ("₹ {}", 1),
        ("$({:,.2f})", -1),
        ("{} zł", 1),
        ("Rs. {}", 1),
        ("₩{}", 1),
        ("CHF {}", 1),
    ],
)
def test_money_is_a_number(form, factor):
    amounts = np.arange(500, 560) * 3
    [column] = fit({"paid": list(map(form.format, amounts))}, **{"data.eval": [{"paid": 1, "y": 1}]}).schema.inputs
    assert (column.type, column.mean) == ("number", [pytest.approx(factor * amounts.mean())])


def test_a_spreadsheets_serial_dates_are_dates():
    days = pd.date_range("2025-01-01", periods=60, freq="5D")
    serials = (days - datetime(1899, 12, 30)).days
    model = fit({"order date": serials})
    assert model.schema.inputs[0].type == "date"
    first, second = (model.predict({"order date": own})["y_prediction"].tolist() for own in (days, serials))
    assert first == second


def test_a_year_of_two_digits_is_found_from_the_column_or_asked_for():
    days = pd.date_range("2025-11-02", periods=60)
    found, expected = (fit({"day": own}, output=name) for name, own in (("a", days.strftime("%y-%m-%d")), ("b", days)))
    assert found.predict({"day": days}).equals(expected.predict({"day": days}))
    with pytest.raises(DataError, match="25 December 2031 or 31 December 2025"):
        expected.predict([{"day": "25-12-31"}])


def test_an_input_far_beyond_those_of_training_is_counted(caplog, cli):
    model = fit({"x": SIZES})
    model.predict([{"x": 3}])
    assert "far beyond" not in caplog.text
    model.predict([{"x": 300}, {"x": 1}, {"x": -300}])
    assert "2 values of 'x' lie far beyond" in caplog.text
    assert "1 values of 'x' lie far" in cli("predict", "run", tiny.write_jsonl(Path("t.jsonl"), [{"x": 300}]))[2]


MANY_LABELS = """
import json, resource, numpy as np, regraft
def peak(rows, labels):
    random = np.random.default_rng(0)
    tags = np.char.add("t", random.integers(labels, size=(rows, 3)).astype(str)).tolist()
    data = {"train": [{"x": random.random(), "tags": own} for own in tags]}
    model = regraft.train(task="tabular", data=data, output_features="tags", train={"max_steps": 2}, output=str(rows))
    return model.schema.targets[0].width, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([peak(100, 5), peak(60_000, 9000)]))
"""


@pytest.mark.thorough
def test_memory_follows_the_labels_that_are_present():
    printed = subprocess.run([sys.executable, "-c", MANY_LABELS], capture_output=True, check=True).stdout
    (_, before), (labels, after) = json.loads(printed)
    assert labels == 9000 and after - before < 60_000 * 9000  # A dense table would take 4 bytes for each.
