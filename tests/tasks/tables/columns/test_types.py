from datetime import date, datetime

import numpy as np
import pytest
import torch

from regraft.data import cells
from regraft.data.spelling import Spelling, Spellings
from regraft.tasks.tables.columns.inference import guess_type
from regraft.tasks.tables.columns.targets import ClassTarget, TargetFit
from regraft.tasks.tables.columns.types import Binary, Category, Number, Set

RANGE = range(200)


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("code", [f"X{i % 40}" for i in RANGE], "category"),
        ("note", [f"sentence number {i} is here" for i in RANGE], "text"),
        ("note", [f"今天的天气很好{i}我们出去玩" for i in RANGE], "text"),
        ("row", [str(i) for i in RANGE], None),
        ("Customer ID", [7 * i + 1000 for i in RANGE], None),
        ("order", [f"A-{i * 31:05}" for i in RANGE], None),
        ("Kundennr.", [1001 + i for i in RANGE], None),
        ("S.No.", [1 + i for i in RANGE], None),
        ("dose_mg", [1 + i * 7 % 200 for i in RANGE], "number"),
        ("atomic_number", [1 + i for i in RANGE], "number"),
        ("SNR", [1 + i for i in RANGE], "number"),
        ("formula", [f"C{i}H{2 * i + 2}" for i in RANGE], "text"),
        ("boat", [*map(str, range(1, 17)), "A", "D"] * 5, "category"),
        ("year", [1950 + i for i in range(70)], "number"),
        ("Empfohlen", ["ja", "nein"] * 9, "binary"),
        ("notes", [""] * 200, None),
        ("price", [7 * i + 1000 for i in RANGE], "number"),
        ("price", [f"${i * 100:,}.50" if i % 3 else "NA" for i in RANGE], "number"),
        ("constant", [1] * 200, "number"),
        ("Clothing ID", [i % 30 for i in RANGE], "category"),
        ("agent", [f"{i % 9:03}" for i in RANGE], "category"),
        ("country", ["NA", "DE", "FR", "NA"] * 50, "category"),
        ("city", ["Paris, France", "Lyon, France", "Rome, Italy", "Bari, Italy"] * 50, "category"),
        ("member", ["Yes", "no", ""] * 9, "binary"),
        ("member", [1.0, 0.0, None] * 9, "binary"),
        ("day", [f"{i % 28 + 1}/03/2025" for i in RANGE], "date"),
        ("day", [date(2025, 1, i % 28 + 1) for i in RANGE], "date"),
        ("version", [f"1.{i % 4 + 1}.10" for i in RANGE], "category"),
        ("tags", ["a, b", "b", "c, a, b", "c", "a, c"] * 40, "set"),
        ("tags", [["a"], ["a", "b"]] * 9, "set"),
        ("point", [f"{i / 7:.2f} {i / 3:.2f}" for i in RANGE], "vector"),
        ("point", [f"[{i}, 2]" for i in RANGE], "vector"),
    ],
)
def test_a_columns_type_is_told_from_its_cells(name, column, expected):
    assert guess_type(name, column, target=False).type == expected


def test_a_few_whole_numbers_are_classes_only_as_a_target():
    stars = [i % 5 + 1 for i in RANGE]
    assert [guess_type("Rating", stars, target).type for target in (True, False)] == ["category", "number"]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (["3,5", "1,250", "1.000"], [3.5, 1.25, 1000]),
        (["3.5", "1,250", "1.000"], [3.5, 1250, 1]),
        (["1.234,5", "12 €", "\u22121 000"], [1234.5, 12, -1000]),
        (["-$1,234.50", "45%", "1e3", ".5"], [-1234.5, 0.45, 1000, 0.5]),
    ],
)
def test_numbers_are_read_as_their_column_spells_them(column, expected):
    spelling = Spellings([{"x": cell} for cell in column], Spelling()).of("x")
    assert [cells.number(cell, "x", spelling) for cell in column] == expected


@pytest.mark.parametrize(
    "written", ["2025-03-04", "2025/3/4", "04.03.2025", "4 March 2025", "Mar 4, 2025", "04-Mar-25", "2025-03-04T00:00Z"]
)
def test_ordinary_date_spellings(written):
    assert cells.timestamp(written, "day") == datetime(2025, 3, 4)


def test_an_ambiguous_cell_is_settled_by_its_column_or_by_a_setting_and_never_guessed():
    def read(other, given=None):
        spelling = Spellings([{"x": "03/04/2025"}, {"x": other}], Spelling(dates=given)).of("x")
        return cells.timestamp("03/04/2025", "x", spelling).month

    assert (read("13/04/2025"), read("04/13/2025"), read("", "month_first")) == (4, 3, 3)
    with pytest.raises(cells.BadRow, match=r"03 April or 04 March.*data\.dates"):
        read("05/06/2025")
    with pytest.raises(cells.BadRow, match=r"1234 or 1\.234.*data\.decimal"):
        cells.number("1,234", "x")


def test_only_a_column_that_cannot_hold_text_takes_na_as_missing():
    assert [column.read("NA") for column in (Number(name="x"), Category(name="x"), Set(name="x"))] == [
        None,
        "NA",
        ["NA"],
    ]


def test_a_category_has_ids_for_unknown_and_missing():
    column = Category(name="x")
    column.fit(["a", "a", "once"], target=False)
    assert column.features(["a", "once", "new", None]).counts.indices.tolist() == [0, 1, 1, 2]


def test_calibration_undoes_overconfidence_and_class_weights():
    random = np.random.default_rng(0)
    logits = torch.tensor(random.normal(-1, 1.5, 20_000))
    gold = (torch.tensor(random.random(20_000)) < logits.sigmoid()).long()
    target = ClassTarget(Binary(name="y"), TargetFit(class_weights=[1, 4]))
    outputs = (3 * logits + np.log(4))[:, None]
    target.calibrate(outputs, gold, torch.ones(len(gold)))
    assert (target.probabilities(outputs)[:, 1] - logits.sigmoid()).abs().max() < 0.02
    assert (target.choices(outputs) == (logits.sigmoid() > 0.2)).float().mean() > 0.98
