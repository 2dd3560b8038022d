from datetime import date, datetime
from pathlib import Path

import pytest

import regraft

CSV = """id;text;year;zip;country;price;day;model;tags;score;it's `odd`
a;owl;2023;01234;NO;9,50;31.12.2024;X' OR 1=1 --;"['bird', 'night']";1;x
b;owl owl;2024.0;1234;no;1.200,00;01.01.2025;1.10;[];2;y
c;owl cat;n/a;;SE;;15.01.2025;1.1;"['night']";3;z
"""
TYPED = [
    {"id": "a", "text": "owl", "n": 2**60 + 1, "at": datetime(2024, 12, 31, 23), "ok": True, "meta": {"lang": "de"}},
    {
        "id": "b",
        "text": "owl cat",
        "n": 2**60,
        "at": date(2025, 1, 1),
        "ok": False,
        "share": 0.5,
        "meta": {"lang": "en"},
    },
]


@pytest.fixture(scope="module")
def indexes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("filters")
    (folder / "corpus.csv").write_text(CSV)
    corpora = {"csv": folder / "corpus.csv", "typed": TYPED}
    return {name: regraft.index("bm25", corpus, folder / name, language="none") for name, corpus in corpora.items()}


@pytest.mark.parametrize(
    ("corpus", "where", "ids"),
    [
        ("csv", {"year": 2024}, "b"),
        ("csv", "{year: [2023, 2024]}", "ab"),
        ("csv", "{year: {min: 2024}}", "b"),
        ("csv", {"year": []}, ""),
        ("csv", "{}", "abc"),
        ("csv", "{zip: 01234}", "a"),
        ("csv", "{country: NO}", "a"),
        ("csv", "{model: 1.10}", "b"),
        ("csv", {"model": "X' OR 1=1 --"}, "a"),
        ("csv", {"model": "' OR ''='"}, ""),
        ("csv", {"price": {"min": 10, "max": 1200}}, "b"),
        ("csv", {"price": 9.5}, "a"),
        ("csv", "{price: [1200, 7]}", "b"),
        ("csv", {"given_score": True}, "a"),
        ("typed", {"ok": 0}, "b"),
        ("csv", "{day: 2024-12-31}", "a"),
        ("csv", "{day: {min: 2025-01, max: 2025-01}}", "bc"),
        ("csv", {"tags": "night", "id": ["b", "c"]}, "c"),
        ("csv", {"given_score": 2, "it's `odd`": "y"}, "b"),
        ("typed", {"n": 2**60 + 1}, "a"),
        ("typed", "{share: 0.50, ok: False}", "b"),
        ("typed", {"ok": True}, "a"),
        ("typed", {"at": {"max": date(2024, 12, 31)}}, "a"),
        ("typed", {"at": {"min": "2025-01-01T00:30+02:00"}}, "ab"),
        ("typed", {"meta.lang": "de"}, "a"),
        ("typed", {"meta": {"lang": "en"}}, "b"),
    ],
)
def test_a_filter_keeps_the_rows_that_match_with_their_scores(indexes, corpus, where, ids):
    expected = [(row["id"], row["score"]) for row in indexes[corpus].search("owl") if row["id"] in ids]
    assert len(expected) == len(ids)
    assert [(row["id"], row["score"]) for row in indexes[corpus].search("owl", where=where)] == expected
    assert [row["id"] for row in regraft.search(indexes[corpus], "owl", where=where)] == [key for key, _ in expected]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("year > 2020", "maps a column to a value"),
        ("", "maps a column to a value"),
        ({"yaer": 1}, "no column. There are: id, text, year"),
        ({"year": None}, "A value is a text"),
        ({"year": {"gte": 1}}, "maps a column to a value"),
        ({"year": {"min": "1) OR (1=1"}}, "must be a finite number"),
        ({"country": {"min": "A"}}, "no numbers or dates"),
    ],
)
def test_a_filter_that_cannot_be_met_as_it_was_meant_is_refused(indexes, where, message):
    with pytest.raises(regraft.SettingsError, match=message):
        indexes["csv"].search("owl", where=where)


def test_columns_come_and_go_and_ambiguous_dates_take_no_range():
    regraft.index("bm25", [{"text": "owl", "secret": "hush-hush"}], "index")
    assert any(b"hush-hush" in path.read_bytes() for path in Path("index").rglob("*.lance") if path.is_file())
    Path("corpus.csv").write_text("text,day,secret\nowl,03/04/2025,s\n")
    index = regraft.index("bm25", "corpus.csv", "index", data={"unused": "secret"})
    assert [*index.search("owl")[0]] == ["rank", "id", "score", "text", "day"]
    with pytest.raises(regraft.SettingsError, match=r"line 2: day is 03/04/2025.*data\.dates"):
        index.search("owl", where={"day": {"min": "2025-04-01"}})
    regraft.index("bm25", "corpus.csv", "index", data={"dates": "day_first"})
    [row] = index.search("owl", where={"day": {"min": "2025-04-01"}})
    assert "secret" not in row
    assert not any(b"hush-hush" in path.read_bytes() for path in Path("index").rglob("*.lance") if path.is_file())


def test_a_column_that_is_left_out_stays_out_and_a_typo_is_refused(indexes):
    rows = [{"text": "owl", "email": "e", "meta": {"ssn": "s", "lang": "en"}}]
    regraft.index("bm25", rows, "index", data={"unused": ["email", "meta.ssn"]})
    with pytest.raises(regraft.DataError, match="'emial', which is no column"):
        regraft.index("bm25", rows, "index", data={"unused": "emial"})
    [row] = regraft.index("bm25", rows, "index", overwrite=True).search("owl")
    assert "email" not in row and row["meta"] == {"lang": "en"}
    assert "email" in regraft.index("bm25", rows, "index", data={"unused": []}).search("owl")[0]
    with pytest.raises(regraft.SettingsError, match="too many digits"):
        indexes["typed"].search("owl", where={"n": {"min": 2**60 + 1}})
