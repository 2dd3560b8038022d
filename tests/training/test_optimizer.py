"""Optimizers, the least learning rate, frozen weights, kept checkpoints, and trackers in a real run."""

import json
import math
from pathlib import Path

import bitsandbytes
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import regraft
from regraft.core.errors import RunError, SettingsError
from regraft.engine.parallel.world import World
from regraft.evaluation.result import signed_metric
from regraft.training.objective import Update
from regraft.training.optimizer import Optimizer, ParameterGroup, lr_factor
from regraft.training.settings import TrainSettings

import kills
import tiny
from recipes import assignments, recipe
from runs import assert_same_curve, train
from tracked import held

ROWS = tiny.triplets(17)
STEADY = {"train.schedule": "constant", "train.warmup": 0}


@pytest.mark.parametrize("kind", ["adamw", "adamw8bit", "muon"])
def test_an_optimizer_is_its_librarys_own_and_resumes_exactly(backbone, kind):
    settings = recipe("sft", backbone, intermediate_size=160) | STEADY | {"data.eval": None, "train.shuffle": False}
    settings |= {"train.optimizer": kind, "train.betas": [0.5, 0.9], "train.epsilon": 1e-3, "train.weight_decay": 0.1}
    settings |= {"train.max_grad_norm": 0}
    found = regraft.train(output="whole", **settings)
    for steps in (2, 4):
        regraft.train(output="parts", **settings | {"train.max_steps": steps})
    assert kills.weights("parts") == kills.weights("whole")

    model, adam = regraft.load(settings["model"]), {"lr": 1e-3, "betas": (0.5, 0.9), "eps": 1e-3}
    named = dict(model.backbone.network.named_parameters())
    matrices = [weight for name, weight in named.items() if "_proj" in name]
    tables, norms = (
        [named["lm_head.weight"], named["model.embed_tokens.weight"]],
        [w for w in named.values() if w.ndim == 1],
    )
    optimizers = [
        torch.optim.AdamW(
            [{"params": tables, "weight_decay": 0.1}, {"params": norms, "weight_decay": 0}], **adam, fused=True
        ),
        {
            "adamw": lambda: torch.optim.AdamW(matrices, weight_decay=0.1, **adam),
            "adamw8bit": lambda: bitsandbytes.optim.AdamW8bit(matrices, weight_decay=0.1, **adam),
            "muon": lambda: torch.optim.Muon(matrices, 1e-3, 0.1, adjust_lr_fn="match_rms_adamw"),
        }[kind](),
    ]
    rows = [json.loads(line) for line in Path("sft.jsonl").read_text().splitlines()]
    for start in (0, 8, 16, 0):
        batch = [model.dialogues.answer(row["prompt"], row["completion"])[0] for row in rows[start : start + 8]]
        # In the loop's order of sums, since Muon's bf16 would turn one bit of a gradient into another step.
        [order] = model.engine.split([[sequence] for sequence in batch])
        (-model([batch[i] for i in order]).sum() * (1 / sum(len(sequence.labels) for sequence in batch))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    # Muon works in bf16 and the other in 8 bits, which magnify fp32's rounding. A step moves a weight by 1e-3.
    torch.testing.assert_close(found.state_dict(), model.state_dict(), atol=1e-6 if kind == "adamw" else 1e-4, rtol=0)
    state = load_file("whole/checkpoints/step-000004/training/state.safetensors")
    assert any(tensor.dtype == torch.uint8 for tensor in state.values()) == (kind == "adamw8bit")


def test_the_schedule_falls_towards_the_least_rate(backbone):
    _, steps = train(backbone("bert"), ROWS, train__max_steps=6, train__warmup=2, train__min_learning_rate=2e-4)
    assert [line["learning_rate"] for line in steps] == pytest.approx([5e-4, 1e-3, 1e-3, 8e-4, 6e-4, 4e-4])


@pytest.mark.parametrize("task", ["sft", "ppo"])
@pytest.mark.thinned(2)
def test_frozen_weights_stay_as_they_were_and_are_saved_even_when_sharded(backbone, cli, task):
    settings = recipe(task, backbone) | {"train.freeze": "*.layers.0,embed_tokens", "train.weight_decay": 0.1}
    assert cli("train", *assignments(settings), "output=run")[0] == 0
    regraft.train(output="sharded", parallel={"workers": 2, "strategy": "fsdp"}, **settings)
    assert_same_curve(*(tiny.read_metrics(Path(run))[0] for run in ("sharded", "run")))
    start = AutoModelForCausalLM.from_pretrained(settings["model"]).state_dict()
    for run in ("run", "sharded"):
        end = AutoModelForCausalLM.from_pretrained(f"{run}/model").state_dict()
        same = {name for name in start if torch.equal(start[name], end[name])}
        assert same == {name for name in start if "layers.0." in name or "embed" in name}


@pytest.mark.parametrize(("keep", "left"), [(None, [5]), (3, [3, 4, 5]), ("all", [1, 2, 3, 4, 5])])
def test_as_many_checkpoints_stay_as_were_asked_for(backbone, keep, left):
    train(backbone("bert"), ROWS, train__max_steps=5, train__save_every=1, train__keep_checkpoints=keep)
    assert sorted(int(path.name[5:]) for path in Path("run/checkpoints").iterdir()) == left


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.freeze": ["layer.7"]}, "no weight's name matches 'layer.7'. The names are like: embeddings"),
        ({"train.freeze": ["embeddings", "encoder"]}, "nothing to train"),
        ({"train.min_learning_rate": 0.1}, "above train.learning_rate"),
        ({"train.min_learning_rate": 1e-5, **STEADY}, "no effect"),
        ({"train.betas": [0.9, 1]}, "train.betas"),
        ({"train.trackers": "wand"}, "train.trackers"),
        ({"train.optimizer": "muon", "parallel": {"workers": 2, "strategy": "fsdp"}}, "whole matrices"),
    ],
)
def test_a_knob_that_cannot_act_is_refused(backbone, settings, message):
    with pytest.raises(SettingsError, match=message):
        train(backbone("bert"), ROWS, **settings)


def test_a_run_from_before_a_setting_existed_counts_as_having_its_default(backbone):
    train(backbone("bert"), ROWS)
    record = json.loads(Path("run/run.json").read_text())
    del record["recipe"]["train"]["betas"]
    Path("run/run.json").write_text(json.dumps(record))
    with pytest.raises(RunError, match=r"train\.betas was \[0\.9, 0\.999\]"):
        train(backbone("bert"), ROWS, train__epochs=2, train__betas="0.9,0.95")
    train(backbone("bert"), ROWS, train__epochs=2)


def test_a_killed_run_goes_on_in_the_same_tracked_runs_with_no_step_twice(backbone, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path('mlflow.db').resolve()}")
    names = ["tensorboard", "wandb", "mlflow"]

    def interrupt(record):
        if record["step"] == 3 and not Path("once").exists():
            Path("once").touch()
            raise KeyboardInterrupt  # Step 3 is logged, and the checkpoint is of step 2.

    settings = recipe("sft", backbone) | {"train.trackers": names, "train.save_every": 2, "callbacks": interrupt}
    try:
        with pytest.raises(KeyboardInterrupt):
            regraft.train(output="run", **settings)
        regraft.train(output="run", **settings)
    finally:
        __import__("wandb").teardown()
    steps, evaluations = tiny.read_metrics(Path("run"))
    for name in names:
        found = held(name, "run")
        assert found.series["train/loss"] == [(line["step"], pytest.approx(line["loss"])) for line in steps]
        assert found.steps("eval/loss") == [line["step"] for line in evaluations]


@pytest.mark.parametrize("name", ["kl", "held/kl"])
def test_the_best_kl_is_the_lowest(name):
    assert signed_metric(name, {name: 0.1}) > signed_metric(name, {name: 2.0})


@pytest.mark.parametrize(
    ("settings", "factors"),
    [
        ({"warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ({"warmup": 0.5, "schedule": "cosine"}, [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
        ({"warmup": 0, "schedule": "constant"}, [1] * 6),
    ],
)
def test_schedules(settings, factors):
    assert [lr_factor(TrainSettings(**settings), step, 6) for step in range(1, 7)] == pytest.approx(factors)


def test_parts_are_summed_divided_once_and_clipped_as_plain_torch_would():
    torch.manual_seed(0)
    layer, reference, inputs = (
        torch.nn.Linear(3, 1, bias=False),
        torch.nn.Linear(3, 1, bias=False),
        torch.randn(33, 3) * 9,
    )
    reference.load_state_dict(layer.state_dict())
    group = ParameterGroup(dict(layer.named_parameters()), 0.1)
    optimizer = Optimizer([group], TrainSettings(weight_decay=0.1), World(torch.device("cpu")))
    plain = torch.optim.AdamW(reference.parameters(), 0.05, weight_decay=0.1)
    for _ in range(3):
        figures = optimizer.accumulate(
            Update(33, lambda: ({"loss": layer(x).pow(2).sum()} for x in inputs.split([3, 30])))
        )
        _, grad_norm = optimizer.apply(figures["loss"], 0.5)
        loss = reference(inputs).pow(2).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.step()
        plain.zero_grad()
        assert (figures["loss"], grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-5)
    torch.testing.assert_close(layer.weight, reference.weight)


def test_the_fp16_loss_scale_halves_on_overflow_doubles_after_1000_updates_and_resumes():
    layer = torch.nn.Linear(1, 1, bias=False)
    group = ParameterGroup(dict(layer.named_parameters()), 0.1)
    optimizer = Optimizer([group], TrainSettings(precision="fp16"), World(torch.device("cpu")))

    def step(slope):
        metrics = optimizer.accumulate(Update(1, lambda: [{"loss": (layer.weight.half().float() * slope).sum()}]))
        return *optimizer.apply(metrics["loss"], 1.0), optimizer.tensors()["scaling"].tolist()

    before = layer.weight.item()
    assert step(100.0) == (False, math.inf, [512, 0])  # 100 x 1,024 overflows fp16, and 100 x 512 does not.
    assert layer.weight.item() == before
    assert step(100.0) == (True, 100, [512, 1])
    optimizer.restore(optimizer.tensors() | {"scaling": torch.tensor([4096.0, 998])})  # As every release stores it.
    assert step(2.0**-30) == (True, 2.0**-30, [4096, 999])  # Unscaled, fp16 would round this gradient to zero.
    assert step(1.0) == (True, 1, [8192, 0])


def test_a_run_that_goes_on_in_fp16_from_another_precision_starts_with_the_usual_loss_scale():
    group, world = ParameterGroup(dict(torch.nn.Linear(1, 1).named_parameters()), 0.1), World(torch.device("cpu"))
    earlier, later = (Optimizer([group], TrainSettings(precision=precision), world) for precision in ("bf16", "fp16"))
    later.restore(earlier.tensors())
    assert later.tensors()["scaling"].tolist() == [1024, 0]


def test_a_checkpoints_weight_of_another_shape_is_refused_and_not_broadcast():
    group = ParameterGroup({"rows": torch.nn.Parameter(torch.zeros(3, 4))}, 0.1)
    optimizer = Optimizer([group], TrainSettings(), World(torch.device("cpu")))
    with pytest.raises(RunError, match="rows has another shape"):
        optimizer.restore(optimizer.tensors() | {"weight/rows": torch.ones(1, 4)})
