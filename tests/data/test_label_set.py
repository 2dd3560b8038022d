from pathlib import Path

import pytest

from regraft.core.errors import DataError
from regraft.data.label_set import MULTI_LABEL, REGRESSION, SINGLE_LABEL, LabelSet, infer_label_set
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.labels import classifier_shapes
from regraft.data.shapes.reader import read_examples


def read(labels):
    """A string holds the cells of a CSV file, with a space between two."""
    source = [{"text": "a", "label": label} for label in labels]
    if isinstance(labels, str):
        Path(source := "rows.csv").write_text("text,label\n" + "".join(f'a,"{cell}"\n' for cell in labels.split()))
    return read_examples(source, classifier_shapes(ReadingSettings(), None), ReadingSettings(), "train")


@pytest.mark.parametrize(
    ("labels", "problem_type", "classes", "targets"),
    [
        (["spam", "Ham ", "ham"], SINGLE_LABEL, ["Ham", "spam"], [1, 0, 0]),
        (["a  b", "a b", "c"], SINGLE_LABEL, ["a b", "c"], [0, 0, 1]),
        ("a b a;b []", MULTI_LABEL, ["a", "b"], [[1, 0], [0, 1], [1, 1], [0, 0]]),
        ([True, False], SINGLE_LABEL, [False, True], [1, 0]),
        ([10.0, 2, 2, 10], SINGLE_LABEL, [2, 10], [1, 0, 0, 1]),
        ("007 1 007 1", SINGLE_LABEL, ["1", "007"], [1, 0, 1, 0]),
        (["food, drink", "fuel"], SINGLE_LABEL, ["food, drink", "fuel"], [0, 1]),
        ("0.5 2", REGRESSION, ["label"], [0.5, 2]),
        ([["b", "a"], [], "a"], MULTI_LABEL, ["a", "b"], [[1, 1], [0, 0], [1, 0]]),
        ("a b a;b", MULTI_LABEL, ["a", "b"], [[1, 0], [0, 1], [1, 1]]),
        ("[3,5] [5]", MULTI_LABEL, [3, 5], [[1, 1], [0, 1]]),
        ([[0.0, 1.0], [1.0, 1.0]], MULTI_LABEL, [0, 1], [[0, 1], [1, 1]]),
        ([[0, 1], [1]], MULTI_LABEL, [0, 1], [[1, 1], [0, 1]]),
    ],
)
def test_the_labels_say_what_is_predicted(labels, problem_type, classes, targets):
    label_set = infer_label_set(rows := read(labels))
    assert (label_set.problem_type, label_set.classes) == (problem_type, classes)
    assert label_set.targets(rows).tolist() == targets


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([18, 25, 31, 64], "model.problem_type=regression if they are amounts"),
        ("1.1 1.10 2.1", "one number, or else two codes"),
        (["a", "A"], "two classes or more"),
        ("0.5 1.5 unknown", "'unknown' is not a number"),
        (["a", None], "label is missing"),
        (["a", {"b": 1}], "must be a name, a number or a list"),
    ],
)
def test_unclear_labels_are_refused(labels, message):
    with pytest.raises(DataError, match=message):
        infer_label_set(read(labels))


def test_names_are_texts_only_where_they_are_words():
    assert LabelSet(SINGLE_LABEL, ["card_arrival", "PlayMusic"]).descriptions() == ["card arrival", "play music"]
    for names in ([0, 1], [False, True], ["LABEL_0", "LABEL_1"], ["A1", "B2"], ["dept_1", "dept_2", "dept_3"]):
        assert LabelSet(SINGLE_LABEL, names).descriptions() is None
