"""`eval` against a baseline, each example's result, and the interval of a run's before and after."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.core.errors import SettingsError

import tiny
from recipes import TASKS, recipe
from runs import nudge, train


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.thinned(3)
def test_every_task_is_compared_on_the_same_examples(backbone, cli, task):
    settings = recipe(task, backbone) | {"train.learning_rate": 1e-2}
    regraft.train(output="new", **settings)
    regraft.train(output="old", **settings | {"train.learning_rate": 0})
    words = [f"rewards={settings['rewards']}", "rollout.max_new_tokens=5"] if "rewards" in settings else []
    new, old, both = (
        json.loads(cli("eval", model, settings["data.train"], *words, *more)[1])
        for model, more in [("new", []), ("old", []), ("new", ["baseline=old", "-o", "each.csv"])]
    )
    assert both.items() > new.items()
    for name in (name for name in new if not name.endswith(("count", "skipped"))):
        assert both[f"baseline/{name}"] == old[name]
        assert both[f"difference/{name}"] == pytest.approx(new[name] - old[name])
        assert (
            both[f"difference/{name}/low"] - 1e-9
            <= both[f"difference/{name}"]
            <= both[f"difference/{name}/high"] + 1e-9
        )
    each = pd.read_csv("each.csv")
    assert len(each) == new["count"]
    shared = new.keys() & set(each.columns) - {"loss"}
    assert shared or "loss" in each
    for name in shared:
        assert (each[name].mean(), each[f"baseline/{name}"].mean()) == pytest.approx((new[name], old[name]))
    result = json.loads(Path("new/run.json").read_text())["result"]
    judge = next(iter(result["after"]))
    assert result["difference"][judge] == pytest.approx(result["after"][judge] - result["before"][judge])


def test_the_interval_is_scipys_paired_bootstrap(backbone):
    rows, old = tiny.scored_pairs(200), regraft.load(backbone("bert"), task="embed")
    new = regraft.load(backbone("bert"), task="embed")
    nudge(new)
    metrics = regraft.evaluate(new, rows, baseline=old, output="each.jsonl")
    each = pd.read_json("each.jsonl", lines=True, precise_float=True)

    def difference(gold, model, baseline):
        return stats.spearmanr(gold, model)[0] - stats.spearmanr(gold, baseline)[0]

    columns = each["score"], each["cosine"], each["baseline/cosine"]
    options = {"paired": True, "method": "percentile", "n_resamples": 2000, "rng": np.random.default_rng(1)}
    low, high = stats.bootstrap(columns, difference, **options).confidence_interval
    ends = [metrics[f"difference/spearman/{end}"] for end in ("low", "high")]
    assert ends == pytest.approx([low, high], abs=(high - low) / 10)  # Both are drawn at random.
    same = regraft.evaluate(old, rows, baseline=backbone("bert"))
    assert {value for name, value in same.items() if name.startswith("difference/")} == {0}


def test_a_report_has_the_interval_of_the_kept_step_even_if_it_came_before_a_resume(backbone):
    rows = tiny.scored_pairs(24)
    reversed_rows = [row | {"score": -row["score"]} for row in rows]
    settings = {"data__eval": reversed_rows, "train__eval_every": 1, "train__schedule": "constant", "train__warmup": 0}
    for steps in (3, 9):
        train(backbone("bert"), rows, train__max_steps=steps, **settings)
    result = json.loads(Path("run/run.json").read_text())["result"]
    assert result["kept_step"] <= 3
    compared = regraft.evaluate("run", reversed_rows, baseline=backbone("bert"))
    assert result["difference"] == pytest.approx(
        {name: compared[f"difference/{name}"] for name in result["difference"]}
    )
    low, high = (result["difference"][f"spearman/{end}"] for end in ("low", "high"))
    assert f"({low:.4g} to {high:.4g})" in Path("run/report.html").read_text()


def test_table_models_with_other_inputs_compare_and_those_with_other_targets_do_not():
    rows = tiny.table(60)
    for name, inputs, target in [("a", ["size"], "price"), ("b", ["animal"], "price"), ("c", ["size"], "liked")]:
        regraft.train(task="tabular", data={"train": rows}, input_features=inputs, output_features=target, output=name)
    assert regraft.evaluate("a", rows, baseline="b")["difference/price/rmse/high"] < 0
    with pytest.raises(SettingsError, match="same targets"):
        regraft.evaluate("a", rows, baseline="c")


def test_a_baseline_of_another_kind_and_an_output_that_is_the_data_are_refused(backbone):
    regraft.train(output="reward", **recipe("reward", backbone))
    file = tiny.write_jsonl(Path("rows.jsonl"), tiny.triplets(4))
    with pytest.raises(SettingsError, match="same kind"):
        regraft.evaluate(backbone("bert"), file, task="embed", baseline="reward")
    with pytest.raises(SettingsError, match="would replace the data"):
        regraft.evaluate(backbone("bert"), file, task="embed", output="./rows.jsonl")
    with pytest.raises(SettingsError, match="would replace the data"):
        regraft.evaluate(backbone("bert"), tiny.write_beir(Path("beir")), task="embed", output="beir/queries.jsonl")


def test_losses_over_different_tokens_get_no_difference(backbone):
    model = backbone("llama", auto=AutoModelForCausalLM)
    baseline = backbone("llama", auto=AutoModelForCausalLM, tokenizer_options={"words": ["quite other words"]})
    metrics = regraft.evaluate(model, tiny.preferences(4), baseline=baseline)
    assert "baseline/loss" in metrics and not any(name.startswith("difference/") for name in metrics)


def test_predict_keeps_a_column_that_has_the_name_of_its_result(backbone, cli):
    folder = backbone("llama", auto=AutoModelForSequenceClassification, num_labels=1)
    rows = tiny.write_jsonl(Path("rows.jsonl"), [{"query": "cat", "document": "barn", "score": 3, "given_score": 2}])
    row = json.loads(cli("predict", folder, rows, "task=rerank")[1])
    assert (row["given_given_score"], row["given_score"]) == (3, 2)
    assert row["score"] == pytest.approx(regraft.load(folder, task="rerank").score([("cat", "barn")])[0])
