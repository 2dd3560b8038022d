"""Training rows from documents alone."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.retrieval import query_generation as generators
from regraft.retrieval.spans import spans

import tiny
from servers import serving

TEXTS = [
    f"The {animal} lives near the {place}. No other {animal} has seen that {place}. This one is number {8 * i + j}."
    for i, animal in enumerate(tiny.ANIMALS)
    for j, place in enumerate(tiny.PLACES[:3])
]


def read(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def test_spans_make_rows_that_train_and_some_documents_are_held_out(backbone, cli):
    Path("docs").mkdir()
    for number, text in enumerate([*TEXTS, TEXTS[0]]):
        Path(f"docs/{number}.txt").write_text(text)
    assert "add queries=spans" in cli("mine", backbone("bert"), "docs", "-o", "rows.jsonl")[2]
    assert cli("mine", backbone("bert"), "docs", "-o", "rows.jsonl", "queries=spans", "held_out=0.2")[0] == 0
    rows, held_out = read("rows.jsonl"), read("rows.eval.jsonl")
    for row in rows:
        [positive] = row["positive"]
        assert row["query"] in positive and positive not in row["negative"]
        assert len(row["teacher_scores"]) == 1 + len({*row["negative"]}) > 8
    trained, held = ({row["positive"][0] for row in split} for split in (rows, held_out))
    assert len(held) == 5 and trained == {*TEXTS} - held
    data = {"train": "rows.jsonl", "eval": "rows.eval.jsonl"}
    regraft.train(
        task="embed", model=backbone("bert"), data=data, output="run", train={"epochs": 12, "learning_rate": 1e-3}
    )
    steps, evaluations = tiny.read_metrics(Path("run"))
    assert len(steps) == 12 * len({row["neighborhood"] for row in rows})
    first, *_, last = np.array([step["loss"] for step in steps]).reshape(12, -1).mean(1)
    assert last < 0.8 * first and evaluations[-1]["eval"]["count"] == 5


def test_the_hybrid_teacher_is_the_embedders_scores_plus_a_bm25_bonus(backbone):
    model = regraft.load(backbone("bert"), task="embed")
    rows = regraft.mine(model, TEXTS, queries="spans", rows=40)
    for row in rows[::9]:
        dense, words = (
            {hit["text"]: hit["score"] for hit in regraft.search(by, TEXTS, row["query"], top_k=99)}
            for by in (model, "bm25")
        )
        second = max(sorted(words.values())[-2], 1e-6)
        expected = [
            20 * (dense[text] + 0.3 * min(words[text] / second, 1)) for text in row["positive"] + row["negative"]
        ]
        assert row["teacher_scores"] == pytest.approx(expected, abs=1e-3)
    regraft.train(task="embed", model=model, data={"train": rows}, output="run")
    loss = json.loads(Path("run/run.json").read_text())["recipe"]["loss"]
    assert (loss["scale"], loss["teacher_scale"]) == (10, 0.5)


@pytest.mark.parametrize(("setting", "count"), [(1, 1), (2, 2), (None, 4)])
def test_each_document_gets_queries_per_document_in_its_neighborhood(setting, count):
    texts = [" ".join(f"The {animal} lives near the {place}." for place in tiny.PLACES[:6]) for animal in tiny.ANIMALS]
    rows = regraft.mine("bm25", texts, queries="spans", queries_per_document=setting)
    assert Counter((row["neighborhood"], row["positive"][0]) for row in rows) == {(0, text): count for text in texts}
    assert len({row["query"] for row in rows}) == count * len(texts)


def test_the_rows_follow_from_the_seed_and_not_from_the_layout():
    rows = regraft.mine("bm25", TEXTS, queries="spans", rows=30)
    assert 20 < len(rows) <= 30 and rows == regraft.mine(
        "bm25", TEXTS, queries="spans", rows=30, parallel={"workers": 2}
    )
    assert rows != regraft.mine("bm25", TEXTS, queries="spans", rows=30, seed=1)
    found = {hit["text"]: hit["score"] for hit in regraft.search("bm25", TEXTS, rows[0]["query"], top_k=99)}
    assert rows[0]["teacher_scores"] == pytest.approx(
        [found[text] for text in rows[0]["positive"] + rows[0]["negative"]]
    )
    for row in regraft.mine("bm25", TEXTS, queries="spans", scores=False, rows=9):
        found = {hit["text"]: hit["score"] for hit in regraft.search("bm25", TEXTS, row["query"], top_k=99)}
        assert [*row] == ["query", "positive", "negative"]
        assert all(found[text] <= 0.95 * found[row["positive"][0]] for text in row["negative"])


@pytest.mark.parametrize("synthetic", [False, True])
def test_a_reranker_filters_and_scores(backbone, synthetic):
    name = backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.5)
    data, settings = (TEXTS, {"queries": "spans", "rows": 20}) if synthetic else (tiny.triplets(12), {})
    rows, model = regraft.mine("bm25", data, reranker=name, margin=0.01, **settings), regraft.load(name, task="rerank")
    assert any(row["negative"] for row in rows)
    for row in rows:
        scores = model.score([(row["query"], text) for text in row["positive"] + row["negative"]])
        np.testing.assert_allclose(row["teacher_scores"], scores, atol=1e-4)
        assert (scores[1:] <= scores[0] - 0.009).all()


def test_a_language_model_writes_queries_here_or_on_a_server(backbone, monkeypatch, caplog):
    monkeypatch.setattr(generators, "TOKENS", 6)
    monkeypatch.setattr(generators, "SERVER_TOKENS", 6)
    monkeypatch.setattr("regraft.generation.http_client.FIRST_PAUSE", 0)
    writer = backbone("llama", auto=AutoModelForCausalLM)
    settings = {"queries_prompt": "ask {text}", "rows": 8, "max_rank": 6}
    assert regraft.mine("bm25", TEXTS[:6], queries=writer, **settings)
    with serving(writer) as (port, _, _):
        rows = regraft.mine("bm25", TEXTS[:6], queries=f"http://127.0.0.1:{port}/v1", **settings)
    settings |= {"queries": f"http://127.0.0.1:{port}", "queries_model": "tiny"}
    assert rows
    with pytest.raises(regraft.RegraftError, match="gives no answer"):
        regraft.mine("bm25", TEXTS[:6], **settings)  # The server is gone.
    monkeypatch.setattr(
        regraft.Policy, "generate", lambda model, chats, **_: ['Here is one:\n1. "owl near the lake"'] * len(chats)
    )
    found = regraft.mine("bm25", TEXTS, queries=writer, max_rank=1)
    assert {(row["query"], row["positive"][0]) for row in found} == {("owl near the lake", TEXTS[7])}
    assert "23 queries did not find their own document" in caplog.text


@pytest.mark.parametrize("query", ["3.5 mm jack", "802.11ac speed", ".NET version", "-5 degrees", "Why owls?"])
@pytest.mark.parametrize(
    "reply", ["{}", "1. **Query**: {}", 'Sure! Here you go.\n\n- "{}"', "<think>a\nb</think>{}\nmore"]
)
def test_a_query_is_taken_whole_from_what_a_model_puts_around_it(query, reply):
    assert generators._query_in(reply.format(query)) == query


def test_a_margin_is_of_similarities_and_short_documents_are_named_as_the_cause(backbone):
    assert not any(
        row["negative"] for row in regraft.mine(backbone("bert"), TEXTS, queries="spans", margin=2.1, rows=16)
    )
    with pytest.raises(regraft.DataError, match="3 documents were too short"):
        regraft.mine("bm25", ["red shoe", "blue hat", "green sock"], queries="spans")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "## How owls hunt at night\n\n- See [the barn owl](a.md) for `more`.\n\n| 1 | 2 |",
            ["How owls hunt at night", "See the barn owl for more ."],
        ),
        (
            "It grows in E. coli cells. Dosage was 2.5 mg a day.",
            ["Dosage was 2.5 mg a day.", "It grows in E. coli cells."],
        ),
        ("猫在屋里睡觉了。狗在外面跑步呢。", ["狗在外面跑步呢。", "猫在屋里睡觉了。"]),
        ("flow over a thin wing . heat goes to the wall.", ["flow over a thin wing .", "heat goes to the wall."]),
        ("1234 5678 9012 3456 7890", []),
    ],
)
def test_spans_are_headings_and_sentences(text, expected):
    assert sorted(spans(text, 9, np.random.default_rng(0))) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": 5}, "rows has no effect"),
        ({"queries": "spans", "queries_prompt": "{text}"}, "queries_prompt has no effect"),
        ({"queries": "spans", "held_out": 0.1}, "needs an output"),
        ({"queries": "a/model", "queries_prompt": "ask"}, "must have {text}"),
    ],
)
def test_a_setting_with_no_effect_is_refused(settings, message):
    with pytest.raises(regraft.SettingsError, match=message):
        regraft.mine("bm25", TEXTS, **settings)


def test_no_held_out_query_or_document_has_a_duplicate_among_the_training_rows():
    texts = [f"The {animal} lives on a farm. Number {n} is in the barn." for n, animal in enumerate(tiny.ANIMALS * 3)]
    documents = [{"text": text} for text in (*texts, *map(str.upper, texts))]
    regraft.mine("bm25", documents, "rows.jsonl", queries="spans", held_out=0.1)
    training, held_out = (
        {text.lower() for row in read(name) for text in (row["query"], *row["positive"])}
        for name in ("rows.jsonl", "rows.eval.jsonl")
    )
    assert training and held_out and not training & held_out
