"""A workbook's cells are read as a spreadsheet shows them, or are refused."""

import zipfile
from pathlib import Path

import openpyxl
import pytest

from regraft.data.formats.by_suffix import read_file


def read(rows, merged=(), **replacements):
    """`replacements` edit the XML, to be as other programs write it."""
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for area in merged:
        book.active.merge_cells(area)
    book.save("written.xlsx")
    with zipfile.ZipFile("written.xlsx") as written, zipfile.ZipFile("t.xlsx", "w") as edited:
        for name in written.namelist():
            text = written.read(name).decode().replace("<v></v>", "<v />").replace("<v/>", "<v />")
            for old, new in replacements.values():
                text = text.replace(old, new)
            edited.writestr(name, text)
    return [record.problem or record.cells for record in read_file(Path("t.xlsx"))]


def test_each_cell_of_a_merged_area_has_its_value_and_a_merged_title_stays_a_title():
    rows = [["Sales"], ["region", "a", "b"], ["north", 1, 2], [None, 3], [None, 4, 5], ["south", None, 6]]
    assert read(rows, ["A1:C1", "A3:A5", "B4:C4"]) == [
        {"region": "north", "a": 1, "b": 2},
        {"region": "north", "a": 3, "b": 3},
        {"region": "north", "a": 4, "b": 5},
        {"region": "south", "a": None, "b": 6},
    ]


COMPUTED = {"by_a_spreadsheet": ('fullCalcOnLoad="1"', "")}


@pytest.mark.parametrize(
    ("replacements", "value"),
    [
        ({}, "refused"),
        ({"placeholder": ("<v />", "<v>0</v>")}, "refused"),
        ({"saved": ("<v />", "<v>0</v>")} | COMPUTED, 0),
        ({"saved": ("<v />", "<v>2.5</v>")}, 2.5),
        ({"empty_text": ('<c r="B3">', '<c r="B3" t="str">')} | COMPUTED, None),
    ],
)
def test_a_formula_is_its_saved_value_and_with_none_is_refused_by_its_cell(replacements, value):
    first, second = read([["raw", "x"], [10, 1], [10, "=A3/10"]], **replacements)
    assert first == {"raw": 10, "x": 1}
    assert "formula in B3 has no saved value" in second if value == "refused" else second == {"raw": 10, "x": value}
