from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from transformers import AutoModelForSequenceClassification

import regraft
from regraft.retrieval.metrics import ndcg

import tiny
from runs import assert_same_curve, close, train

ROWS = [row | {"negative": [row["negative"], "the elk"][: 1 + i % 2]} for i, row in enumerate(tiny.triplets(16))]
LABELLED = [
    {"query": row["query"], "passage": text, "label": int(text == row["positive"])}
    for row in ROWS
    for text in (row["positive"], *row["negative"])
]
CLASSIFIER = {"auto": AutoModelForSequenceClassification, "num_labels": 1}


@pytest.mark.parametrize(
    ("kind", "rows", "settings"),
    [
        ("bert", ROWS, {}),
        ("bert", LABELLED, {}),
        ("roberta", LABELLED, {"loss__name": "listwise"}),
        ("qwen3", ROWS, {"adapter__rank": 4}),
        ("qwen3", ROWS, {"adapter__rank": 4, "model__quantize": "nf4", "loss__name": "binary"}),
    ],
)
@pytest.mark.thinned(2)
def test_a_reranker_learns(backbone, kind, rows, settings):
    schedule = {"train__max_steps": 30, "train__eval_every": 30, "train__learning_rate": 5e-3}
    train(backbone(kind), rows, task="rerank", data__eval=rows, **schedule, **settings)
    before, after = (line["eval"] for line in tiny.read_metrics(Path("run"))[1])
    assert before["ndcg@10"] < after["ndcg@10"] == 1


@pytest.mark.parametrize("name", ["listwise", "binary"])
def test_budget_and_path_do_not_change_the_curve(backbone, name):
    _, expected = train(backbone("llama"), ROWS, task="rerank", loss__name=name)
    for number, change in enumerate([{"train__max_tokens": 50}, {"engine": "padded"}]):
        assert_same_curve(
            train(backbone("llama"), ROWS, f"run{number}", "rerank", loss__name=name, **change)[1], expected
        )


@pytest.mark.parametrize(("scale", "negatives"), [(1.0, None), (7.0, 1)])
def test_the_first_loss_is_the_cross_entropy_of_scaled_scores_over_the_first_negatives(backbone, scale, negatives):
    folder, rows = backbone("bert", **CLASSIFIER, initializer_range=0.5), ROWS[:8]
    score = regraft.load(folder, task="rerank").score
    pairs = [[(row["query"], text) for text in (row["positive"], *row["negative"][:negatives])] for row in rows]
    logits = [scale * torch.from_numpy(score(row_pairs)) for row_pairs in pairs]
    _, steps = train(folder, rows, task="rerank", loss__scale=scale, loss__negatives=negatives)
    assert steps[0]["loss"] == pytest.approx(np.mean([-row.log_softmax(0)[0] for row in logits]), rel=1e-4)


def test_a_template_writes_the_pair_and_is_saved(backbone):
    model, _ = train(backbone("llama"), ROWS[:2], task="rerank", model__template="where {query} is {document} .")
    for reranker in (model, regraft.load("run")):
        [sequence] = reranker.tokenize([("cat", "barn")])
        assert reranker.backbone.tokenizer.decode(sequence.ids, skip_special_tokens=True) == "where cat is barn ."


def test_a_decoder_computes_the_query_once(backbone):
    row = {"query": "where is the cat " * 8, "positive": "barn", "negative": ["lake", "hill", "road"]}
    model, steps = train(backbone("llama"), [row], task="rerank")
    [one] = model.tokenize([(row["query"], "barn")])
    assert len(one) < steps[0]["tokens"] < 2 * len(one)


def test_a_trained_encoder_loads_in_sentence_transformers(backbone):
    model, _ = train(backbone("bert"), ROWS, task="rerank", adapter__rank=2, model__max_length=24)
    regraft.export("run", "exported")
    pairs = [(row["query"], row["positive"] * 3) for row in ROWS]
    close(CrossEncoder("exported").predict(pairs, activation_fn=torch.nn.Identity()), model.score(pairs))


def test_eval_on_beir_reranks_the_retrievers_top_k(backbone):
    folder, rows = tiny.write_beir(Path("beir")), tiny.triplets(12)
    corpus = [row[column] for column in ("positive", "negative") for row in rows]
    reranker, retriever = (
        regraft.load(backbone("bert", **CLASSIFIER), task="rerank"),
        regraft.load(backbone("bert"), task="embed"),
    )
    expected = []
    for index, row in list(enumerate(rows))[8:]:
        ranking = np.argsort(-retriever.embed(corpus) @ retriever.embed(row["query"]))
        top = ranking[:6][np.argsort(-reranker.score([(row["query"], corpus[i]) for i in ranking[:6]]))]
        expected.append(ndcg([*top, *ranking[6:]], {index: 1}, 10))
    metrics = regraft.evaluate(reranker, folder, retriever=backbone("bert"), top_k=6)
    assert metrics["ndcg@10"] == pytest.approx(np.mean(expected))
    assert metrics["retriever/ndcg@10"] == regraft.evaluate(retriever, folder)["ndcg@10"] != metrics["ndcg@10"]
    with pytest.raises(regraft.SettingsError, match="retriever=MODEL"):
        regraft.evaluate(reranker, folder)


def test_rows_without_negatives_point_to_mining(backbone):
    with pytest.raises(regraft.SettingsError, match="regraft mine"):
        train(backbone("bert"), tiny.write_beir(Path("beir")), task="rerank")


@pytest.mark.parametrize(
    ("task", "teacher", "settings"),
    [
        ("rerank", CLASSIFIER | {"initializer_range": 0.5}, {}),
        ("embed", CLASSIFIER | {"initializer_range": 0.5}, {}),
        ("embed", {"seed": 1}, {"loss__target": "scores"}),
        ("embed", {"seed": 1}, {"loss__dimensions": [16, 32]}),
    ],
)
@pytest.mark.thinned(2)
def test_a_student_comes_closer_to_a_teacher_with_another_tokenizer(backbone, task, teacher, settings):
    settings = settings | {"loss__teacher": backbone("bert", **teacher), "train__batch_size": 16, "train__epochs": 30}
    _, steps = train(backbone("llama"), ROWS, task=task, train__learning_rate=3e-3, **settings)
    assert 0 <= steps[-1]["loss"] < steps[0]["loss"] / 2


def test_a_wider_teacher_is_met_through_a_projection_that_is_not_saved(backbone):
    texts = [{"text": text} for row in tiny.triplets(64) for text in row.values()]
    settings = {
        "loss__teacher": backbone("bert", hidden_size=48, initializer_range=0.5),
        "train__batch_size": 192,
        "train__epochs": 120,
    }
    model, steps = train(backbone("llama"), texts, train__learning_rate=3e-3, **settings)
    assert steps[-1]["loss"] < steps[0]["loss"] / 2
    assert model.width == 32


def test_a_model_has_nothing_to_learn_from_itself_and_texts_alone_will_do(backbone):
    texts = [{"text": row["positive"]} for row in ROWS]
    assert train(backbone("bert"), texts, loss__teacher=backbone("bert"))[1][0]["loss"] == pytest.approx(0, abs=1e-6)
    with pytest.raises(regraft.DataError, match="can only be distilled"):
        train(backbone("bert"), texts, "other")
