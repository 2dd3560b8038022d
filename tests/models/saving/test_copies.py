"""A saved model never changes under its user, whatever becomes of its bases."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM

import regraft
from regraft.core.errors import ModelError

import tiny
from runs import close, nudge, train
from sweep import PAIRS

TABLE = {"task": "tabular", "output_features": ["liked"], "input_features": ["review"], "quality": "fast"}


def outputs(name):
    model = regraft.load(name)
    return model.check_outputs(model.check_inputs)


def sft(model, output, steps=1, **settings):
    return train(model, PAIRS, output, task="sft", train__max_steps=steps, **settings)[0]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


@pytest.fixture
def base(backbone):
    return shutil.copytree(backbone("llama", auto=AutoModelForCausalLM), "base")


@pytest.mark.parametrize("start", ["first", "first/checkpoints/step-000001"])
def test_an_adapter_gives_what_it_gave_after_its_bases_run_goes_on(base, start):
    sft(base, "first")
    sft(start, "second", adapter__rank=2)
    [kept] = Path("second").glob("kept-*")
    assert (kept / "model.safetensors").stat().st_nlink == 2
    before = outputs("second")
    sft(base, "first", steps=3)
    assert not Path("first/checkpoints/step-000001").exists()
    close(outputs("second"), before)
    assert json.loads(Path("second/model/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        kept.resolve()
    )
    shutil.rmtree("first")
    close(outputs(Path("second").rename("moved")), before)


def test_stacked_adapters_outlive_their_bases_where_files_cannot_be_linked(base, monkeypatch):
    def refuse(*paths):
        raise OSError

    monkeypatch.setattr(os, "link", refuse)
    sft(base, "first")
    sft("first", "second", adapter__rank=2)
    train("second", tiny.preferences(8), "third", task="reward", adapter__rank=2)
    before = outputs("third")
    for name in ("first", "second"):
        shutil.rmtree(name)
    close(outputs("third"), before)


def test_an_adapter_saved_by_hand_outlives_the_export_that_was_its_base(base):
    regraft.export(base, "out")
    model = regraft.load("out", training=True, adapter={"rank": 2})
    nudge(model)
    model.save("mine/adapter")
    before = outputs("mine/adapter")
    sft(base, "run")
    regraft.export("run", "out")
    close(outputs("mine/adapter"), before)
    with pytest.raises(ModelError, match="other models stand on"):
        regraft.export("run", next(Path("mine").glob("kept-*")))


def test_a_table_model_is_unchanged_after_its_frozen_encoders_run_goes_on(backbone):
    train(backbone("bert"), tiny.triplets(8), "first", train__max_steps=1)
    train("first", tiny.table(20), "table", train__max_steps=1, **TABLE)
    before = outputs("table")
    train(backbone("bert"), tiny.triplets(8), "first", train__max_steps=2)
    close(outputs("table"), before)


def test_dpos_margins_stay_after_its_references_run_goes_on(base):
    sft(base, "first")
    train("first", tiny.preferences(8), "second", task="dpo")
    before = regraft.evaluate("second", tiny.preferences(8))["margin"]
    sft(base, "first", steps=2)
    assert regraft.evaluate("second", tiny.preferences(8))["margin"] == before != 0


def test_a_run_that_is_replaced_drops_its_copies(base):
    sft(base, "first")
    sft("first", "second", adapter__rank=2)
    assert list(Path("second").glob("kept-*"))
    sft(base, "second", overwrite=True)
    assert not list(Path("second").glob("kept-*"))


def change_one_weight():
    weights = load_file("base/model.safetensors")
    weights["model.norm.weight"][-1] += 1
    save_file(weights, "base/model.safetensors", {"format": "pt"})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (change_one_weight, "weights"),
        (lambda: edit("base/config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0}), "config.json"),
    ],
)
def test_a_base_that_has_changed_is_refused_for_every_adapter_on_it(base, change, named):
    sft(base, "first", adapter__rank=2)
    train("first", tiny.preferences(8), "second", task="reward", adapter__rank=2)
    change()
    for run in ("first", "second"):
        with pytest.raises(ModelError, match=f"no longer those.*Changed: {named}"):
            regraft.load(run)


def test_a_change_that_alters_no_output_stops_nothing(base):
    ends, before = sft(base, "run", adapter__rank=2).end_tokens, outputs("run")
    Path("base/README.md").write_text("Notes")
    edit("base/config.json", transformers_version="4.0.0", use_cache=False)
    edit("base/generation_config.json", eos_token_id=[0, 40])
    tiny.tokenizer(words=["quite other words"]).save_pretrained("base")
    close(outputs("run"), before)
    assert regraft.load("run").end_tokens == ends


@pytest.mark.parametrize("name", ["tokenizer.json", "1_Pooling/config.json"])
def test_a_frozen_backbones_tokenizer_and_modules_are_part_of_it(backbone, name):
    parts = [modules.Transformer(backbone("bert")), modules.Pooling(32, "cls")]
    SentenceTransformer(modules=parts).save("base", create_model_card=False)
    train("base", tiny.table(20), train__max_steps=1, **TABLE)
    edit(f"base/{name}", **{"normalizer": {"type": "Lowercase"}} if "token" in name else {"include_prompt": False})
    with pytest.raises(ModelError, match=f"Changed: {name}"):
        regraft.load("run")
