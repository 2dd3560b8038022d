"""Teachers' scores, guides and triplets, held against sentence-transformers."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sentence_transformers as st
import torch
from sentence_transformers.sentence_transformer import losses
from transformers import AutoModelForSequenceClassification

import regraft

import tiny
from gradients import assert_same_gradients, gradients_of
from runs import first_update, train

ROWS = tiny.triplets(6)
SCORES = np.random.default_rng(0).normal(size=(6, 2)).round(3).tolist()
SCORED_ROWS = [row | {"teacher_scores": scores} for row, scores in zip(ROWS, SCORES, strict=True)]


def scaled_cosine(first, second):
    return 20 * st.util.pairwise_cos_sim(first, second)


@pytest.mark.parametrize(
    ("rows", "loss", "reference_loss"),
    [
        (SCORED_ROWS, {}, partial(losses.DistillKLDivLoss, similarity_fct=scaled_cosine)),
        (
            SCORED_ROWS,
            {"teacher_scale": 4},
            partial(losses.DistillKLDivLoss, similarity_fct=scaled_cosine, teacher_temperature=0.25),
        ),
        (SCORED_ROWS, {"name": "margin_mse"}, partial(losses.MarginMSELoss, similarity_fct=scaled_cosine)),
        (
            ROWS,
            {"name": "triplet"},
            partial(losses.TripletLoss, distance_metric=losses.TripletDistanceMetric.COSINE, triplet_margin=0.2),
        ),
        (ROWS, {"name": "gist"}, losses.GISTEmbedLoss),
        (ROWS, {"name": "gist", "margin": -0.02}, partial(losses.GISTEmbedLoss, margin=-0.02)),
    ],
)
def test_the_loss_and_its_gradients_equal_sentence_transformers(backbone, rows, loss, reference_loss):
    if loss.get("name") == "gist":
        loss = loss | {"guide": backbone("bert", seed=1)}
        reference_loss = partial(reference_loss, guide=st.SentenceTransformer(loss["guide"]))
    found, gradients = first_update(task="embed", model=backbone("bert"), data={"train": rows}, loss=loss)
    model = st.SentenceTransformer(backbone("bert"))
    expected = reference_loss(model)(
        [model.preprocess([row[key] for row in ROWS]) for key in ROWS[0]], torch.tensor(SCORES)
    )
    expected.backward()
    assert found == pytest.approx(expected.item(), rel=1e-4) and found > 0
    assert_same_gradients(
        gradients, {k.replace("0.model.", "backbone.network."): g for k, g in gradients_of(model).items()}
    )


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize("name", ["distill", "margin_mse"])
@pytest.mark.thinned(2)
def test_scores_in_any_form_teach_what_their_teacher_would_and_it_is_run_once(backbone, monkeypatch, task, name):
    teacher = backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.5)
    rows = [row | {"negative": [row["negative"], "the farm"][: 1 + i % 2]} for i, row in enumerate(ROWS)]
    reranker = regraft.load(teacher, task="rerank")
    pairs = [[(row["query"], text) for text in (row["positive"], *row["negative"])] for row in rows]
    scores = [reranker.score(row_pairs).tolist() for row_pairs in pairs]
    compute, teacher_inputs = regraft.Reranker.score_tokens, []

    def recording(model, sequences):
        if model.source.name == reranker.source.name:  # A student that is a reranker is scored too, when it is saved.
            teacher_inputs.extend(sequences)
        return compute(model, sequences)

    def losses_of(rows, **settings):
        settings |= {"task": task, "overwrite": True, "loss__name": name, "train__epochs": 2}
        return [step["loss"] for step in train(backbone("bert"), rows, **settings)[1]]

    monkeypatch.setattr(regraft.Reranker, "score_tokens", recording)
    expected = losses_of(rows, loss__teacher=teacher)
    assert Counter(teacher_inputs) == Counter(reranker.tokenize([pair for row_pairs in pairs for pair in row_pairs]))
    forms = {
        "teacher_scores": lambda logits: {"teacher_scores": logits},
        "label": lambda logits: {"label": [logits[0] - negative for negative in logits[1:]]},
        ("pos_scores", "neg_scores"): lambda logits: {"pos_scores": logits[:1], "neg_scores": logits[1:]},
    }
    for columns, cells in forms.items():
        table = pd.DataFrame([row | cells(logits) for row, logits in zip(rows, scores, strict=True)])
        table.to_csv("rows.csv", index=False)
        named = {} if columns == "teacher_scores" else {"teacher_scores": np.atleast_1d(columns).tolist()}
        assert losses_of("rows.csv", data__columns=named) == pytest.approx(expected, rel=1e-3)


def test_a_neighborhood_is_one_example_whose_documents_are_computed_once(backbone):
    rows = [row | {"negative": ROWS[0]["negative"], "neighborhood": i // 3} for i, row in enumerate(SCORED_ROWS)]
    settings = {"task": "embed", "model": backbone("bert", dropout=0.1)}
    model = regraft.train(data={"train": rows}, output="run", **settings | {"train.shuffle": False})
    texts = {row[key] for row in rows[:3] for key in ROWS[0]}
    assert [line["tokens"] for line in tiny.read_metrics(Path("run"))[0]][:-1] == [
        sum(map(len, model.tokenize([*texts], None)))
    ]


def test_a_cache_that_cannot_be_written_does_not_stop_a_run(backbone, monkeypatch, caplog):
    Path("file").touch()
    monkeypatch.setenv("REGRAFT_CACHE", "file")
    assert train(backbone("bert"), ROWS, loss__teacher=backbone("bert", seed=1))[1][0]["loss"] > 0
    assert "the teacher is run at each step" in caplog.text


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (ROWS, {"loss__name": "margin_mse"}, "data.columns.teacher_scores"),
        (ROWS, {"loss__name": "gist"}, "loss.guide go together"),
        (ROWS, {"loss__margin": 1}, "loss.margin has no effect"),
        ([{"query": "a", "positive": "b"}], {"loss__name": "triplet"}, "cannot learn from rows without negatives"),
        ([ROWS[0] | {"teacher_scores": [1, 2, 3]}], {}, "3 teacher's scores for 2 documents"),
        ([ROWS[0] | {"teacher_scores": [1, "high"]}], {}, "must be a finite number"),
        ([ROWS[0], SCORED_ROWS[1]], {}, "1 rows have no teacher's scores"),
    ],
)
def test_bad_distillation_settings_and_scores_are_refused(backbone, rows, settings, message):
    with pytest.raises(regraft.RegraftError, match=message):
        train(backbone("bert"), rows, **settings)
