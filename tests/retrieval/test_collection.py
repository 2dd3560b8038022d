"""A BEIR folder's judgements in each of their forms, and its repeats."""

import gzip
from pathlib import Path

import pytest

from regraft import DataError
from regraft.data.settings import ReadingSettings
from regraft.retrieval.collection import read_beir

import tiny

CORPUS, QUERIES = [("d0", "cat"), ("d1", "owl"), ("007", "dog")], [("q1", "hoot"), ("2", "bark")]
QRELS = "query-id\tcorpus-id\tscore\nq1\td1\t2\nq1\td0\t0\n2\t007\t1\n"
EXPECTED = [("hoot", {1: 2, 0: 0}), ("bark", {2: 1})]


def read(qrels=QRELS, name="test.tsv", corpus=CORPUS, queries=QUERIES, **settings):
    Path("beir/qrels").mkdir(parents=True, exist_ok=True)
    Path("beir/qrels", name).write_bytes(gzip.compress(qrels.encode()) if name.endswith(".gz") else qrels.encode())
    for file, rows in {"corpus": corpus, "queries": queries}.items():
        tiny.write_jsonl(Path(f"beir/{file}.jsonl"), [{"_id": key, "text": text} for key, text in rows])
    return read_beir("beir", ReadingSettings(**settings), "test")


@pytest.mark.parametrize(
    ("name", "qrels"),
    [
        ("test.tsv", "q1 0 d1 2\nq1 0 d0 0\n2 0 007 1\n"),
        ("test.tsv", "q1\tQ0\td1\t2\nq1\tQ0\td0\t-1\n2\tQ0\t007\t1"),
        ("test.txt", "\ufeff\r\nq1  4.5 d1\t2 \r\nq1 0 d0 0\r\n\r\n 2 0 007 1\r\n"),
        ("test.qrels.gz", "q1 0 d1 2\nq1 0 d0 0\n2 0 007 1\n"),
        ("test.tsv", QRELS.partition("\n")[2]),
        ("test.csv", '"q1","d1",2.0\nq1,d0,0\n,,\n2,007,1\n'),
        ("test.txt", QRELS),
        ("test.tsv", QRELS.replace("\t", " ")),
        ("test.tsv", "qid\titer\tdocno\trel\nq1\t0\td1\t2\nq1\t0\td0\t0\n2\t0\t007\t1\n"),
        ("test.tsv", f"Judged in 2024\n\n{QRELS}"),
    ],
)
def test_qrels_are_read_with_no_header_and_in_trecs_format(name, qrels):
    assert read(qrels, name).queries == EXPECTED


@pytest.mark.parametrize("qrels", ["q1 Q0 d1 1 12.5 run\n", "q1 0 d1 1\nq1 0 d0 0\n2 0 007\n"])
def test_a_run_or_a_line_that_is_cut_short_is_no_judgement(qrels):
    with pytest.raises(DataError, match=r"test\.txt"):
        read(qrels, "test.txt")


def test_repeats_that_agree_change_nothing():
    once, twice = read(), read(QRELS + "q1\td1\t2\n", corpus=CORPUS * 2, queries=QUERIES * 2)
    assert (twice.fingerprint, twice.skipped) == (once.fingerprint, 0)


@pytest.mark.parametrize(
    ("repeat", "message"),
    [
        ({"corpus": [*CORPUS, ("d1", "zebra")]}, "corpus.jsonl, line 4: .* 'd1' another text"),
        ({"queries": [*QUERIES, ("q1", "purr")]}, "queries.jsonl, line 3: .* 'q1' another text"),
        ({"qrels": QRELS + "q1\td1\t0\n"}, "test.tsv, line 5: .* 'q1' and 'd1' another score"),
    ],
)
def test_repeats_that_differ_are_bad_rows(repeat, message):
    with pytest.raises(DataError, match=message):
        read(**repeat)
    assert read(**repeat, bad_rows="skip").fingerprint == read().fingerprint
