from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation

import regraft
from regraft.engine.engine import Engine

import tiny
from runs import assert_same_curve, curve, train

TRIPLETS, PAIRS = tiny.triplets(16), tiny.scored_pairs(16)
NO_NEGATIVES = [{"query": row["query"], "positive": row["positive"]} for row in TRIPLETS]


@pytest.mark.parametrize(
    ("kind", "rows", "settings"),
    [
        ("bert", TRIPLETS, {}),
        ("bert", NO_NEGATIVES, {"loss__symmetric": True, "loss__dimensions": [32, 8], "loss__layers": "all"}),
        ("roberta", PAIRS, {}),
        ("t5", PAIRS, {"loss__name": "angle"}),
        ("qwen3", TRIPLETS, {"model__pooling": "mean", "loss__name": "angle", "adapter__rank": 4}),
        ("gpt_neox", NO_NEGATIVES, {"model__pooling": "weighted_mean", "model__bidirectional": True}),
        ("mamba", NO_NEGATIVES, {"adapter__rank": 4}),
    ],
)
@pytest.mark.thinned(4)
def test_an_embedder_learns(backbone, kind, rows, settings):
    train(
        backbone(kind),
        rows,
        data__eval=rows,
        train__epochs=8,
        train__eval_every=16,
        train__learning_rate=5e-3,
        **settings,
    )
    before, after = (line["eval"] for line in tiny.read_metrics(Path("run"))[1])
    metric = next(iter(before))
    assert after[metric] > before[metric] + 0.05
    assert regraft.evaluate("run", rows) == pytest.approx(after, abs=1e-5)


@pytest.mark.parametrize("kind", ["bert", "llama"])
@pytest.mark.parametrize(
    ("rows", "loss"), [(TRIPLETS, {}), (PAIRS, {}), (TRIPLETS, {"name": "angle", "dimensions": [8, 32], "layers": [1]})]
)
@pytest.mark.thinned(4)
def test_budget_path_and_recomputation_do_not_change_the_curve(backbone, kind, rows, loss):
    _, expected = train(backbone(kind), rows, loss=loss)
    for number, change in enumerate([{"train__max_tokens": 24}, {"engine": "padded"}, {"train__recompute": True}]):
        assert_same_curve(train(backbone(kind), rows, f"run{number}", loss=loss, **change)[1], expected)


def test_lora_gets_the_same_gradients_with_recomputation_and_moves(backbone):
    settings = {"adapter__rank": 2, "adapter__dropout": 0.2, "train__max_tokens": 64}
    model, steps = train(backbone("llama"), TRIPLETS, "on", train__recompute=True, **settings)
    assert_same_curve(steps, train(backbone("llama"), TRIPLETS, "off", **settings)[1])
    assert all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)


def test_the_first_loss_sets_each_query_against_every_document(backbone):
    prompts = {"query": "where: ", "document": "{text} ."}
    model = regraft.load(backbone("bert"), task="embed", prompts=prompts)
    rows = TRIPLETS[:8]
    documents = [row[column] for column in ("positive", "negative") for row in rows]
    scores = 20 * model.embed([row["query"] for row in rows], "query") @ model.embed(documents, "document").T
    expected = torch.nn.functional.cross_entropy(torch.from_numpy(scores), torch.arange(8))
    _, steps = train(backbone("bert"), rows, model__prompts=prompts, train__max_tokens=30)
    assert steps[0]["loss"] == pytest.approx(float(expected), abs=1e-5)
    tokens = model.tokenize([row["query"] for row in rows], "query") + model.tokenize(documents, "document")
    assert steps[0]["tokens"] == sum(map(len, tokens))


def test_a_prompt_is_applied_once_and_alike_everywhere(backbone, monkeypatch):
    seen, run = [], Engine.map
    monkeypatch.setattr(
        Engine, "map", lambda self, batch, *rest, **named: seen.append(batch) or run(self, batch, *rest, **named)
    )
    rows = [{"query": "cat", "positive": "dog", "negative": "owl"}]
    model, _ = train(backbone("bert"), rows, data__eval=rows, model__prompts__query="where: ")
    model.embed(["cat"], "query")
    texts = [tiny.tokenizer("bert").decode(tokens.ids) for batch in seen for tokens in batch]
    assert [text for text in texts if "cat" in text] == ["<s>where: cat</s>"] * 4


def test_columns_in_reverse_order_with_an_id_give_the_same_loss(backbone):
    reversed_rows = [{"id": number, **dict(reversed(row.items()))} for number, row in enumerate(TRIPLETS)]
    assert curve(train(backbone("bert"), reversed_rows, "a")[1]) == curve(train(backbone("bert"), TRIPLETS, "b")[1])


def test_another_tokenizer_or_an_edited_file_is_never_served_stale(backbone):
    def loss(rows, output, **settings):
        return train(backbone("bert"), rows, output, **settings)[1][0]["loss"]

    tiny.tokenizer("bert", ["quite other words, in other orders"]).save_pretrained("other")
    file = tiny.write_jsonl(Path("rows.jsonl"), TRIPLETS[:8])
    first, second = loss(file, "a"), loss(file, "b", model__tokenizer="other")
    assert first != second == loss(TRIPLETS[:8], "c", model__tokenizer="other")
    assert first != loss(tiny.write_jsonl(Path(file), TRIPLETS[8:]), "d") == loss(TRIPLETS[8:], "e")


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": "q", "positive": "cat"}, {"query": "q", "positive": "dog"}],
        [{"query": "q", "positive": ["cat", "dog"]}],
        [{"query": "q", "positive": "cat"}, {"query": "r", "positive": "cat"}],
        # Each is the other's positive only in rows of a later batch.
        [{"query": q, "positive": p} for q, p in [("q", "cat"), ("r", "dog"), ("q", "dog"), ("r", "cat")]],
    ],
)
def test_known_positives_are_never_negatives(backbone, rows):
    _, steps = train(backbone("bert"), rows, loss__symmetric=True, train__batch_size=2, train__shuffle=False)
    assert steps[0]["loss"] == 0


def test_loss_negatives_caps_what_a_row_brings(backbone):
    many = [row | {"negative": [row["negative"], "the elk"]} for row in TRIPLETS]
    assert curve(train(backbone("bert"), many, "a", loss__negatives=1)[1]) == curve(
        train(backbone("bert"), TRIPLETS)[1]
    )


def test_eval_truncates_vectors_to_dimensions_and_layers(backbone):
    model = regraft.load(backbone("bert"), task="embed")
    first, second, gold = ([row[key] for row in PAIRS] for key in PAIRS[0])
    cosines = (model.embed(first, dimensions=4, layers=1) * model.embed(second, dimensions=4, layers=1)).sum(1)
    pearson = regraft.evaluate(model, PAIRS, dimensions=4, layers=1)["pearson"]
    assert pearson == pytest.approx(np.corrcoef(cosines, gold)[0, 1], abs=1e-4)
    assert pearson != pytest.approx(regraft.evaluate(model, PAIRS)["pearson"], abs=1e-3)


def test_a_beir_folder_trains_on_train_and_is_judged_on_test(backbone):
    folder = tiny.write_beir(Path("beir"))
    _, steps = train(backbone("bert"), folder, data__eval=folder, train__batch_size=2)
    assert len(steps) == 4
    assert tiny.read_metrics(Path("run"))[1][0]["eval"]["count"] == 4


def test_metrics_equal_sentence_transformers_at_any_budget(backbone):
    regraft.load(backbone("bert"), task="embed").save("model")
    reference, rows, pairs = SentenceTransformer("model"), tiny.triplets(37), tiny.scored_pairs(37)
    queries, positives, negatives = ([row[key] for row in rows] for key in rows[0])
    corpus = {str(i): text for i, text in enumerate(positives + negatives)}
    relevant = {str(i): {str(i)} for i in range(37)}
    ranking = evaluation.InformationRetrievalEvaluator(dict(zip(relevant, queries, strict=True)), corpus, relevant)(
        reference
    )
    accuracy = evaluation.TripletEvaluator(queries, positives, negatives)(reference)["cosine_accuracy"]
    similarity = evaluation.EmbeddingSimilarityEvaluator(*([row[key] for row in pairs] for key in pairs[0]))(reference)
    for max_tokens in (13, 4096):
        found = regraft.evaluate("model", rows, max_tokens=max_tokens)
        expected = {name: ranking[f"cosine_{name}"] for name in ("ndcg@10", "mrr@10", "recall@10")}
        assert found == pytest.approx(expected | {"recall@100": 1, "accuracy": accuracy, "count": 37})
        expected = {name: similarity[f"{name}_cosine"] for name in ("spearman", "pearson")}
        assert regraft.evaluate("model", pairs, max_tokens=max_tokens) == pytest.approx(
            expected | {"count": 37}, abs=1e-4
        )


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (PAIRS, {"loss__name": "infonce"}, "cannot learn from scored pairs"),
        (NO_NEGATIVES, {"loss__name": "cosent"}, "cannot learn from rows without negatives"),
        (PAIRS, {"loss__symmetric": True}, "loss.symmetric has no effect"),
        (TRIPLETS, {"loss__angle_weight": 1}, "loss.angle_weight has no effect"),
        (NO_NEGATIVES, {"loss__in_batch": False}, "needs negatives"),
        (TRIPLETS, {"loss__dimensions": [64]}, "loss.dimensions must be from 1 to 32"),
        (TRIPLETS, {"loss__layers": [3]}, "loss.layers must be from 1 to 2"),
        (TRIPLETS, {"adapter__alpha": 8}, "no effect without adapter.rank"),
        (TRIPLETS, {"adapter__rank": 2, "adapter__targets": ["q_proj"]}, "no linear layer 'q_proj'.*query"),
        (TRIPLETS, {"train__early_stop": 2}, "needs held-out data"),
        (TRIPLETS, {"data__eval": PAIRS, "train__best_metric": "mrr@10"}, "not one of: spearman"),
        (PAIRS, {"train__batch_size": 1}, "nothing to be compared with"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused_and_leaves_nothing(backbone, rows, settings, message):
    with pytest.raises(regraft.SettingsError, match=message):
        train(backbone("bert"), rows, **settings)
    assert not Path("run").exists()
