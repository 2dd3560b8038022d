"""A saved model has the files and keys of its source that other tools read."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import regraft

import tiny
from runs import train
from sweep import PAIRS

SCALING = {"rope_type": "linear", "factor": 2.0}
SIDE_FILES = {"LICENSE": "Terms", "NOTICE.txt": "Notice", "configuration_x.py": "from .sizes import A", "sizes.py": ""}


def read(*path):
    return json.loads(Path(*path).read_text())


def write(path, value):
    Path(path).write_text(json.dumps(value))


@pytest.fixture
def base(backbone):
    """As transformers 4 wrote a model."""
    shutil.copytree(backbone("llama", auto=AutoModelForCausalLM), "base")
    config = read("base/config.json")
    del config["rope_parameters"], config["dtype"]
    config |= {"rope_theta": 5e5, "rope_scaling": SCALING, "torch_dtype": "float32", "_name_or_path": "/home/a/b"}
    write("base/config.json", config | {"auto_map": {"AutoConfig": "configuration_x.Config"}})
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.model.save("base")
    added = {number: token.__getstate__() for number, token in tokenizer.added_tokens_decoder.items()}
    special = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>") | {"additional_special_tokens": ["<turn>"]}
    described = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": added, "chat_template": "{{ messages }}"}
    write("base/tokenizer_config.json", special | described | {"add_eos_token": False, "tokenizer_file": "/home/a/c"})
    write("base/special_tokens_map.json", special)
    for name, text in (SIDE_FILES | {"train.py": "KEY = 1", "notes.txt": "mine"}).items():
        Path("base", name).write_text(text)
    return "base"


def assert_like_its_source(folder):
    config, tokenizer = read(folder, "config.json"), read(folder, "tokenizer_config.json")
    assert (config["rope_theta"], config["rope_scaling"]) == (5e5, SCALING)
    assert (tokenizer["tokenizer_class"], tokenizer["additional_special_tokens"]) == ("GPT2Tokenizer", ["<turn>"])
    assert not {"_name_or_path", "tokenizer_file", "extra_special_tokens"} & {*config, *tokenizer}
    for name in (*SIDE_FILES, "vocab.json", "merges.txt"):
        assert Path(folder, name).read_bytes() == Path("base", name).read_bytes()
    assert not any(Path(folder, name).exists() for name in ("train.py", "notes.txt"))


def test_the_sources_keys_and_files_last_through_a_chain_of_runs(base):
    train(base, PAIRS, "first", task="sft")
    train("first", PAIRS, "second", task="sft", adapter__rank=2)
    regraft.export("second", "out", dtype="bf16")
    regraft.load("out").save("saved")
    for folder in ("first/model", "out", "saved"):
        assert_like_its_source(folder)
    assert read("first/model/config.json").keys() == read("base/config.json").keys() - {"_name_or_path"}
    assert [read(folder, "config.json")["torch_dtype"] for folder in ("out", "saved")] == ["bfloat16", "float32"]


def test_the_sources_keys_and_files_are_kept_from_a_python_object(base):
    train(AutoModelForCausalLM.from_pretrained(base), PAIRS, task="sft")
    assert_like_its_source("run/model")


def test_the_sources_keys_and_files_are_recovered_for_a_model_of_format_2(base):
    AutoModelForCausalLM.from_pretrained(base).save_pretrained("old")
    AutoTokenizer.from_pretrained(base).save_pretrained("old")
    named = {"name": str(Path(base).resolve()), "revision": None}
    write("old/regraft.json", {"format": 2, "kind": "policy", "settings": {}, "base": named, "files": []})
    regraft.export("old", "out")
    assert_like_its_source("out")


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.thinned(2)
def test_no_file_is_left_at_odds_with_new_tokens_or_a_new_template(base, rank):
    Path("template.jinja").write_text(tiny.CHAT_TEMPLATE)
    write("base/added_tokens.json", {})
    settings = {"model__new_tokens": ["<new>"], "model__chat_template": "template.jinja", "adapter__rank": rank}
    train(base, PAIRS, task="sft", **settings)
    regraft.export("run", "out")
    config = read("out/tokenizer_config.json")
    assert read("out/added_tokens.json") == {"<new>": tiny.VOCABULARY}
    assert config["added_tokens_decoder"][str(tiny.VOCABULARY)]["content"] == "<new>"
    assert read("out/config.json")["vocab_size"] == tiny.VOCABULARY + 1
    assert config["chat_template"] == Path("out/chat_template.jinja").read_text() == tiny.CHAT_TEMPLATE
    assert read("out/special_tokens_map.json")["pad_token"] == config["pad_token"] == "</s>"


def test_a_new_head_and_an_added_eos_reach_the_keys_that_older_readers_go_by(base):
    write("base/config.json", read("base/config.json") | {"num_labels": 3})
    train(base, tiny.preferences(8), task="reward")
    config = read("run/model/config.json")
    assert (config["architectures"], config["num_labels"]) == (["LlamaForSequenceClassification"], 1)
    assert config["rope_theta"] == 5e5 and AutoConfig.from_pretrained("run/model").num_labels == 1
    assert read("run/model/tokenizer_config.json")["add_eos_token"] is True


def test_another_tokenizer_brings_none_of_the_sources_vocabulary(base):
    tiny.tokenizer(words=["quite other words than those"]).save_pretrained("other")
    train(base, PAIRS, task="sft", model__tokenizer="other", adapter__rank=2)
    regraft.export("run", "out")
    assert not Path("out/vocab.json").exists() and not Path("out/merges.txt").exists()
    assert read("out/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
