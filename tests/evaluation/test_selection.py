"""Choosing the best step or trial does not inflate its score, and intervals have their stated coverage."""

import json
from pathlib import Path

import numpy as np
import pytest

import regraft
from regraft.evaluation.comparison import bootstrap_metrics, paired_differences
from regraft.evaluation.result import Evaluation
from regraft.evaluation.selection import best_in_each_resample, bootstrap_candidate, without_optimism
from regraft.evaluation.statistics import means
from regraft.tasks.embed.task import EmbedTask

import tiny
from runs import train


def evaluation(values, groups=None):
    return Evaluation(len(values), means({"ndcg@10": values}), lambda i: {"row": i}, lambda i: {}, [], groups=groups)


def score_by(monkeypatch, values):
    monkeypatch.setattr(EmbedTask, "evaluator", lambda *_: lambda model: evaluation(values()))


def result_of(run):
    return json.loads(Path(run, "run.json").read_text())["result"]


def test_the_best_of_many_candidates_that_toss_coins_is_scored_at_a_half():
    rng, results = np.random.default_rng(0), []
    for _ in range(150):
        tosses = rng.integers(2, size=(8, 50)).astype(float)
        candidates = [bootstrap_candidate({"": evaluation(row)}, "ndcg@10") for row in tosses]
        best, winner = tosses.mean(1).max(), candidates[tosses.mean(1).argmax()]
        results.append(
            [best, without_optimism({"ndcg@10": best}, winner, best_in_each_resample(candidates))["ndcg@10"]]
        )
    raw, reported = np.mean(results, 0)
    assert raw > 0.58 and abs(reported - 0.5) < 0.02


def test_a_step_that_is_plainly_the_best_keeps_its_score_and_a_resumed_run_reports_the_same(backbone, monkeypatch):
    rows, noise = tiny.triplets(2), np.random.default_rng(0).random((7, 30))
    options = {"data__eval": rows, "train__eval_every": 1}
    for name, values, lengths in [("whole", noise, [6]), ("resumed", noise, [3, 6]), ("clear", noise.cumsum(0), [6])]:
        done = []
        score_by(monkeypatch, lambda values=values, done=done: values[len(done)])
        for steps in lengths:
            count = lambda record, done=done: done.append(1) if "eval" not in record else None  # noqa: E731
            train(backbone("bert"), rows, name, train__max_steps=steps, callbacks=[count], **options)
    assert result_of("whole")["after"] == result_of("resumed")["after"]
    assert result_of("whole")["after"]["ndcg@10"] < noise[1:].mean(1).max()
    assert result_of("whole")["difference"]["ndcg@10"] == pytest.approx(
        result_of("whole")["after"]["ndcg@10"] - noise[0].mean()
    )
    assert result_of("clear")["after"]["ndcg@10"] == pytest.approx(noise.sum(0).mean())


def test_a_trial_that_wins_by_one_example_does_not_keep_its_score(backbone, monkeypatch):
    rows, right = tiny.triplets(2), (np.arange(41) % 2 == 0).astype(float)
    scores = iter([right, right, right, 1 - right])  # Of each trial, before and after. They never agree.
    score_by(monkeypatch, lambda: next(scores))
    recipe = {"task": "embed", "model": backbone("bert"), "data.train": rows, "data.eval": rows}
    results = regraft.tune(output="search", space={"train.learning_rate": [1e-5, 1e-3]}, **recipe)
    assert results["trial"] == 1 and 0.3 < results["value"] < 0.5 < right.mean()


@pytest.mark.parametrize(("size", "copies"), [(8, 1), (30, 5)])
@pytest.mark.thinned(2)
def test_a_95_percent_interval_holds_the_true_difference_that_often(size, copies):
    rng, groups, holds = np.random.default_rng(0), np.repeat(np.arange(size), copies), []
    baseline = bootstrap_metrics({"": evaluation(np.zeros(len(groups)), groups)})
    for _ in range(300):
        results = paired_differences({"": evaluation(rng.normal(size=size)[groups], groups)}, baseline)
        holds.append(results["ndcg@10/low"] <= 0 <= results["ndcg@10/high"])
    assert 0.92 <= np.mean(holds) <= 0.98


def test_copies_of_held_out_rows_do_not_narrow_an_interval(backbone):
    rows, models = tiny.scored_pairs(30), [backbone("bert"), backbone("bert", seed=1)]
    once, often = (regraft.evaluate(models[0], rows * n, task="embed", baseline=models[1]) for n in (1, 5))
    for end in ("low", "high"):
        assert often[f"difference/pearson/{end}"] == pytest.approx(once[f"difference/pearson/{end}"], abs=1e-3)
