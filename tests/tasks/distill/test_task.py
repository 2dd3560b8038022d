"""Distillation of policies: against TRL's loss, and that it learns."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from trl.experimental.gkd import GKDTrainer

import regraft
from regraft.commands.train import make_recipe, prepare
from regraft.engine.logits import logprobs
from regraft.engine.parallel.world import World

import tiny
from gradients import assert_same_gradients, gradients_of
from runs import assert_same_curve, nudge, train

ROWS = [{"prompt": row["query"], "completion": " " + row["positive"]} for row in tiny.triplets(16)]
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]
LM = {"auto": AutoModelForCausalLM}


@pytest.fixture
def teacher(backbone):
    """Of another architecture and width, with a cap on its logits and an output layer that is padded."""
    return backbone("gemma2", **LM, hidden_size=48, vocab_size=tiny.VOCABULARY + 8, initializer_range=0.3)


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (0.3, 2), (1, 1)])
def test_the_loss_and_its_gradient_are_trls_from_a_few_logits_at_a_time(
    backbone, teacher, monkeypatch, beta, temperature, rank
):
    loss = {"teacher": teacher, "on_policy": 0, "beta": beta, "temperature": temperature}
    values = {"task": "distill", "model": backbone("llama", **LM), "data.train": ROWS[:4], "loss": loss}
    stepper = prepare(make_recipe(None, values | {"adapter.rank": rank}), World(torch.device("cpu"))).stepper
    (data, objective, _), student, rows = stepper.streams[""], stepper.model, []
    nudge(student)
    monkeypatch.setattr(logprobs.LanguageHead, "chunk_size", 3)
    for model in (student, objective.teacher):
        model.backbone.network.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[-2]))
    figures = stepper.optimizer.accumulate(objective.updates([data[i] for i in range(4)], 1)[0])
    assert max(rows) == 3
    found, networks = gradients_of(student), (student.backbone.network, AutoModelForCausalLM.from_pretrained(teacher))
    student.zero_grad()
    sequences = [student.dialogues.answer(row["prompt"], row["completion"])[0] for row in ROWS[:4]]
    with student.engine.trunk.plain_attention():
        student_logits, teacher_logits = (
            torch.cat([network(torch.tensor([s.ids])).logits[0, s.reads, : tiny.VOCABULARY] for s in sequences])
            for network in networks
        )
        expected = GKDTrainer.generalized_jsd_loss(
            student_logits, teacher_logits.detach(), None, beta, temperature, "sum"
        ) / len(student_logits)
        expected.backward()
    assert figures["loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(found, gradients_of(student), 1e-5)


@pytest.mark.parametrize(("rows", "share"), [(PROMPTS, 1), (ROWS, 0.5), (ROWS, 0)])
@pytest.mark.thinned(3)
def test_the_held_out_kl_falls_and_eval_gives_it_again(backbone, teacher, rows, share):
    sampling = {"rollout__max_new_tokens": 6} if share else {}
    settings = {"loss__teacher": teacher, "loss__on_policy": share, "train__learning_rate": 1e-2, "train__epochs": 20}
    _, steps = train(backbone("llama", **LM), rows[:8], task="distill", data__eval=rows[8:], **settings, **sampling)
    first, *_, last = (line["eval"] for line in tiny.read_metrics(Path("run"))[1])
    assert last["loss"] == last["reverse_kl"] < 0.9 * first["loss"] and last["kl"] < first["kl"]
    assert Path("run/samples.jsonl").exists() == ("length" in steps[0]) == (share > 0)
    options = {"rollout": {"max_new_tokens": 6, "temperature": 1}} if rows is PROMPTS else {}
    found = regraft.evaluate("run", rows[8:], teacher=teacher, **options)
    kept = regraft.load("run").source.manifest["training"]["step"]
    [logged] = (line["eval"] for line in tiny.read_metrics(Path("run"))[1] if line["step"] == kept)
    assert found["kl"] == pytest.approx(logged["kl"], rel=1e-5)


def test_a_users_divergence_takes_both_distributions(backbone, teacher):
    def forward_kl(student, teacher):
        return (teacher.exp() * (teacher - student)).sum(1)

    settings = {"task": "distill", "loss__teacher": teacher, "rollout__max_new_tokens": 4}
    _, expected = train(backbone("llama", **LM), ROWS, "ours", loss__beta=0, **settings)
    assert_same_curve(train(backbone("llama", **LM), ROWS, loss__function=forward_kl, **settings)[1], expected)


def test_what_could_not_work_is_refused(backbone, teacher):
    other = tiny.save("other", "llama", **LM)
    tiny.tokenizer("bare", ["quite other words"]).save_pretrained(other)
    for settings, message in (
        ({}, "loss.teacher is required"),
        ({"loss__teacher": other}, "loss.teacher must read the policy's tokens"),
        ({"loss__teacher": teacher, "loss__on_policy": 0.5}, "needs a reply in every row"),
    ):
        with pytest.raises(regraft.SettingsError, match=message):
            train(backbone("llama", **LM), PROMPTS, task="distill", **settings)
    with pytest.raises(regraft.SettingsError, match=r"no effect with loss.on_policy=0"):
        train(backbone("llama", **LM), ROWS, task="distill", loss__teacher=teacher, loss__on_policy=0, rollout__top_k=3)
