"""The real client of the hub, against a mock on loopback."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import yaml
from huggingface_hub import constants
from huggingface_hub.utils import _http
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModel, AutoModelForCausalLM

import regraft
from regraft.core.errors import ModelError

import hub
import tiny
from runs import close, train

NAME = "org/model"


def point_at(monkeypatch, address):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def faults(backbone, monkeypatch, tmp_path):
    stack = [
        modules.Transformer(backbone("bert", tokenizer_options={"chat_template": tiny.CHAT_TEMPLATE})),
        modules.Pooling(32, "cls"),
    ]
    SentenceTransformer(modules=stack, prompts={"query": "where: "}).save("served", create_model_card=False)
    Path("served/sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    with hub.serving("served", failures := {}) as address:
        point_at(monkeypatch, address)
        yield failures


def assert_complete(model):
    assert (model.pooling, model.settings.prompts.query) == ("cls", "where: ")
    assert model.backbone.tokenizer.chat_template == tiny.CHAT_TEMPLATE


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("modules.json", (429, None), "rate limit"),
        ("config_sentence_transformers.json", (503, None), r"unavailable \(503"),
        ("1_Pooling/config.json", (500, None), "unavailable"),
        ("chat_template.jinja", (429, None), "rate limit"),
        ("tokenizer_config.json", (502, None), "unavailable"),
        ("model.safetensors", (429, None), "rate limit"),
        ("modules.json", (403, None), "access is denied"),
        ("config.json", (403, "GatedRepo"), "gated"),
        ("config.json", (404, "RepoNotFound"), "neither a folder nor a model"),
    ],
)
@pytest.mark.thinned(2)
def test_a_failure_is_named_and_never_taken_for_an_absence(faults, name, fault, cause):
    faults[name] = fault
    with pytest.raises(ModelError, match=f"{name} of {NAME}: .*{cause}"):
        regraft.load(NAME, task="embed")
    faults.clear()
    assert_complete(regraft.load(NAME))


def test_a_bad_revision_and_a_hub_out_of_reach_have_their_own_messages(faults, monkeypatch):
    with pytest.raises(ModelError, match="no revision 'v9'"):
        regraft.load(NAME, revision="v9")
    with hub.serving("served", {}) as closed:
        point_at(monkeypatch, closed)
    with pytest.raises(ModelError, match=r"cannot be reached.*HF_HUB_OFFLINE"):
        regraft.load(NAME)


def test_a_model_that_was_loaded_online_loads_and_is_exported_offline_for_any_task(faults, monkeypatch):
    faults["regraft.json"] = (404, None)  # As a mirror says it.
    Path("served/LICENSE").write_text("Terms")
    assert_complete(regraft.load(NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_complete(regraft.load(NAME))
    regraft.load(NAME, task="rerank", training=True)
    regraft.export(NAME, "out")
    assert Path("out/LICENSE").read_text() == "Terms"
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        regraft.load("org/other")


@pytest.mark.parametrize(
    "name",
    ["modules.json", "sentence_bert_config.json", "chat_template.jinja", "tokenizer_config.json", "regraft.json"],
)
@pytest.mark.thinned(2)
def test_offline_a_file_that_the_cache_knows_nothing_of_is_named(faults, monkeypatch, name):
    regraft.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    next(Path("hub").rglob(name)).unlink()
    with pytest.raises(ModelError, match=f"HF_HUB_OFFLINE.*{name}"):
        regraft.load(NAME, task="embed", pooling="cls")


def test_offline_a_policy_needs_its_end_tokens_and_no_embedders_files(faults, backbone, monkeypatch):
    shutil.rmtree("served")
    shutil.copytree(backbone("llama", auto=AutoModelForCausalLM), "served")
    regraft.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in ("regraft.json", "modules.json", "angle.config"):  # transformers itself never asks for these.
        next(Path("hub").rglob(name)).unlink()
    assert regraft.load(NAME).end_tokens == {0}
    next(Path("hub").rglob("generation_config.json")).unlink()
    with pytest.raises(ModelError, match=r"generation_config\.json.*give that folder"):
        regraft.load(NAME)


def test_the_card_names_the_hubs_model_at_the_root_of_a_chain_and_its_licence(faults):
    Path("served/README.md").write_text("---\nlicense: other\nlicense_name: terms\nbase_model: org/older\n---\n")
    train(NAME, tiny.triplets(8), "first")
    train("first", tiny.triplets(8), "second", task="rerank", adapter__rank=2)
    table = {"output_features": ["liked"], "input_features": ["review"], "quality": "fast"}
    train("first", tiny.table(20), "table", task="tabular", train__max_steps=1, **table)
    regraft.export("second", "out")
    libraries = {"first/model": "sentence-transformers", "second/model": "peft", "out": "transformers"}
    for folder, library in (libraries | {"table/model": "regraft"}).items():
        front = yaml.safe_load(Path(folder, "README.md").read_text().split("---")[1])
        assert (front["base_model"], front["library_name"]) == ([NAME], library)
        assert (front["license"], front["license_name"]) == ("other", "terms")


def test_an_adapter_on_anothers_adapter_keeps_to_the_commit_that_was_under_it(faults, monkeypatch):
    config = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    peft.get_peft_model(AutoModel.from_pretrained(NAME), config).save_pretrained("theirs", save_embedding_layers=False)
    model, _ = train("theirs", tiny.triplets(8), task="rerank", adapter__rank=2)
    monkeypatch.setattr(hub, "COMMIT", "d" * 40)
    tiny.network("bert", seed=1).save_pretrained("served")
    close(regraft.load("run").score([("a", "b")]), model.score([("a", "b")]))
