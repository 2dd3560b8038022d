import json
from pathlib import Path

import pandas as pd
import pytest

import regraft
from regraft.retrieval import search

import tiny
from runs import train

ROWS = tiny.triplets(12)
CORPUS = [row[column] for column in ("positive", "negative") for row in ROWS]
PAIRS = [{"query": row["query"], "positive": row["positive"]} for row in ROWS[:8]]


@pytest.fixture
def model(backbone):
    return regraft.load(backbone("bert"), task="embed", prompts={"query": "where: "})


@pytest.mark.parametrize(
    ("settings", "ceiling"),
    [
        ({"relative_margin": 0.01}, lambda m: m - 0.01 * abs(m)),
        ({"margin": 0.02}, lambda m: m - 0.02),
        ({"margin": -2}, lambda m: 2),
        ({}, lambda m: m - 0.05 * abs(m)),
    ],
)
def test_mining_equals_the_rule_applied_to_the_whole_ranking(model, monkeypatch, settings, ceiling):
    monkeypatch.setattr(search, "DOCUMENTS_AT_ONCE", 5)
    rows = [*PAIRS, {"query": PAIRS[0]["query"], "positive": CORPUS[5]}]
    mined = regraft.mine(
        model,
        rows,
        corpus=[{"trunk": text} for text in CORPUS * 2],
        data={"columns": {"document": "trunk"}},
        negatives=4,
        **settings,
    )
    for row, found in zip(rows, mined, strict=True):
        scores = dict(zip(CORPUS, model.embed(CORPUS, "document") @ model.embed(row["query"], "query"), strict=True))
        positives = [other["positive"] for other in rows if other["query"] == row["query"]]
        limit = ceiling(min(scores[text] for text in positives))
        allowed = [text for text in sorted(scores, key=scores.get, reverse=True) if scores[text] <= limit]
        assert found["negative"] == [text for text in allowed if text not in positives][:4]
    assert any(row["negative"] for row in mined)


def test_beir_and_both_nemo_forms_give_the_same_rows(model):
    expected = regraft.mine(model, tiny.write_beir(Path("beir")), margin=0)
    inline = [{"question": row["query"], "pos_doc": [{"text": row["positive"]}], "neg_doc": []} for row in PAIRS]
    assert regraft.mine(model, inline, corpus="beir/corpus.jsonl", margin=0) == expected
    Path("nemo/wiki").mkdir(parents=True)
    pd.DataFrame({"id": [f"d{i}" for i in range(24)], "text": CORPUS}).to_parquet("nemo/wiki/train.parquet")
    Path("nemo/wiki/merlin_metadata.json").write_text('{"class": "TextQADataset", "corpus_id": "wiki"}')
    data = [
        {"question_id": i, "question": row["query"], "corpus_id": "wiki", "pos_doc": [{"id": f"d{i}"}], "neg_doc": []}
        for i, row in enumerate(PAIRS)
    ]
    Path("nemo/train.json").write_text(json.dumps({"corpus": [{"path": "wiki"}], "data": data}))
    assert regraft.mine(model, "nemo/train.json", margin=0) == expected
    data[2]["pos_doc"] = [{"id": "gone"}]
    Path("nemo/train.json").write_text(json.dumps({"corpus": [{"path": "wiki"}], "data": data}))
    with pytest.raises(regraft.DataError, match="row 3: there is no document 'gone'"):
        regraft.mine(model, "nemo/train.json")


@pytest.mark.parametrize(
    ("name", "task"), [("mined.jsonl", "embed"), ("mined.csv", "rerank"), ("mined.parquet", "embed")]
)
def test_the_output_trains_as_it_is(cli, backbone, name, task):
    assert cli("mine", backbone("bert"), tiny.write_beir(Path("beir")), "-o", name, "margin=-1", "negatives=2")[0] == 0
    assert train(backbone("bert"), name, task=task)[1][0]["loss"] > 0


def test_a_stopped_run_goes_on_and_the_cache_is_never_stale(model, backbone, monkeypatch):
    monkeypatch.setattr(search, "DOCUMENTS_AT_ONCE", 8)
    embed, counts = regraft.Embedder.embed_tokens, []

    def counting(self, sequences, *rest):
        counts.append(len(sequences))
        if len(counts) == stop_at:
            raise KeyboardInterrupt
        return embed(self, sequences, *rest)

    def documents_embedded(by, corpus=CORPUS):
        counts.clear()
        regraft.mine(by, PAIRS, "mined.jsonl", corpus=[{"text": text} for text in corpus])
        return sum(counts) - len(PAIRS)

    monkeypatch.setattr(regraft.Embedder, "embed_tokens", counting)
    stop_at = 4
    with pytest.raises(KeyboardInterrupt):
        documents_embedded(model)
    assert not Path("mined.jsonl").exists()
    stop_at = None
    assert [documents_embedded(model), documents_embedded(model)] == [8, 0]
    assert documents_embedded(model, ["a new text", *CORPUS]) == 1
    for change in ({"pooling": "cls"}, {"prompts": {"document": "the: "}}):
        assert documents_embedded(regraft.load(backbone("bert"), task="embed", **change)) == 24
    assert documents_embedded(regraft.load(backbone("bert", seed=1), task="embed")) == 24
