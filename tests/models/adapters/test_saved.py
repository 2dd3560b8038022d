"""A run that begins from an adapter learns all that one begun from the base would."""

from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import regraft

import tiny
from runs import close, train
from sweep import PAIRS

RAW = [{"text": row["positive"]} for row in tiny.triplets(8)]
CHATS = [{"messages": tiny.chat(row["query"], "good")} for row in tiny.triplets(8)]


def outputs(model):
    return model.check_outputs(model.check_inputs)


def test_replies_end_after_lora_on_raw_text_and_then_on_chats():
    network = tiny.network("llama", AutoModelForCausalLM)
    with torch.no_grad():  # A base model has never seen the tokens of a chat.
        for layer in (network.get_input_embeddings(), network.get_output_embeddings()):
            layer.weight[[0, 3]] = 0
        network.get_output_embeddings().weight[4:, 0] = 1
    network.save_pretrained("base")
    tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE).save_pretrained("base")
    train("base", RAW, "raw", task="sft", adapter__rank=4)
    model, _ = train("raw", CHATS, task="sft", train__max_steps=30, train__learning_rate=0.03)
    assert model.backbone.peft_model.peft_config["default"].trainable_token_indices
    assert model.generate([row["messages"][:1] for row in CHATS], max_new_tokens=12) == ["good"] * 8


@pytest.mark.parametrize(
    ("tied", "settings"),
    [
        (False, {}),
        (True, {"model__new_tokens": ["<old>"]}),
        (False, {"model__new_tokens": ["<old>"], "model__quantize": "nf4"}),
        (True, {"adapter__modules_to_save": "embed_tokens"}),
    ],
)
@pytest.mark.thinned(2)
def test_an_adapter_takes_new_tokens_and_keeps_what_it_has_learned(backbone, tied, settings):
    base = backbone("llama", auto=AutoModelForCausalLM, tie_word_embeddings=tied)
    first, _ = train(base, PAIRS, "first", task="sft", adapter__rank=2, engine="padded", **settings)
    grown = regraft.load("first", training=True, new_tokens=["<new>"], engine="padded")
    ids = torch.tensor([[5, 6, len(first.backbone.tokenizer) - 1]])
    before, after = (model.backbone.network(ids).logits.detach() for model in (first, grown))
    close(after[..., :-1], before)

    rows = [{"prompt": row["prompt"], "completion": "<new>"} for row in PAIRS]
    model, _ = train("first", rows, task="sft", model__new_tokens=["<new>"], train__learning_rate=0.05, train__epochs=3)
    new_id, start, end = (
        torch.tensor([len(grown.backbone.tokenizer) - 1]),
        grown.backbone.network,
        model.backbone.network,
    )
    assert not torch.allclose(start.get_input_embeddings()(new_id), end.get_input_embeddings()(new_id))
    if "adapter__modules_to_save" not in settings:  # That trains a copy of the input embeddings alone.
        states = torch.ones(32)
        assert not torch.allclose(start.get_output_embeddings()(states)[-1], end.get_output_embeddings()(states)[-1])
    assert model.backbone.base.name == base
    regraft.export("run", "out")
    close(outputs(regraft.load("out")), outputs(model))


@pytest.mark.parametrize(
    "requested",
    [
        {"adapter__rank": 4},
        {"adapter__targets": "all-linear"},
        {"adapter__modules_to_save": "norm"},
        {"adapter__kind": "dora"},
    ],
)
@pytest.mark.thinned(2)
def test_another_shape_of_adapter_starts_where_the_saved_one_ended(backbone, requested):
    base = backbone("llama", auto=AutoModelForCausalLM)
    first, _ = train(base, PAIRS, "first", task="sft", adapter__rank=2, adapter__targets="q_proj")
    model, _ = train("first", PAIRS, task="sft", data__eval=PAIRS, **requested)
    train(base, PAIRS, "direct", task="sft", **{"adapter__rank": 2} | requested)
    shapes = [
        {name: tensor.shape for name, tensor in load_file(f"{run}/model/adapter_model.safetensors").items()}
        for run in ("run", "direct")
    ]
    assert shapes[0] == shapes[1]
    evaluations = [line["eval"]["loss"] for line in tiny.read_metrics(Path("run"))[1]]
    expected = [regraft.evaluate(trained, PAIRS)["loss"] for trained in (first, model)]
    assert [evaluations[0], evaluations[-1]] == pytest.approx(expected, abs=1e-5)


def test_the_same_shape_goes_on_with_the_saved_adapter_which_peft_still_loads(backbone):
    base = backbone("llama", auto=AutoModelForCausalLM)
    train(base, PAIRS, "first", task="sft", adapter__rank=2)
    model, _ = train("first", PAIRS, task="sft", adapter__rank=2, adapter__targets="all-linear", engine="padded")
    peft_model, ids = peft.AutoPeftModelForCausalLM.from_pretrained("run/model"), torch.tensor([[5, 6, 7]])
    close(peft_model(input_ids=ids).logits.detach(), model.backbone.network(ids).logits.detach())


@pytest.mark.parametrize("new_tokens", [[], ["<new>"]])
def test_a_policy_warns_of_an_adapter_that_other_libraries_cannot_load(backbone, caplog, new_tokens):
    base = backbone("llama", auto=AutoModelForCausalLM)
    model, _ = train(base, PAIRS, task="sft", adapter__rank=2, model__new_tokens=new_tokens, train__max_steps=1)
    warning = "This model has added tokens, so other libraries need `regraft export`, not its adapter."
    expected = [warning] if new_tokens else []
    assert model.compatibility_warnings() == expected
    assert [message for message in caplog.messages if "other libraries" in message] == expected
