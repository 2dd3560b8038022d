import json
import shutil
from pathlib import Path

import bm25s
import numpy as np
import pytest
import pytrec_eval
import torch
from transformers import AutoModelForSequenceClassification

import regraft
from regraft.retrieval import search
from regraft.retrieval.terms import document_terms, query_terms

import tiny
from runs import train

ROWS = tiny.triplets(12)
CORPUS = [row[column] for column in ("positive", "negative") for row in ROWS]
QUERIES = ["where are the cats", "owl owl barn", "the", "nothing known"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(search, "DOCUMENTS_AT_ONCE", 5)
    monkeypatch.setattr(search, "QUERIES_AT_ONCE", 3)


@pytest.fixture
def reranker(backbone):
    return backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1)


def matrix(model, corpus=CORPUS, queries=QUERIES, **settings):
    """[queries, documents], from a search that gives every one."""
    found = regraft.search(model, corpus, queries, top_k=len(corpus), **settings)
    assert [row["rank"] for row in found] == [*range(1, len(corpus) + 1)] * len(queries)
    scores = np.array([row["score"] for row in found]).reshape(len(queries), -1)
    assert (np.diff(scores) <= 0).all() and all(row["text"] == corpus[int(row["id"]) - 1] for row in found)
    return np.take_along_axis(scores, np.array([int(row["id"]) for row in found]).reshape(scores.shape).argsort(), 1)


def test_dense_lexical_and_hybrid_scores_are_those_of_their_definitions(backbone):
    model = regraft.load(backbone("bert"), task="embed")
    dense, index = model.similarity(model.embed(QUERIES, "query"), model.embed(CORPUS, "document")), bm25s.BM25()
    index.index([document_terms(text, "english")[1] for text in CORPUS])
    words = [query_terms(query, {"english": len(CORPUS)}) for query in QUERIES]
    lexical = np.array([index.get_scores(terms) if terms else np.zeros(len(CORPUS)) for terms in words])
    first, second = ((s - s.min(1)[:, None]) / np.ptp(s, 1).clip(1e-12)[:, None] for s in (dense, lexical))
    assert lexical[0].max() > 0
    np.testing.assert_allclose(matrix(model), dense, atol=1e-5)
    np.testing.assert_allclose(matrix("bm25"), lexical, atol=1e-5)
    np.testing.assert_allclose(matrix(model, hybrid=True), first + second, atol=1e-4)
    np.testing.assert_allclose(matrix(model, hybrid=True, bm25_weight=0.3), first + 0.3 * second, atol=1e-4)


def test_bm25_reads_other_languages_and_corpora_with_no_words():
    assert matrix("bm25", ["die Häuser", "das Boot"], ["Haus"], language="german").argmax() == 0
    assert matrix("bm25", ["今天下雨", "我喜欢猫咪"], ["猫"]).argmax() == 1
    assert matrix("bm25", ["मौसम आज अच्छा है", "यह किताब मेरी है"], ["किताब"], language="hindi").argmax() == 1
    assert matrix("bm25", ["other", "re\u0301sume\u0301"], ["résumé"]).argmax() == 1
    assert not matrix("bm25", ["? !", "the a"], ["the cat"]).any()


def test_a_reranker_orders_the_candidates(backbone, reranker):
    first = [row["text"] for row in regraft.search("bm25", CORPUS, "cat barn", top_k=6)]
    scores = regraft.load(reranker, task="rerank").score([("cat barn", text) for text in first])
    found = regraft.search("bm25", CORPUS, "cat barn", top_k=3, candidates=6, reranker=reranker)
    assert [row["text"] for row in found] == [first[i] for i in np.argsort(-scores)[:3]]
    assert [row["score"] for row in found] == pytest.approx(sorted(scores)[:2:-1], abs=1e-5)


def test_a_trec_run_and_eval_agree_in_pytrec_eval(backbone, cli):
    beir = tiny.write_beir(Path("beir"))
    qrels = {f"q{i}": {f"d{(i + 5 * j) % 24}": j for j in range(4)} for i in range(12)}
    lines = [f"{query}\t{document}\t{gain}\n" for query, gains in qrels.items() for document, gain in gains.items()]
    Path("beir/qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(lines))
    assert (
        cli("search", backbone("bert"), beir, "beir/queries.jsonl", "-o", "run.trec", "top_k=24", "hybrid=true")[0] == 0
    )
    names = {"ndcg_cut": "ndcg", "recall": "recall", "P": "precision", "map_cut": "map"}
    judge = pytrec_eval.RelevanceEvaluator(qrels, {"recip_rank", *(f"{name}.3,10" for name in names)})
    per_query = judge.evaluate(pytrec_eval.parse_run(Path("run.trec").read_text().splitlines())).values()
    metrics = regraft.evaluate(backbone("bert"), beir, task="embed", hybrid=True, cutoffs="3,10,24")
    keys = {f"{trec}_{k}": f"{name}@{k}" for trec, name in names.items() for k in (3, 10)} | {"recip_rank": "mrr@24"}
    for trec, name in keys.items():
        assert metrics[name] == pytest.approx(np.mean([query[trec] for query in per_query])), name


def test_the_command_takes_a_folder_and_a_text_or_a_file(cli):
    for name, text in {"my notes/owls 100%.md": "# Owls\n\nThey sleep in barns.", "fox.txt": "A fox digs."}.items():
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text(text)
    code, out, _ = cli("search", "bm25", "docs", "where=owls " + "sleep " * 99, "top_k=1")
    [row] = map(json.loads, out.splitlines())
    assert (code, [*row], row["id"]) == (0, ["query", "rank", "id", "score", "text"], "my notes/owls 100%.md#1")
    Path("asked.txt").write_text("\ufeffowls\r\n\r\nfoxes\r\n")
    assert cli("search", "bm25", "docs", "asked.txt", "top_k=1", "-o", "run.trec")[0] == 0
    fields = [line.split()[:4] for line in Path("run.trec").read_text().splitlines()]
    assert fields == [["1", "Q0", "my%20notes/owls%20100%25.md#1", "1"], ["2", "Q0", "fox.txt#1", "1"]]
    assert "gone.jsonl is no .txt file or table" in cli("search", "bm25", "docs", "gone.jsonl")[2]
    tiny.write_jsonl(Path("asked.jsonl"), [{"query": "fox"}])
    assert (
        "would replace the data" in cli("search", "bm25", "docs", "asked.jsonl", "-o", "asked.jsonl", "--overwrite")[2]
    )


def test_eval_takes_bm25_and_a_corpus_with_positives_by_text_or_by_id(backbone, reranker, caplog):
    beir = tiny.write_beir(Path("beir"))
    expected, table = regraft.evaluate("bm25", beir), "beir/corpus.jsonl"
    assert expected["ndcg@10"] == 1
    model = regraft.load(backbone("bert"), task="embed")
    dense = regraft.evaluate(model, beir, baseline="bm25")
    assert dense["baseline/ndcg@10"] == 1 and dense["difference/ndcg@10/low"] < 0
    for positives in ([row["positive"] for row in ROWS[8:]], [f"d{i}" for i in range(8, 12)]):
        rows = [
            {"query": row["query"], "positive": positive} for row, positive in zip(ROWS[8:], positives, strict=True)
        ]
        assert regraft.evaluate(model, rows, corpus=table) == pytest.approx({key: dense[key] for key in expected})
    assert regraft.evaluate(reranker, rows, task="rerank", corpus=table, retriever="bm25")["retriever/ndcg@10"] == 1
    assert "neither a text nor an id" not in caplog.text
    assert regraft.mine("bm25", rows, corpus=table)[0]["positive"] == [ROWS[8]["positive"]]
    regraft.evaluate("bm25", [{"query": "cat", "positive": "a text of its own"}], corpus=table)
    assert "1 positives are neither a text nor an id" in caplog.text


def test_a_runs_report_shows_bm25_beside_the_model(backbone):
    train(backbone("bert"), ROWS, data__eval=tiny.write_beir(Path("beir")))
    row = Path("run/report.html").read_text().partition("<th>BM25</th>")[2].partition("<th>ndcg@10</th>")[2]
    assert row.partition("</tr>")[0].strip().endswith("<td>1</td>")


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("bm25", {"hybrid": True}, "Name one in the place of bm25"),
        ("bm25", {"model.max_length": 9}, "no effect on bm25"),
        ("bm25", {"language": "klingon"}, "language must be one of"),
        ("bm25", {"candidates": 20}, "candidates is for a reranker"),
        ("bm25", {"data.passage_length": 9}, "is for a folder"),
        (None, {"language": "german"}, "without hybrid"),
        (None, {"bm25_weight": 0.5}, "without hybrid"),
        (None, {"task": "rerank"}, "searches with an embedder"),
    ],
)
def test_a_setting_with_no_effect_is_refused(backbone, model, settings, message):
    with pytest.raises(regraft.SettingsError, match=message):
        regraft.search(model or backbone("bert"), CORPUS, "cat", **settings)


def test_a_model_named_bm25_comes_first(backbone):
    shutil.copytree(backbone("bert"), "bm25")
    assert matrix("bm25").min() > 0


def test_chunked_search_is_exact():
    queries, corpus = np.split(np.random.default_rng(0).normal(size=(107, 8)).astype(np.float32), [7])
    hits = search.top_hits(lambda: iter(torch.from_numpy(queries @ corpus.T).split(13, 1)), 10)
    assert hits.indices.tolist() == np.argsort(-queries @ corpus.T)[:, :10].tolist()


def test_a_ceiling_hides_only_what_is_above_it():
    hits = search.top_hits(lambda: iter([torch.tensor([[3.0, 1, 2]])]), 3, np.float32([2]))
    assert (hits.indices.tolist(), hits.scores.tolist()) == ([[2, 1, 0]], [[2, 1, -np.inf]])
