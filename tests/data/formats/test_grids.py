import json
import zipfile
from datetime import datetime
from pathlib import Path

import openpyxl
import pytest

from regraft.core.errors import DataError, SettingsError
from regraft.core.outputs import Output
from regraft.core.settings import read_recipe
from regraft.data.formats.by_suffix import read_file
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.reader import read_examples
from regraft.data.shapes.retrieval import SCORED_PAIRS
from regraft.data.writers import write_rows

CLEAN = [("NA", "café, or tea", 1.25), ("007", "null", 3.5), ("a; b", "two\nlines", 4.0)]
COMMAS = 'text1,text2,score\nNA,"café, or tea",1.250\n007,null,3.5\na; b,"two\nlines",4\n'
SEMICOLONS = 'text1;text2;score\nNA;café, or tea;1,250\n007;null;3,5\n"a; b";"two\nlines";4\n'
OBJECTS = [dict(zip(("text1", "text2", "score"), row, strict=True)) for row in CLEAN]


def read(name, content=None, **settings):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_examples(name, [SCORED_PAIRS], ReadingSettings(**settings), "train").rows)


@pytest.mark.parametrize(
    "content",
    [
        COMMAS,
        SEMICOLONS,
        "\ufeff" + SEMICOLONS.replace("\n", "\r\n"),
        "sep=;\n" + SEMICOLONS,
        "Pairs\n" + SEMICOLONS,
        "Pairs, as of March;;\n;;\n" + SEMICOLONS + ";;\n\n",
        "Our pairs\nExported on Monday\n\n" + COMMAS,
        "\n\n" + COMMAS.replace("text1,text2,score", " Text1 ,TEXT2,Score ").replace("3.5\n", "3.5\n,,\n\n"),
    ],
)
def test_a_csv_gives_the_clean_files_rows(content):
    assert read("t.csv", content) == CLEAN


@pytest.mark.parametrize("name", ["t.json", "t.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_under_either_name(name, indent):
    assert read(name, "\ufeff" + json.dumps(OBJECTS, indent=indent)) == CLEAN


def test_a_workbook_with_a_title_and_several_sheets():
    book = openpyxl.Workbook()
    for row in (["Pairs"], [], ["text1", "text2", "score"], *CLEAN[:2], [], CLEAN[2]):
        book.active.append(row)
    book.create_sheet("Empty")
    book.save("t.xlsx")
    assert read("t.xlsx") == CLEAN
    book.create_sheet("Notes").append(["a note"])
    book.save("t.xlsx")
    with pytest.raises(DataError, match=r"'Sheet', 'Notes'.*data\.sheet"):
        read("t.xlsx")
    assert read("t.xlsx", sheet="Sheet") == CLEAN


@pytest.mark.parametrize(
    ("content", "message", "setting"),
    [
        (COMMAS.encode("cp1252"), "not UTF-8", {"encoding": "cp1252"}),
        (COMMAS.encode("utf-16"), "not UTF-8", {"encoding": "utf-16"}),
        ("made by,us,today\n" + COMMAS, "no column for", {"header": 2}),
    ],
)
def test_what_cannot_be_told_is_settled_by_a_setting(content, message, setting):
    with pytest.raises(DataError, match=message):
        read("t.csv", content)
    assert read("t.csv", **setting) == CLEAN


def test_a_number_that_could_be_two_is_not_guessed():
    with pytest.raises(DataError, match=r"line 2: score is 1,250.*data\.decimal"):
        read("t.csv", "text1;text2;score\na;b;1,250\n")
    assert [read("t.csv", decimal=mark)[0].score for mark in ("comma", "point")] == [1.25, 1250]


def test_a_single_column_keeps_its_separators():
    Path("t.csv").write_text("text\none; two\nthree; four\n")
    assert [record.cells for record in read_file(Path("t.csv"))] == [{"text": "one; two"}, {"text": "three; four"}]


def test_input_past_a_limit_is_refused(monkeypatch):
    with pytest.raises(DataError, match="line 1: it is nested over 64"):
        read("t.jsonl", '{"text1":' + "[" * 70 + "]" * 70 + "}")
    with zipfile.ZipFile("t.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 2000)
    monkeypatch.setattr("regraft.data.formats.workbooks.MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(DataError, match="unpacks to over"):
        read("t.xlsx")
    bomb = "k0: &k0 [a, a]\n" + "".join(f"k{i}: &k{i} [{f'*k{i - 1}, ' * 9}]\n" for i in range(1, 12))
    for text in (bomb, "a: " + "[" * 40 + "]" * 40, "a: &a [*a]"):
        Path("r.yaml").write_text(text)
        with pytest.raises(SettingsError, match="over the limit"):
            read_recipe("r.yaml")


def test_text_never_becomes_a_formula():
    rows = [{"=name": text, "day": datetime(2025, 3, 4)} for text in ("=1+1", "@SUM(A1)", "-2+3", "-2,5", "a\x07")]
    write_rows(rows, Output("t.xlsx"))
    cells = [row[0] for row in openpyxl.load_workbook("t.xlsx").active.iter_rows()]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [cell.value for cell in cells[:3]] == ["=name", "=1+1", "@SUM(A1)"]
    assert next(read_file(Path("t.xlsx"))).cells["day"] == datetime(2025, 3, 4)
    write_rows(rows, Output("t.csv"))
    assert Path("t.csv").read_text().count("'") == 4
    assert [record.cells["=name"] for record in read_file(Path("t.csv"))] == [row["=name"] for row in rows]
