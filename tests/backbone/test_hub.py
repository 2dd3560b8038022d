"""The real client of the hub, against a mock on loopback."""

import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import regraft
from regraft.errors import ModelError

import hub
import tiny

NAME = "org/model"


def point_at(monkeypatch, address):
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def faults(backbone, monkeypatch, tmp_path):
    parts = [
        modules.Transformer(backbone("bert", tokenizer_options={"chat_template": tiny.CHAT_TEMPLATE})),
        modules.Pooling(32, "cls"),
    ]
    SentenceTransformer(modules=parts, prompts={"query": "where: "}).save("served", create_model_card=False)
    Path("served/sentence_bert_config.json").write_text('{"max_seq_length": 64}')
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None}))
    with hub.serving("served", given := {}) as address:
        point_at(monkeypatch, address)
        yield given


def assert_whole(model):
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
def test_a_failure_is_named_and_never_taken_for_an_absence(faults, name, fault, cause):
    faults[name] = fault
    with pytest.raises(ModelError, match=f"{name} of {NAME}: .*{cause}"):
        regraft.load(NAME, task="embed")
    faults.clear()
    assert_whole(regraft.load(NAME))


def test_a_bad_revision_and_a_hub_out_of_reach_have_their_own_messages(faults, monkeypatch):
    with pytest.raises(ModelError, match="no revision 'v9'"):
        regraft.load(NAME, revision="v9")
    with hub.serving("served", {}) as closed:
        point_at(monkeypatch, closed)
    with pytest.raises(ModelError, match=r"cannot be reached.*HF_HUB_OFFLINE"):
        regraft.load(NAME)


def test_offline_the_cache_serves_what_it_knows_and_pooling_is_never_guessed(faults, monkeypatch, caplog):
    faults["regraft.json"] = (404, None)  # As a mirror says it.
    assert_whole(regraft.load(NAME))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    model = regraft.load(NAME)
    assert_whole(model)
    assert model.source.not_cached == []
    next(Path("hub").rglob("modules.json")).unlink()
    with pytest.raises(ModelError, match=r"HF_HUB_OFFLINE.*modules.json"):
        regraft.load(NAME, task="embed")
    caplog.clear()
    assert regraft.load(NAME, task="embed", pooling="cls").pooling == "cls"
    assert "prompts of org/model may be missed" in caplog.text
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE"):
        regraft.load("org/other")
