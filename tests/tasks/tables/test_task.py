import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.core.errors import DataError, ModelError
from regraft.data.splits.stored import Splits
from regraft.engine.parallel.world import World
from regraft.tasks.tables.task import TabularTask

import tiny
from runs import assert_same_curve, assert_same_weights, close, command, curve, train

INPUTS = ["review", "animal", "size", "tame", "seen", "places", "position"]
TARGETS = ["liked", "price", "home", "traits", "corner"]
FAST = {"train__max_steps": 4}


def fit(model, rows, output="run", inputs=INPUTS, targets=("liked",), **settings):
    return train(model, rows, output, "tabular", input_features=inputs, output_features=list(targets), **settings)


def probabilities(model, rows=None):
    return model.predict(rows or tiny.table(12, 1))["liked_probability"].to_numpy()


@pytest.fixture
def bert(backbone):
    return backbone("bert")


@pytest.mark.parametrize(
    "combiner",
    [
        "concat",
        {"type": "transformer", "width": 32, "layers": 1},
        {"type": "comparator", "groups": [INPUTS[:2], INPUTS[2:]]},
    ],
    ids=str,
)
@pytest.mark.thinned(3)
def test_every_type_of_target_is_learned_with_every_combiner(bert, combiner):
    settings = {"train__epochs": 25, "train__batch_size": 32, "train__learning_rate": 1e-2}
    model, _ = fit(bert, tiny.table(300), targets=TARGETS, combiner=combiner, **settings)
    result = regraft.evaluate(model, tiny.table(100, 1))
    for name in ("liked/accuracy", "liked/roc_auc", "home/accuracy", "traits/f1"):
        assert result[name] > 0.9, name
    assert max(result["liked/baseline_accuracy"], result["home/baseline_accuracy"], result["traits/baseline_f1"]) < 0.65
    for name in ("price", "corner"):
        assert result[f"{name}/rmse"] < result[f"{name}/baseline_rmse"] / 3


def test_the_command_needs_only_a_table_and_a_target(bert, cli):
    table = pd.DataFrame(tiny.table(120)).drop(columns=["liked", "home", "traits", "corner"])
    table.assign(review=table["review"] + " " + table["id"].astype(str)).to_csv("t.csv", index=False)  # No duplicates.
    words = "train", "task=tabular", "data.train=t.csv", "output_features=[Price]", f"model={bert}", "quality=fast"
    code, out, err = cli(*words)
    assert code == 0, err
    assert "Left out as ids or as empty: 'id'" in err and "'size' alone all but gives 'price' away" in err
    assert "Holding out 12 rows" in err and "Stopped early" in err
    recipe = yaml.safe_load(Path("runs/tabular/recipe.yaml").read_text())
    assert [f["type"] for f in recipe["input_features"]] == [
        "text",
        "category",
        "number",
        "binary",
        "date",
        "set",
        "vector",
    ]
    assert cli("train", "runs/tabular/recipe.yaml")[1] == out
    assert "finished already" in cli(*words)[2]
    findings = json.loads(cli("doctor", "runs/tabular", "--json")[1])
    assert (findings["healthy"], findings["columns"]["seen"]) == (True, "date (dates)")
    result = json.loads(cli("eval", "runs/tabular", "t.csv", "importance=true")[1])
    assert result["importance/size"] > 10 * abs(result["importance/animal"])


@pytest.mark.parametrize("kind", ["csv", "parquet", "xlsx", "jsonl"])
def test_predict_keeps_the_users_columns_and_order(bert, cli, kind):
    model, _ = fit(bert, tiny.table(40), inputs=INPUTS[:5], **FAST)
    frame = pd.DataFrame(tiny.table(9, 1))[["id", *INPUTS[:5]]].assign(note="=1+1")
    frame.loc[3, "review"] = frame.loc[4, "size"] = None
    write = {
        "jsonl": lambda p: frame.to_json(p, orient="records", lines=True),
        "xlsx": frame.drop(columns="note").to_excel,
    }
    read = {"jsonl": lambda p: pd.read_json(p, lines=True), "xlsx": pd.read_excel}
    write.get(kind, getattr(frame, f"to_{kind}", None))(f"in.{kind}", **({} if kind == "jsonl" else {"index": False}))
    assert cli("predict", "run", f"in.{kind}", "-o", f"out.{kind}")[0] == 0
    result, expected = read.get(kind, getattr(pd, f"read_{kind}", None))(f"out.{kind}"), model.predict(frame)
    assert list(result.columns) == [name for name in expected.columns if kind != "xlsx" or name != "note"]
    assert result["id"].tolist() == frame["id"].tolist()
    close(result["liked_probability"], expected["liked_probability"])


def test_a_frame_keeps_its_index_and_a_row_does_not_depend_on_the_others(bert):
    model, _ = fit(bert, tiny.table(40), encoder={"trainable": True}, **FAST)
    frame = pd.DataFrame(tiny.table(6, 1), index=[9, 3, 3, 7, 1, 0])
    whole = model.predict(frame)
    assert whole.index.tolist() == [9, 3, 3, 7, 1, 0] and "liked_prediction" not in frame
    close(whole["liked_probability"], [model.predict(frame[i : i + 1])["liked_probability"].item() for i in range(6)])
    assert len(model.predict(frame[:0])) == 0


def test_true_blank_and_false_are_three_states_in_a_file_and_in_a_frame(bert, cli):
    model, _ = fit(bert, tiny.table(40), inputs=["tame", "size"], **FAST)
    Path("t.csv").write_text("tame,size\nTRUE,1\n,1\nfalse,1\n")
    from_file = [json.loads(line)["liked_probability"] for line in cli("predict", "run", "t.csv")[1].splitlines()]
    close(model.predict(pd.read_csv("t.csv"))["liked_probability"], from_file)
    assert len(set(from_file)) == 3


def test_a_constant_column_and_an_unseen_category_give_finite_results(bert):
    model, _ = fit(bert, [row | {"size": 0.1} for row in tiny.table(40)], **FAST)
    assert np.isfinite(probabilities(model, [row | {"animal": "yak", "size": 1e30} for row in tiny.table(3)])).all()


def test_mistakes_are_named_with_their_row(bert, cli):
    rows = tiny.table(40)
    model, _ = fit(bert, rows, inputs=["size", "animal"], **FAST)
    rows[6]["size"] = "large"
    with pytest.raises(DataError, match="row 7: 'size' must be a finite number, not 'large'"):
        fit(bert, rows, "other", inputs=["size"])
    assert not Path("other").exists()
    with pytest.raises(DataError, match="Row 7: 'size' must be a finite number"):
        model.predict(rows)
    with pytest.raises(DataError, match="Row 1 has no column 'animal'"):
        model.predict([{"size": 1}])
    code, _, err = cli("predict", "run", tiny.write_jsonl(Path("t.jsonl"), rows))
    assert code == 2 and "t.jsonl, line 7: 'size'" in err
    written = cli("predict", "run", "t.jsonl", "data.bad_rows=skip")[1].splitlines()
    assert (len(written), json.loads(written[6])["liked_prediction"]) == (40, None)
    assert "has no column for animal" in cli("predict", "run", tiny.write_jsonl(Path("u.jsonl"), [{"size": 1}]))[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": ["review"], "inputs": ["size"]}, "task=sft"),
        ({"targets": ["lik"]}, "Did you mean 'liked'"),
        ({"inputs": ["liked"]}, "named twice"),
        ({"inputs": [{"name": "size", "type": "number", "width": 4}]}, "`width` has no effect"),
        ({"inputs": ["size"], "adapter__rank": 2}, "none to train"),
        ({"encoder": {"learning_rate": 1.0}}, "is frozen"),
        ({"encoder": {"trainable": True, "quantize": "nf4"}}, "adapter.rank"),
        ({"targets": [{"name": "home", "class_weights": {"moon": 2}}]}, "no class 'moon'"),
        ({"combiner": "comparator"}, "combiner.groups"),
        ({"combiner": {"type": "comparator", "groups": [["size"], ["tame"]]}}, "all the inputs"),
    ],
)
def test_settings_that_cannot_take_effect_are_refused(bert, settings, message):
    with pytest.raises(regraft.RegraftError, match=message):
        fit(bert, tiny.table(40), **settings)


def test_nothing_is_fitted_on_held_out_rows_and_a_split_column_is_honoured(bert):
    rows = [row | {"split": ("train", "train", "validation", "test")[i % 4]} for i, row in enumerate(tiny.table(40))]
    rows = [row if row["split"] == "train" else row | {"size": 1e3, "animal": "yak", "review": "zebra"} for row in rows]
    model, _ = fit(bert, rows, types={"review": "text", "id": "number"}, inputs=[*INPUTS, "id"], **FAST)
    review, animal, size = model.schema.inputs[:3]
    assert size.mean == pytest.approx([np.mean([row["size"] for row in rows if row["split"] == "train"])])
    assert "yak" not in animal.labels and "zebra" not in review.ngrams.terms and "good day" in review.ngrams.terms
    assert tiny.read_metrics(Path("run"))[1][0]["eval"]["count"] == regraft.evaluate(model, rows)["count"] == 10


def test_the_held_out_tenth_is_stratified_and_seeded():
    def held_out(seed):
        rows = [{"x": i / 7, "y": "rare" if i < 20 else "usual"} for i in range(200)]
        recipe = make_recipe(
            None, {"task": "tabular", "data.train": rows, "output_features": "y", "train.seed": seed}, ["quality=fast"]
        )
        return TabularTask.read_data(recipe, Splits()).held_out[""].values

    assert [row["y"] for row in held_out(0)] == ["rare"] * 2 + ["usual"] * 18
    assert held_out(0) == held_out(0) != held_out(1)


def test_the_loss_is_the_weighted_sum_of_means_over_the_rows_that_have_each_target(bert, caplog):
    rows = [row | ({"price": None} if i % 3 else {}) for i, row in enumerate(tiny.table(8))]
    targets = [{"name": "liked", "class_weights": {True: 3}}, {"name": "price", "weight": 0.5}]
    settings = {"data__eval": rows, "train__learning_rate": 0, "train__max_steps": 1, "model__dropout": 0}
    model, [step] = fit(bert, rows, inputs=["size", "tame"], targets=targets, **settings)
    logits, prices = model.outputs(model.prepare(rows))
    liked, given = torch.tensor([float(row["liked"]) for row in rows]), np.array([row["price"] for row in rows[::3]])
    first = torch.nn.functional.binary_cross_entropy_with_logits(logits[:, 0], liked, pos_weight=torch.tensor(3.0))
    second = np.square(prices[::3, 0].numpy() - (given - given.mean()) / given.std()).mean()
    assert step["loss"] == pytest.approx(float(first) + 0.5 * second, abs=1e-5)
    assert "5 training rows have no 'price'" in caplog.text


def test_a_frozen_backbone_is_not_saved_and_encodes_each_text_once(bert):
    shutil.copytree(bert, "base")
    rows = [row | {"title": row["review"]} for row in tiny.table(30)]
    settings = {"task": "tabular", "model": "base", "data.train": rows, "data.eval": rows, "output_features": "liked"}
    settings["quality"] = "fast"
    steppers = [prepare(make_recipe(None, settings), World(torch.device("cpu"))).stepper for _ in range(2)]
    assert all(stepper.streams[""].objective.prepared.size == 30 for stepper in steppers)
    [engine], [again] = (stepper.engines for stepper in steppers)
    sequences = (
        steppers[0].model.encoders.by_column["review"].tokenize(list({row["review"] for row in rows}), "document")
    )
    assert (engine.tokens, again.tokens) == (sum(map(len, sequences)), 0)

    model, steps = fit("base", rows, **FAST)
    assert steps[0]["tokens"] == 0
    assert [path.name for path in Path("run/model").rglob("*.safetensors")] == ["table.safetensors"]
    regraft.export("run", "alone")
    shutil.rmtree("base")
    close(probabilities(regraft.load("alone")), probabilities(model))
    with pytest.raises(ModelError, match="needs its base model"):
        regraft.load("run")


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.thinned(2)
def test_with_an_adapter_only_it_and_our_layers_change(backbone, quantize):
    folder = backbone("llama", auto=AutoModelForCausalLM, hidden_size=64, intermediate_size=64)
    rows = [row | {"title": row["animal"] + " of mine"} for row in tiny.table(40)]
    encoder = {"adapter": {"rank": 2}, "quantize": quantize, "learning_rate": 1e-2}
    inputs = [{"name": "review", "encoder": encoder}, {"name": "title", "encoder": encoder | {"pooling": "mean"}}]
    settings = {"model": folder, "data.train": rows, "input_features": inputs, "output_features": "liked"}
    settings |= {"task": "tabular", "train.max_steps": 3, "train.keep": "last"}  # The step that stays in memory.
    loop = prepare(make_recipe(None, settings), World(torch.device("cpu")))
    model = loop.model
    model.prepare_for_training()
    assert len(model.backbones) == len(model.backbones[0].peft_model.peft_config) == 1
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    loop.train()
    moved = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert moved == {name for name in before if "lora_" in name or not name.startswith("encoders")}
    assert all("lora_" in name for name in load_file("runs/tabular/model/encoder-0/adapter_model.safetensors"))
    if quantize:
        written = command("predict", "runs/tabular", tiny.write_jsonl(Path("t.jsonl"), rows)).stdout.splitlines()
        close([json.loads(line)["liked_probability"] for line in written], probabilities(model, rows))
    regraft.export("runs/tabular", "merged")
    np.testing.assert_allclose(probabilities(regraft.load("merged"), rows), probabilities(model, rows), atol=1e-4)


def test_a_trained_backbone_has_its_own_rate_and_no_budget_changes_the_gradient(bert):
    rows = [row | ({"review": ""} if i % 5 == 0 else {}) for i, row in enumerate(tiny.table(40))]
    settings = {"encoder": {"trainable": True}, "model__dropout": 0, **FAST}
    model, expected = fit(bert, rows, **settings)
    assert_same_curve(fit(bert, rows, "small", train__max_tokens=40, engine="padded", **settings)[1], expected)
    still, _ = fit(bert, rows, "still", encoder={"trainable": True, "learning_rate": 0}, **FAST)
    start = regraft.load(bert, task="embed")
    assert_same_weights(still.encoders.embedders[0], start)
    assert not np.allclose(model.encoders.embedders[0].embed(["a"]), start.embed(["a"]), atol=1e-5)


def test_a_run_goes_on_bit_for_bit(backbone):
    settings = {
        "encoder": {"trainable": True},
        "train__schedule": "constant",
        "train__warmup": 0,
        "train__keep": "last",
    }
    folder, rows = backbone("bert", dropout=0.1), tiny.table(40)
    unbroken, expected = fit(folder, rows, "unbroken", train__max_steps=7, **settings)
    fit(folder, rows, train__max_steps=3, **settings)
    resumed, steps = fit(folder, rows, train__max_steps=7, **settings)
    assert curve(steps) == curve(expected)
    assert probabilities(resumed).tolist() == probabilities(unbroken).tolist()


def test_a_table_as_r_and_pandas_leave_it(cli):
    lines = [
        f"{('01234', '02345')[i % 2]};{i * 100 + 950:,};{('3,5', 'NA', '2,25')[i % 3]};{'abc'[i % 3]} d"
        for i in range(30)
    ]
    rows = [
        line.replace(",", ".", line.split(";")[1].count(",")) + f";{('1', '2', '3', 'NA')[i % 4]}"
        for i, line in enumerate(lines)
    ]
    Path("t.csv").write_text("\n".join(["zip;km;price;tags;stars", *rows]))
    model = regraft.train(
        task="tabular", data={"train": "t.csv"}, types={"tags": "set"}, output_features="stars", train={"max_steps": 1}
    )
    code, km, _, tags = model.schema.inputs
    assert sorted(model.schema.targets[0].column.written) == [1, 2, 3]
    assert km.mean[0] > 950 and sorted(tags.labels) == list("abcd")
    assert code.label_ids["2345"] == code.label_ids["02345"]
    assert (
        cli("predict", "runs/tabular", "t.csv", "-o", "out.xlsx")[0]
        == cli("predict", "runs/tabular", "out.xlsx", "-o", "out.parquet")[0]
        == 0
    )
