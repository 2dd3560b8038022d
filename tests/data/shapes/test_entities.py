import csv
import json
from pathlib import Path

import datasets
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval.metrics.sequence_labeling import get_entities

import regraft
from regraft import DataError
from regraft.data.shapes.entities import TagReadingSettings, read_tagged
from regraft.data.tags import entities_of, parse_marked

WORDS = ["Ada", "King", "Bo", "saw", "Rome"]
SPANS = [(0, 8, "PER"), (9, 11, "PER"), (16, 20, "LOC")]
NAMES = ["O", "B-PER", "I-PER", "B-LOC"]


def read(source, **settings):
    return list(read_tagged(source, TagReadingSettings(**settings), "train"))


@pytest.mark.parametrize(
    "tags",
    [
        "B-PER I-PER B-PER O B-LOC",
        "I-PER I-PER B-PER O I-LOC",
        "I-PER E-PER I-PER O I-LOC",
        "I-PER E-PER E-PER O E-LOC",
        "B-PER E-PER S-PER O S-LOC",
        "B-PER L-PER U-PER O U-LOC",
        "b_PER i_PER b_PER o b_LOC",
        "PER-B PER-I PER-B O LOC-B",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    assert read([{"tokens": WORDS, "ner_tags": tags.split()}])[0].spans == SPANS


def test_plain_tags_are_runs_if_any_row_has_an_o_and_otherwise_one_for_each_word():
    row = {"tokens": ["a", "b"], "tags": ["NN", "NN"]}
    assert read([row])[0].spans == [(0, 1, "NN"), (2, 3, "NN")]
    assert read([row, {"tokens": ["c"], "tags": ["O"]}])[0].spans == [(0, 3, "NN")]


@given(st.lists(st.sampled_from(["O", *(f"{mark}-{label}" for mark in "BIES" for label in "xy")])))
def test_even_an_invalid_sequence_has_seqevals_entities(tags):
    expected = [(first, last + 1, label) for label, first, last in get_entities(tags)]
    assert entities_of(list(map(parse_marked, tags))) == expected


def test_integers_take_the_data_sets_names_or_the_users():
    columns = {"tokens": [WORDS], "ner_tags": [[1, 2, 1, 0, 3]]}
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=NAMES)),
    }
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    dataset.to_pandas().to_csv("a.csv")
    for source in (dataset, datasets.DatasetDict(train=dataset), "a.parquet", "saved"):
        assert read(source)[0].spans == SPANS
    assert read("a.csv", tag_names=",".join(NAMES))[0].spans == SPANS
    with pytest.raises(DataError, match=r"integers such as 1.*data\.tag_names"):
        read(columns)


def test_spans_may_be_objects_triples_or_columns_and_lose_their_outer_spaces():
    objects = [{"start": start, "end": end, "label": label} for start, end, label in SPANS]
    forms = [objects[::-1] * 2, [[0, 9, "PER"], [9, 12, "PER"], [15, 20, "LOC"]], pd.DataFrame(objects).to_dict("list")]
    rows = [{"text": " ".join(WORDS), "spans": spans} for spans in forms]
    pd.DataFrame(rows).to_csv("a.csv")
    assert [row.spans for row in read(rows) + read("a.csv")] == [SPANS] * 6


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "Ada", "spans": [[0, 4, "PER"]]}, "not within the text's 3 characters"),
        ({"text": "Ada", "spans": [[-1, 2, "PER"]]}, "not within"),
        ({"text": "Ada", "spans": [{"start": 0, "end": 2, "label": "PER", "text": "Ada"}]}, "is 'Ad', not 'Ada'"),
        ({"text": "Ada", "spans": [{"start": 0, "end": 3}]}, "one `label`"),
        ({"text": "Ada", "spans": ["Ada"]}, "`start` and `end`"),
        ({"text": "Ada", "spans": None}, r"write \[\]"),
        ({"tokens": ["a", "b"], "tags": ["O"]}, "2 tokens and 1 tags"),
        ({"tokens": ["a", "b"], "tags": ["B-PER", "PER"]}, "'PER' has no mark"),
    ],
)
def test_a_bad_row_is_explained(row, message):
    with pytest.raises(DataError, match=message):
        read([row])


@pytest.mark.parametrize(
    "row", [{"tokens": WORDS, "ner_tags": [1, 2, 1, 0, 3]}, {"text": "Ada", "spans": [{"start": 0, "end": 3}]}]
)
def test_a_table_with_such_a_target_points_to_this_task(row):
    with pytest.raises(DataError, match="task=tag"):
        regraft.train(task="tabular", output_features=[list(row)[1]], data={"train": [row] * 30})


def test_offsets_in_a_csv_cell_count_its_crlfs_or_are_refused():
    def read_csv(span):
        with Path("rows.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", "spans"], ["Hi,\r\nAda ran", json.dumps([span])]])
        return read_tagged("rows.csv", TagReadingSettings(), "train")[0]

    row = read_csv({"start": 5, "end": 8, "label": "PER", "text": "Ada"})
    assert [row.text[start:end] for start, end, _ in row.spans] == ["Ada"]
    with pytest.raises(DataError, match="one character or as two"):
        read_csv({"start": 5, "end": 8, "label": "PER"})


def test_words_lie_in_a_csv_cell_as_it_was_saved():
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["text", "tokens", "tags"], ["Hi\r\nAda", "Hi Ada", "O B-PER"]])
    row = read_tagged("rows.csv", TagReadingSettings(), "train")[0]
    assert (row.text, row.spans) == ("Hi\r\nAda", [(4, 7, "PER")])
