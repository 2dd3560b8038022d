"""Models that are Python objects, tasks of one's own, and `fit`."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import regraft
from regraft.core.errors import ModelError, RunError, SettingsError

import kills
import tiny
from recipes import assignments, recipe
from runs import assert_same_curve, assert_same_weights, close, nudge, train

ROWS = tiny.triplets(17)


def lines(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("given", ["regraft", "transformers", "with its tokenizer"])
@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.thinned(4)
def test_a_model_in_memory_is_trained_as_it_is_now_and_is_not_changed(backbone, given, rank):
    folder = backbone("bert")
    model = (
        regraft.load(folder, task="embed", pooling="cls") if given == "regraft" else AutoModel.from_pretrained(folder)
    )
    nudge(model)
    model.save("saved") if given == "regraft" else model.save_pretrained("saved")
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    expected, _ = train({"name": "saved", "tokenizer": folder}, ROWS, "named", adapter__rank=rank)
    model_setting = {"name": model, "tokenizer": tiny.tokenizer("bert")} if given == "with its tokenizer" else model
    assert "17 examples" in regraft.train(task="embed", model=model_setting, data={"train": ROWS}, dry_run=True)
    assert not Path("runs").exists()
    found, _ = train(model_setting, ROWS, adapter__rank=rank)
    assert_same_weights(found, expected)
    assert found.pooling == expected.pooling
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert len(list(Path("run").glob("*base-*"))) == bool(rank)
    assert len(train(model_setting, ROWS, adapter__rank=rank, train__epochs=2)[1]) == 6
    nudge(model)
    with pytest.raises(RunError, match="another run"):
        train(model_setting, ROWS, adapter__rank=rank, train__epochs=2)
    shutil.move("run", "moved")
    assert regraft.load("moved").embed(["a"]).shape == (1, 32)
    assert len(list(Path("moved").glob("*base-*"))) == bool(rank)


@pytest.mark.parametrize("task", ["sft", "embed", "reward"])
def test_weights_that_are_frozen_in_a_given_model_stay_as_they_are(backbone, task):
    start = AutoModelForCausalLM.from_pretrained(recipe("sft", backbone)["model"])
    start.model.layers[0].requires_grad_(False)
    start.lm_head.requires_grad_(False)
    trained = regraft.train(output="run", **recipe(task, backbone) | {"model": start, "train.max_steps": 2})
    after = trained.backbone.network.base_model.state_dict()
    same = {name for name, weight in start.model.named_parameters() if torch.equal(weight, after[name])}
    assert same == {name for name, weight in start.model.named_parameters() if not weight.requires_grad}


def test_a_peft_model_is_taken_unless_its_base_was_changed_in_memory(backbone):
    base = AutoModel.from_pretrained(backbone("bert"), dtype=torch.bfloat16).float()
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["query"]))
    nudge(adapted)
    assert train(adapted, ROWS, train__max_steps=1)[0].backbone.base.name == backbone("bert")
    base.encoder.layer[0].attention.self.query.base_layer.weight.data[0, 0] += 0.01
    with pytest.raises(ModelError, match=r"query\.weight was changed in memory"):
        train(adapted, ROWS, "other")


def test_a_trained_adapter_goes_on_into_the_next_task_and_other_processes(backbone):
    start = AutoModelForCausalLM.from_pretrained(recipe("sft", backbone)["model"])
    tuned = regraft.train(output="sft", **recipe("sft", backbone) | {"model": start, "adapter.rank": 2})
    regraft.train(output="named", **recipe("dpo", backbone) | {"model": "sft"})
    regraft.train(output="given", **recipe("dpo", backbone) | {"model": tuned, "parallel.workers": 2})
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("given", "named")))


def test_objects_that_cannot_be_saved_whole_are_refused(backbone):
    class Changed(type(tiny.network("bert"))):
        pass

    for model, message in [
        (tiny.network("bert"), "no tokenizer"),
        (torch.nn.Linear(2, 2), "not a Linear"),
        (Changed(tiny.config("bert")), "not a Changed"),
    ]:
        with pytest.raises(ModelError, match=message):
            train(model, ROWS)
        assert not Path("run").exists()
    train({"name": tiny.network("bert"), "tokenizer": AutoTokenizer.from_pretrained(backbone("bert"))}, ROWS)


TASK = """
import torch
import regraft


class Regress(regraft.Objective):
    def __init__(self, model, power):
        self.model, self.head, self.power = model, torch.nn.Linear(model.width, 1), power

    def updates(self, batch, step):
        def parts():
            vectors = self.model(self.model.tokenize([row["review"] for row in batch], None))[:, 0]
            errors = self.head(vectors)[:, 0] - torch.tensor([float(row["liked"]) for row in batch])
            yield {"loss": errors.abs().pow(self.power).sum()}

        return [regraft.Update(len(batch), parts)]


class Liking(regraft.Task):
    model_type = regraft.Embedder

    def stream(self, data, loss):
        return regraft.Stream(data, Regress(self.model, loss.options["power"]))
"""


def test_a_task_of_ones_own_gets_all_that_ours_get(backbone, cli):
    Path("own.py").write_text(TASK)
    settings = {"task": "own.py:Liking", "model": backbone("bert"), "model.pooling": "cls", "loss.options.power": 2}
    settings |= {"data.train": tiny.write_jsonl(Path("rows.jsonl"), tiny.table(40)), "data.eval": 0.2}
    settings |= {"train.batch_size": 8, "train.epochs": 3, "train.learning_rate": 1e-3, "train.save_every": 1}
    assert "'review'" in cli("train", *assignments(settings), "--dry-run")[1]
    code, out, _ = cli("train", *assignments(settings))
    result = json.loads(out)
    assert code == 0 and result["steps"] == 12 and result["after"]["loss"] < result["before"]["loss"]
    assert regraft.load("runs/liking").pooling == "cls" and Path("runs/liking/report.html").exists()
    regraft.train(output="two", **settings | {"parallel.workers": 2})
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("two", "runs/liking")))
    assert kills.kill_and_resume(settings, ["checkpoints/step-000003"]) == 1
    Path("own.py").write_text(TASK.replace('row["liked"]', 'row["loved"]'))
    assert "the content of task.function has changed" in cli("train", *assignments(settings))[2]
    code, _, message = cli("train", *assignments(settings), "output=other")
    assert code == 2 and "own.py, line 13: KeyError: 'loved'" in message and not Path("other").exists()
    assert "subclass of regraft.Task" in cli("train", *assignments(settings), "task=own.py:Regress")[2]


def likelihood(model, batch):
    sequences = [model.dialogues.answer(row["prompt"], row["completion"])[0] for row in batch]
    return -model(sequences).sum() / sum(len(sequence.labels) for sequence in sequences)


@pytest.mark.parametrize("adapter", [None, {"rank": 2}])
def test_fit_follows_the_recipe_that_says_the_same_and_resumes(backbone, adapter):
    settings = recipe("sft", backbone) | {"data.eval": None, "train.schedule": "constant", "train.warmup": 0}
    expected = regraft.train(output="recipe", adapter=adapter or {}, **settings)
    rows = [json.loads(line) for line in Path("sft.jsonl").read_text().splitlines()]
    options = {"batch_size": 8, "learning_rate": 1e-3, "schedule": "constant", "warmup": 0, "output": "run"}
    for steps in (2, 4):
        model = regraft.load(settings["model"], training=True, adapter=adapter)
        assert regraft.fit(model, regraft.Stream(rows, likelihood), max_steps=steps, **options) is model
    assert_same_curve(tiny.read_metrics(Path("run"))[0], tiny.read_metrics(Path("recipe"))[0])
    close(model.check_outputs(model.check_inputs), expected.check_outputs(model.check_inputs))
    with pytest.raises(RunError, match="the content of stream has changed"):
        regraft.fit(model, regraft.Stream(rows[::-1], likelihood), max_steps=4, **options)


def test_fit_mixes_streams_and_leaves_the_model_at_its_best_step(backbone):
    model, scores, vectors = regraft.load(backbone("bert"), task="embed"), iter([0, 1, 5, 2, 1]), []

    def judge(model):
        vectors.append(model.embed(["a"]))
        return {"score": next(scores)}

    def shrink(model, texts):
        return model(model.tokenize(texts, None))[..., 0].square().mean()

    streams = {"a": regraft.Stream(["a"] * 2, shrink, 3), "b": regraft.Stream(["b"] * 2, shrink)}
    regraft.fit(model, streams, evaluators={"dev": judge}, batch_size=2, eval_every=1, learning_rate=1e-2, output="run")
    assert sorted(line["set"] for line in lines() if "set" in line) == ["a", "a", "a", "b"]
    close(model.embed(["a"]), vectors[2])
    close(regraft.load("run").embed(["a"]), vectors[2])


def test_a_head_learns_on_a_wholly_frozen_model_in_several_micro_batches(backbone):
    class Head(torch.nn.Linear):
        def forward(self, model, batch):
            return super().forward(model(model.tokenize(batch, None))).square().mean()

    model, texts = regraft.load(backbone("bert"), task="embed"), [row["positive"] for row in ROWS]
    regraft.fit(model, regraft.Stream(texts, Head(32, 1)), freeze="*", max_tokens=32, epochs=5, learning_rate=1e-2)
    steps = tiny.read_metrics(Path("runs/fit"))[0]
    assert steps[-1]["loss"] < steps[0]["loss"]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"streams": (["a"], likelihood)}, SettingsError, "regraft.Stream"),
        ({"streams": regraft.Stream(["a"], lambda model, batch: 1.0)}, RunError, "one number as its loss"),
        ({"evaluators": lambda model: 0.5}, RunError, "dict of metrics"),
        ({"epoch": 2}, SettingsError, "Did you mean epochs"),
        ({"precision": "bf16"}, SettingsError, "Give regraft.load"),
    ],
)
def test_fit_refuses_what_it_cannot_use(backbone, arguments, error, message):
    with pytest.raises(error, match=message):
        regraft.fit(
            regraft.load(backbone("bert"), task="embed"), **{"streams": regraft.Stream(["a"], likelihood)} | arguments
        )
    assert not Path("runs").exists()


def test_fit_tells_other_starting_weights_and_adapters_and_freezes_only_for_its_own_run(backbone):
    folder, stream = recipe("sft", backbone)["model"], regraft.Stream([{"prompt": "a", "completion": "b"}], likelihood)
    model = regraft.load(folder)
    for steps in (1, 2):
        regraft.fit(model, stream, output="first", freeze="embed_tokens", max_steps=steps)
    assert all(weight.requires_grad for weight in model.parameters())
    regraft.fit(model, stream, output="second")
    with pytest.raises(RunError, match="the content of model has changed"):
        regraft.fit(regraft.load(folder), stream, output="second")
    regraft.fit(regraft.load(folder, adapter={"rank": 2}), stream, output="adapted")
    with pytest.raises(RunError, match=r"adapter\.alpha was 4"):
        regraft.fit(regraft.load(folder, adapter={"rank": 2, "alpha": 9}), stream, output="adapted")


def test_fit_with_overwrite_takes_nothing_from_the_run_that_it_replaces(backbone):
    model = regraft.load(recipe("sft", backbone)["model"])
    stream = regraft.Stream([{"prompt": "a", "completion": "b"}], likelihood)
    regraft.fit(model, stream, output="run")
    Path("run/splits.safetensors").write_bytes(b"damaged")
    regraft.fit(model, stream, output="run", overwrite=True)
    assert not Path("run/splits.safetensors").exists()


def test_a_tokenizer_that_was_called_in_between_is_the_same_one(backbone):
    model = {"name": tiny.network("bert"), "tokenizer": tiny.tokenizer("bert")}
    train(model, ROWS)
    model["tokenizer"](["a", "a text"], padding=True, truncation=True, max_length=9)
    assert len(train(model, ROWS, train__epochs=2)[1]) == 6
