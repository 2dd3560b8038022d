import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

import regraft
from regraft.data.settings import ReadingSettings
from regraft.models.embedders.input_limit import input_limit
from regraft.retrieval.corpus import read_corpus
from regraft.retrieval.passages import reading_for_model

import tiny

SENTENCES = (f"The {animal} İS at the {place}, 猫." for animal in tiny.ANIMALS for place in tiny.PLACES[:4])
TEXT = "# Owls\n\n" + " ".join(SENTENCES)
ASKED = [{"query": "where is the cat", "positive": "The cat."}]


@pytest.fixture(autouse=True)
def folder():
    Path("docs").mkdir()
    Path("docs/a.md").write_text(TEXT, "utf-8")
    Path("docs/b.txt").write_text("The cat.")


def assert_embedded_whole(model, **settings):
    passages = dict(read_corpus("docs", reading_for_model(model, ReadingSettings(**settings))))
    assert passages.pop("b.txt#1") == "The cat." and "".join("".join(passages.values()).split()) == "".join(
        TEXT.split()
    )
    sequences = model.tokenize([*passages.values()], "document")
    assert len(sequences) > 1 and not any(sequence.truncated for sequence in sequences)
    return passages, max(map(len, sequences))


@pytest.mark.thinned(2)
@pytest.mark.parametrize(
    ("kind", "options", "settings"),
    [
        ("llama", {}, {"max_length": 48, "prompts": {"document": "A passage: {text} In a word:"}}),
        ("bert", {}, {"max_length": 60, "pooling": "tokens"}),
        ("roberta", {}, {}),
        ("bert", {"auto": AutoModelForMaskedLM}, {"max_length": 60, "pooling": "splade"}),
    ],
)
def test_every_token_of_a_document_is_embedded(backbone, kind, options, settings):
    model = regraft.load(backbone(kind, **options), task="embed", **settings)
    assert assert_embedded_whole(model)[1] > 0.7 * model.max_length
    assert_embedded_whole(model, passage_length=5000)
    count, most = input_limit(model.source, model.settings, "document")
    texts = [TEXT[:end] for end in range(1, 300)]
    truncated = [sequence.truncated for sequence in model.tokenize(texts, "document")]
    assert [count(text) > most for text in texts] == truncated and any(truncated)


def test_a_dual_encoders_short_context_holds_too(dual):
    assert_embedded_whole(regraft.load(dual("clip")))


def test_a_long_context_gets_passages_of_256_tokens_unless_a_length_is_given(backbone):
    model = regraft.load(backbone("llama", max_position_embeddings=4096), task="embed")
    assert 190 < assert_embedded_whole(model)[1] <= 258
    assert assert_embedded_whole(model, passage_length=600)[1] > 258


def test_the_checkpoints_lower_casing_and_limit_count(backbone):
    regraft.export(regraft.load(backbone("bert"), task="embed", max_length=40), "saved")
    shutil.copytree("saved", "lower", ignore=shutil.ignore_patterns("regraft*"))
    Path("lower/sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 30, "do_lower_case": True}))
    Path("docs/a.md").write_text("İ " * 50, "utf-8")  # In lower case it takes more bytes.
    found = regraft.predict("lower", "docs")
    model = regraft.load("lower")
    assert not any(s.truncated for s in model.tokenize([row["text"] for row in found], None)) and len(found) > 7


def test_the_commands_cut_alike_for_a_model_that_is_named_or_loaded(backbone, caplog):
    name, short = backbone("bert"), {"task": "embed", "model.max_length": 48}
    model = regraft.load(name, task="embed", max_length=48)
    expected = assert_embedded_whole(model)[0] | {"b.txt#1": "The cat."}
    for rows in (
        regraft.search(name, "docs", "owl", top_k=99, **short),
        regraft.search(model, "docs", "owl", top_k=99),
        regraft.predict(model, "docs"),
    ):
        assert {row["id"]: row["text"] for row in rows} == expected
    regraft.mine(model, ASKED, corpus="docs")
    mined = {text for row in regraft.mine(model, "docs", queries="spans") for text in row["negative"]}
    assert mined and mined <= {*expected.values()}
    assert "were cut" not in caplog.text


def test_passages_fit_a_baseline_a_rerankers_retriever_and_a_teacher(backbone, caplog):
    long, short = backbone("llama", max_position_embeddings=4096), backbone("bert", max_position_embeddings=64)
    reranker = backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1)
    regraft.evaluate(long, ASKED, corpus="docs", baseline=short, task="embed")
    regraft.evaluate("bm25", ASKED, corpus="docs", baseline=short)
    regraft.evaluate(reranker, ASKED, corpus="docs", retriever=short, task="rerank")
    settings = {"data.train": "docs", "loss.teacher": str(short), "train.max_steps": 1, "train.batch_size": 64}
    regraft.train(task="embed", model=str(long), output="run", **settings)
    assert "were cut" not in caplog.text
    regraft.evaluate(short, ASKED, corpus=[TEXT, "The cat."], task="embed")  # A table's rows are not cut.
    assert "were cut" in caplog.text
