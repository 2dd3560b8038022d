import json
from math import log
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM

import regraft
from regraft.data.shapes.prompts import PromptReadingSettings, policy_shapes
from regraft.data.shapes.reader import read_examples

import tiny
from runs import assert_same_curve, train

LM = {"auto": AutoModelForCausalLM}
PADDED = LM | {"tokenizer_options": {"pad_token": "<pad>"}}
ROWS = [
    {"prompt": f"the {a} is", "completion": f" in the {p}" + " ." * i}
    for i, (a, p) in enumerate(zip(tiny.ANIMALS, tiny.PLACES, strict=True))
]
PAIRS = tiny.preferences(8)
PEER = {"output_dir": "peer", "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
PEER |= {"per_device_train_batch_size": 8, "max_steps": 3, "logging_steps": 1, "learning_rate": 1e-3}
PEER |= {"lr_scheduler_type": "constant", "save_strategy": "no", "disable_tqdm": True}
FLAT = {"train__schedule": "constant", "train__warmup": 0, "train__max_steps": 3}


def peer_curve(trainer):
    trainer.train()
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def test_sft_follows_trls_curve(backbone):
    folder = backbone("llama", **PADDED)
    peer = trl.SFTTrainer(folder, trl.SFTConfig(**PEER), train_dataset=datasets.Dataset.from_list(ROWS))
    assert_same_curve(train(folder, ROWS, task="sft", train__max_tokens=12, **FLAT)[1], peer_curve(peer))


@pytest.mark.parametrize("name", ["sigmoid", "hinge", "ipo"])
@pytest.mark.thinned(2)
def test_dpo_follows_trls_curve(backbone, name):
    folder = backbone("llama", **PADDED)
    peer = trl.DPOTrainer(
        folder, args=trl.DPOConfig(loss_type=name, **PEER), train_dataset=datasets.Dataset.from_list(PAIRS)
    )
    assert_same_curve(
        train(folder, PAIRS, task="dpo", loss__name=name, train__max_tokens=24, **FLAT)[1], peer_curve(peer)
    )


@pytest.mark.parametrize("settings", [{}, {"adapter__rank": 8}, {"adapter__rank": 8, "model__quantize": "nf4"}])
@pytest.mark.thinned(3)
def test_sft_learns_its_answers_and_to_stop_and_exports(backbone, settings):
    folder = backbone("llama", **LM, initializer_range=0.3)
    rows = [row | {"completion": row["completion"].rstrip(" .")} for row in ROWS]
    model, _ = train(folder, rows, task="sft", train__max_steps=60, train__learning_rate=2e-2, **settings)
    assert model.generate([row["prompt"] for row in rows]) == [row["completion"] for row in rows]
    regraft.export("run", "exported")
    ids = torch.tensor([tiny.tokenizer()(rows[0]["prompt"]).input_ids])
    written = AutoModelForCausalLM.from_pretrained("exported").generate(ids, max_new_tokens=20)[0]
    assert tiny.tokenizer().decode(written) == "the cat is in the barn</s>"
    assert regraft.evaluate("exported", rows) == pytest.approx(regraft.evaluate(model, rows), abs=1e-4)


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": tiny.chat("q", "a"), "prompt": "q"}, None),
        ({"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]}, None),
        ({"prompt": tiny.chat("q"), "completion": "a"}, None),
        ({"instruction": "q", "context": "", "response": "a"}, None),
        ({"instruction": "q", "input": "i", "output": "a", "text": "x"}, (tiny.chat("q\n\ni"), tiny.chat("", "a")[1:])),
        ({"prompt": "q", "response": "a"}, ("q", "a")),
        ({"text": "q a"}, ("", "q a")),
    ],
)
def test_every_supervised_shape(row, expected):
    settings = PromptReadingSettings()
    [found] = read_examples([row], policy_shapes(settings, answers=True), settings, "train").rows
    assert found[:2] == (expected or (tiny.chat("q"), tiny.chat("q", "a")[1:]))


def test_a_template_over_a_table_trains_travels_with_the_model_and_takes_shots(cli, backbone, monkeypatch):
    table = pd.DataFrame({"target": tiny.ANIMALS, "Home (usual)": tiny.PLACES})
    table.to_csv("pets.csv", index=False)
    table[["target"]].to_csv("new.csv", index=False)
    settings = {"data__template": "{target} {{is}} in", "data__target": "Home (usual)", "train__learning_rate": 1e-2}
    train(backbone("llama", **LM), "pets.csv", task="sft", train__max_steps=60, **settings)
    assert [json.loads(line)["completion"] for line in cli("predict", "run", "new.csv")[1].splitlines()] == tiny.PLACES
    asked, complete = [], regraft.Policy.complete
    monkeypatch.setattr(regraft.Policy, "complete", lambda *given: asked.extend(given[1]) or complete(*given))
    cli("predict", "run", "new.csv", "data.examples=pets.csv", "data.shots=2")
    assert asked[7] == "cat {is} in barn\n\ndog {is} in lake\n\nelk {is} in"


@pytest.mark.parametrize("rank", [None, 2])
def test_dpo_starts_at_ln_2_from_sft_learns_and_computes_the_reference_once(backbone, rank):
    train(
        backbone("llama", **LM),
        ROWS,
        "sft",
        "sft",
        adapter__rank=rank,
        adapter__dropout=rank and 0.3,
        train__learning_rate=0.02,
    )
    implicit = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS]
    settings = {"data__eval": tiny.preferences(16)[8:], "train__max_steps": 8, "train__eval_every": 8}
    _, steps = train("sft", implicit, task="dpo", train__learning_rate=5e-3, **settings)
    before, after = (line["eval"] for line in tiny.read_metrics(Path("run"))[1])
    assert steps[0]["loss"] == pytest.approx(log(2)) == before["loss"]
    assert (after["accuracy"], after["loss"] < 0.68) == (1, True)
    assert steps[0]["tokens"] == 2 * steps[1]["tokens"]
    assert regraft.evaluate("run", PAIRS)["perplexity"] > 1
