"""A JSON array gives the rows that Python's `json` gives, streamed, or an error that names the cause."""

import json
import locale
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft import DataError
from regraft.data.formats import json_files
from regraft.data.formats.by_suffix import read_file

TEXTS = st.text(st.sampled_from('a"\\ ,]}\n\0é😀\ud83d\ude00') | st.characters(), max_size=8)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | TEXTS
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3))
UNUSUAL_VALUES = ["NaN", "Infinity", "-Infinity", "1e999", "1e-999", "-0.0", "1.0", "1E2", str(2**70), str(-(2**63))]
UNUSUAL_VALUES += [r'"cut \ud83d"', r'"\ud83d\u0041"', r'"\ude00"', r'"\ud83d\ude00"', r'{"\ud83d": 1, "k": 1, "k": 2}']


def read(text):
    Path("a.json").write_text(text, encoding="utf-8")
    return list(read_file(Path("a.json")))


@given(st.lists(st.dictionaries(TEXTS, VALUES, max_size=3), max_size=4), st.integers(1, 40), st.sampled_from([None, 2]))
def test_an_array_gives_the_same_rows_as_json_wherever_its_chunks_end(rows, chunk_size, indent):
    text = json.dumps(rows, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "CHUNK_CHARACTERS", chunk_size)
        assert repr([record.cells for record in read(text)]) == repr(json.loads(text))


@pytest.mark.parametrize("value", UNUSUAL_VALUES)
def test_an_unusual_value_after_streamed_rows_is_read_as_json_reads_it(value, monkeypatch):
    monkeypatch.setattr(json_files, "CHUNK_CHARACTERS", 8)
    text = f'[{{"x": 1}}, {{"x": 2}}, {{"x": {value}}}, {{"x": 4}}]'
    records = read(text)
    assert repr([record.cells for record in records]) == repr(json.loads(text))
    assert [record.location for record in records] == [f"a.json, row {number}" for number in (1, 2, 3, 4)]


@pytest.mark.parametrize(("decimal_point", "is_streamed"), [(".", True), (",", False)])
def test_an_array_is_streamed_unless_the_locale_would_change_its_floats(decimal_point, is_streamed, monkeypatch):
    loads, parsed = json.loads, []
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    monkeypatch.setattr(locale, "localeconv", lambda: {"decimal_point": decimal_point})
    assert [record.cells for record in read(json.dumps([{"x": 1.5, "text": "😀"}]))] == [{"x": 1.5, "text": "😀"}]
    assert bool(parsed) != is_streamed


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1},\n{"a": 2}\n{"a": 3}]', "a.json, line 3: not valid JSON"),
        ('[{"a": 1},\n{"a": "cut', "a.json, line 2: not valid JSON"),
        ('[{"a": 1}', "a.json, line 1: not valid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "has more after its array"),
        ('[{"a": 1}] "', "has more after its array"),
        ("[" * 100_000, "nested over 64 levels"),
        ('[{"a": ' + "1" * 5000 + "}]", "a number is too long"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_array_names_the_cause(text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_an_element_that_is_no_object_or_too_deep_is_one_bad_row():
    records = read('[0, null, [], {"a": ' + "[" * 70 + "]" * 70 + '}, {"a": 1}]')
    assert ["must be a JSON object" in record.problem for record in records[:3]] == [True] * 3
    assert [record[1:] for record in records[3:]] == [({}, "it is nested over 64 levels deep"), ({"a": 1}, None)]
