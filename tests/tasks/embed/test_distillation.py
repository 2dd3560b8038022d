"""Teachers' scores, guides and triplets, held against sentence-transformers."""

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
TAUGHT = [row | {"teacher_scores": own} for row, own in zip(ROWS, SCORES, strict=True)]


def scaled_cosine(first, second):
    return 20 * st.util.pairwise_cos_sim(first, second)


@pytest.mark.parametrize(
    ("rows", "loss", "theirs"),
    [
        (TAUGHT, {}, partial(losses.DistillKLDivLoss, similarity_fct=scaled_cosine)),
        (
            TAUGHT,
            {"teacher_scale": 4},
            partial(losses.DistillKLDivLoss, similarity_fct=scaled_cosine, teacher_temperature=0.25),
        ),
        (TAUGHT, {"name": "margin_mse"}, partial(losses.MarginMSELoss, similarity_fct=scaled_cosine)),
        (
            ROWS,
            {"name": "triplet"},
            partial(losses.TripletLoss, distance_metric=losses.TripletDistanceMetric.COSINE, triplet_margin=0.2),
        ),
        (ROWS, {"name": "gist"}, losses.GISTEmbedLoss),
        (ROWS, {"name": "gist", "margin": -0.02}, partial(losses.GISTEmbedLoss, margin=-0.02)),
    ],
)
def test_the_loss_and_its_gradients_are_theirs(backbone, rows, loss, theirs):
    if loss.get("name") == "gist":
        loss = loss | {"guide": backbone("bert", seed=1)}
        theirs = partial(theirs, guide=st.SentenceTransformer(loss["guide"]))
    found, gradients = first_update(task="embed", model=backbone("bert"), data={"train": rows}, loss=loss)
    model = st.SentenceTransformer(backbone("bert"))
    expected = theirs(model)([model.preprocess([row[key] for row in ROWS]) for key in ROWS[0]], torch.tensor(SCORES))
    expected.backward()
    assert found == pytest.approx(expected.item(), rel=1e-4) and found > 0
    assert_same_gradients(
        gradients, {k.replace("0.model.", "backbone.network."): g for k, g in gradients_of(model).items()}
    )


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize("name", ["distill", "margin_mse"])
def test_scores_in_any_form_teach_what_their_teacher_would_and_it_is_run_once(backbone, monkeypatch, task, name):
    teacher = backbone("bert", auto=AutoModelForSequenceClassification, num_labels=1, initializer_range=0.5)
    rows = [row | {"negative": [row["negative"], "the farm"][: 1 + i % 2]} for i, row in enumerate(ROWS)]
    score, scored = regraft.load(teacher, task="rerank").score, []
    scores = [score([(row["query"], own) for own in (row["positive"], *row["negative"])]).tolist() for row in rows]
    compute = regraft.Reranker.score_tokens
    monkeypatch.setattr(
        regraft.Reranker, "score_tokens", lambda own, given: scored.extend(given) or compute(own, given)
    )

    def losses_of(rows, **settings):
        lines = train(backbone("bert"), rows, task=task, overwrite=True, loss__name=name, train__epochs=2, **settings)[
            1
        ]
        return [line["loss"] for line in lines]

    expected = losses_of(rows, loss__teacher=teacher)
    assert len(scored) == len({*scored}) or task == "rerank"  # A student is scored too, when it is saved.
    forms = {
        "teacher_scores": lambda own: {"teacher_scores": own},
        "label": lambda own: {"label": [own[0] - other for other in own[1:]]},
        ("pos_scores", "neg_scores"): lambda own: {"pos_scores": own[:1], "neg_scores": own[1:]},
    }
    for columns, cells in forms.items():
        pd.DataFrame([row | cells(own) for row, own in zip(rows, scores, strict=True)]).to_csv("rows.csv", index=False)
        named = {} if columns == "teacher_scores" else {"teacher_scores": np.atleast_1d(columns).tolist()}
        assert losses_of("rows.csv", data__columns=named) == pytest.approx(expected, rel=1e-3)


def test_a_neighborhood_is_one_example_whose_documents_are_computed_once(backbone):
    rows = [row | {"negative": ROWS[0]["negative"], "neighborhood": i // 3} for i, row in enumerate(TAUGHT)]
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
        ([ROWS[0], TAUGHT[1]], {}, "1 rows have no teacher's scores"),
    ],
)
def test_what_cannot_be_taught_is_refused(backbone, rows, settings, message):
    with pytest.raises(regraft.RegraftError, match=message):
        train(backbone("bert"), rows, **settings)
