"""What a row's positives and negatives mean in a corpus, and how such labels are counted and mined."""

import math
from pathlib import Path

import pytest

import regraft
from regraft.data.formats.passage_ids import passage_digest
from regraft.data.settings import ReadingSettings
from regraft.data.shapes.retrieval import QUERY_ROWS
from regraft.data.store import Store
from regraft.retrieval.collection import read_rows, with_corpus
from regraft.retrieval.corpus import Entry
from regraft.retrieval.label_finder import Label
from regraft.retrieval.metrics import rank_labels, ranking_metrics

import tiny

OWLS = [
    "# Owls\n\n```text\nOwls **don't** sleep at night.",
    "They hunt [small mice](https://example.org/mice) in\nthe dark, and weigh 1.5 kg.",
    "See gone.md for each category.",
]
IDS = [f"guide/owls.md#{number}-{passage_digest(text)}" for number, text in enumerate(OWLS, 1)]
PASSAGES = dict(zip(IDS, OWLS, strict=True)) | {
    "Café menu.txt#1": "A cat naps here, and weighs 15 kg.",
    "report.pdf#p1.1": "The first page.",
    "report.pdf#p3.1": "猫头鹰白天睡觉。",
    "a/index.md#1": "guide/owls.md",
    "b/index.md#1": "Another index.",
}
TABLE = {"d1": "Owls sleep in barns by day.", "d2": "Cats nap on sofas.", "7": "Dogs dig.", "Red fox": "It hunts."}


def meanings(labels, corpus=PASSAGES, negative=(), **settings):
    """For each label, the texts that it covers."""
    settings = ReadingSettings(**settings)
    rows = [{"query": f"q{i}", "positive": label, "negative": list(negative)} for i, label in enumerate(labels)]
    data = read_rows(rows, [QUERY_ROWS], settings, "test", has_corpus=True)
    collection = with_corpus(data, Store(corpus.items(), Entry), settings, "docs")
    return [[collection.corpus[index].text for index in query.gains] for query in collection.queries]


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("guide/owls.md", OWLS),
        (" ./guide/owls.md ", OWLS),
        ("docs/guide/owls.md", OWLS),
        ('"C:\\Users\\me\\docs\\Guide\\OWLS.MD"', OWLS),
        ("owls.md", OWLS),
        ("cafe\u0301 menu.txt", [PASSAGES["Café menu.txt#1"]]),
        ("./Café menu.txt#1", [PASSAGES["Café menu.txt#1"]]),
        ("report.pdf", ["The first page.", "猫头鹰白天睡觉。"]),
        ("report.pdf#p3", ["猫头鹰白天睡觉。"]),
        ("report.pdf#page=1", ["The first page."]),
        ("docs/report.pdf#p1.1", ["The first page."]),
        (IDS[1], OWLS[1:2]),
        (IDS[1].replace("#2", "#3"), OWLS[1:2]),
        (f"report.pdf#p2.4-{passage_digest('The first page.')}", ["The first page."]),
        (OWLS[2], OWLS[2:]),
        ("“OWLS DON\u2019T  sleep”", OWLS[:1]),
        ("hunt small mice in the dark", OWLS[1:2]),
        ("at night. They hunt", OWLS[:2]),
        ("sleep at night", OWLS[:1]),
        ("They hunt", OWLS[1:2]),
        ("Owls Owls", OWLS[:1]),
        ("cat", [PASSAGES["Café menu.txt#1"]]),
        ("1.5kg", OWLS[1:2]),
        ('"See gone.md"', OWLS[2:]),
        ("白天", ["猫头鹰白天睡觉。"]),
    ],
)
def test_a_label_means_its_passages_in_any_order_of_the_corpus(label, expected):
    assert meanings([label]) == meanings([label], dict(reversed(PASSAGES.items()))) == [expected]


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        ("gone.md", "no such file"),  # Though a passage mentions it.
        ("archive/guide/owls.md", "no such file"),
        ("Old notes.doc", "no such file"),
        ("index.md", "could be a/index.md or b/index.md"),
        ("report.pdf#p2", "no page 2"),
        ("guide/owls.md#1", "by its file, or by a quote"),
        ("guide/owls.md#2", "by its file, or by a quote"),
        ("Café menu.txt#2", "by its file, or by a quote"),
        ("guide/owls.md#2-000000", "has changed"),
        ("guide/owls.md#hunting", "no page or passage"),
        ("Owls sleep at night", "no passage holds it"),
        ("each category. A cat naps", "no passage holds it"),  # It runs from one file into the next.
        ("?!", "no passage holds it"),
    ],
)
def test_a_label_that_names_nothing_is_refused_or_skipped(label, reason, caplog):
    with pytest.raises(regraft.DataError, match=f"q1: its positive .*{reason}"):
        meanings([IDS[0], label])
    with pytest.raises(regraft.DataError, match=f"its negative .*{reason}"):
        meanings([IDS[0]], negative=[label])
    assert meanings([label, IDS[0]], bad_rows="skip") == [OWLS[:1]] and "Skipped 1 bad rows" in caplog.text


def test_a_quote_is_found_where_a_passage_ends_inside_a_link():
    corpus = {"a.md#1-000000": "See [the owls](guide/", "a.md#2-000000": "owls.md) for", "a.md#3-000000": "more."}
    assert meanings(["the owls for"], corpus) == [list(corpus.values())[:2]]


def test_a_table_takes_ids_and_quotes_and_adds_whole_texts():
    assert meanings(["d2", 7, 7.0, "Red fox"], TABLE) == [[TABLE[key]] for key in ("d2", "7", "7", "Red fox")]
    assert meanings(["sleep in barns", "Bats fly."], TABLE) == [[TABLE["d1"]], ["Bats fly."]]
    texts = ["sofas", "Bats fly.", "Open notes.txt"]  # The table is only distractors, and holds the first by chance.
    assert meanings(texts, TABLE) == [[text] for text in texts]
    for labels in (["d99"], ["owls.md"], ["owls.md#1"], ["Red fox", "Grey wolf"]):
        with pytest.raises(regraft.DataError, match=f"{labels[-1]!r} is not"):
            meanings(labels, TABLE)


def test_a_label_is_one_document_in_the_metrics():
    first, second = Label((1, 2, 3)), Label((4, 5))
    found = ranking_metrics(*rank_labels([9, 2, 1, 3, 8, 5, 4], [first, second]), cutoffs=[4])
    assert found == ranking_metrics([9, 1, 8, 4], {1: 1, 4: 1}, cutoffs=[4])
    assert found["ndcg@4"] == pytest.approx((1 / math.log2(3) + 1 / math.log2(5)) / (1 + 1 / math.log2(3)))
    both = ranking_metrics(*rank_labels([1, 9], [Label((1,), "one quote"), Label((1,), "another")]))
    assert set(both.values()) == {1}


def write_documents():
    Path("docs").mkdir()
    Path("docs/owls.md").write_text("\n\n".join(f"Owls roost, and owls roost, in barn {n}." for n in range(150)))
    Path("docs/bats.md").write_text("Copyright by the authors of this.\n\nBats roost upside down in the caves.")
    Path("docs/cats.md").write_text("Cats nap on sofas.")


@pytest.mark.parametrize("length", [40, 400, 10_000])
def test_a_perfect_ranking_is_perfect_at_any_passage_length(length):
    write_documents()
    rows = [
        {"query": "owls roost", "positive": ["owls.md", "./owls.md"]},
        {"query": "owls roost", "positive": "upside down"},  # At the shortest length, it comes 151st.
    ]
    metrics = regraft.evaluate("bm25", rows, corpus="docs", data={"passage_length": length})
    assert [metrics[name] for name in ("ndcg@10", "mrr@10", "recall@10")] == [1, 1, 1]


def test_mine_trains_on_a_files_best_passage_and_never_against_its_others():
    write_documents()
    corpus = [
        {"id": "bats.md", "text": "Copyright."},
        {"id": "bats.md", "text": "Bats roost in caves."},
        {"id": "owls.md", "text": "Owls roost in barns."},
    ]
    (row,) = regraft.mine("bm25", [{"query": "bats roost", "positive": "bats.md"}], corpus=corpus, scores=True)
    assert (row["positive"], row["negative"]) == (["Bats roost in caves."], ["Owls roost in barns."])
    assert row["teacher_scores"][0] > row["teacher_scores"][1] > 0
    rows = [{"query": "barn 77", "positive": "docs/owls.md"}]
    (row,) = regraft.mine("bm25", rows, corpus="docs", margin=-99, data={"passage_length": 40})
    assert len(row["positive"]) == 1 and "77" in row["positive"][0]
    assert row["negative"] and not any("barn" in text for text in row["negative"])


@pytest.mark.parametrize("name", ["owls.md", "guide/owls.md#2-9f3a1c", "Annual report.pdf#p3"])
def test_without_a_corpus_a_files_name_is_no_positive(name, cli, backbone):
    tiny.write_jsonl(Path("rows.jsonl"), [{"query": "owls", "positive": name}, {"query": "a", "positive": "A cat."}])
    for words in (
        ("eval", "bm25", "rows.jsonl"),
        ("mine", "bm25", "rows.jsonl", "-o", "mined.jsonl"),
        ("train", "task=embed", f"model={backbone('bert')}", "data.train=rows.jsonl", "output=run"),
    ):
        code, _, err = cli(*words)
        assert code == 2 and "corpus=FOLDER" in err
    assert [row["query"] for row in regraft.mine("bm25", "rows.jsonl", data={"bad_rows": "skip"})] == ["a"]


def test_without_a_corpus_texts_may_mention_files():
    texts = ["robots.txt", "Edit your notes.txt", *(f"Text {n}" for n in range(200))]
    rows = [{"query": f"q{i}", "positive": text} for i, text in enumerate(texts)]
    assert len(read_rows(rows, [QUERY_ROWS], ReadingSettings(), "train")) == len(texts)
