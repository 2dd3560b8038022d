import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForCausalLM as LM
from transformers import AutoTokenizer

import regraft
from regraft.core.errors import ModelError, SettingsError
from regraft.models.adapters import quantize

import tiny
from runs import close, train
from sweep import PAIRS, TEXTS


@pytest.mark.parametrize("rank", [None, 2])
@pytest.mark.thinned(2)
def test_a_base_comes_out_with_its_type_its_limit_and_its_generation_settings(backbone, cli, rank):
    base = shutil.copytree(
        backbone("llama", auto=LM, dtype=torch.bfloat16, tokenizer_options={"model_max_length": 8192}), "base"
    )
    Path(base, "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    train(base, PAIRS, task="sft", adapter__rank=rank, model__max_length=64)
    assert cli("export", "run", "narrow", "dtype=auto")[0] == cli("export", "run", "wide")[0] == 0
    narrow, wide = load_file("narrow/model.safetensors"), load_file("wide/model.safetensors")
    torch.testing.assert_close(narrow, {name: weight.bfloat16() for name, weight in wide.items()}, atol=0, rtol=0)
    assert (LM.from_pretrained("narrow").dtype, LM.from_pretrained("wide").dtype) == (torch.bfloat16, torch.float32)
    assert AutoTokenizer.from_pretrained("narrow").model_max_length == 8192
    assert json.loads(Path("narrow/generation_config.json").read_text())["temperature"] == 0.6


@pytest.mark.parametrize("kind", ["bert", "albert", "mistral", "gemma2"])
@pytest.mark.thinned(2)
def test_dimensions_and_layers_give_the_vectors_of_embed(backbone, kind):
    model, _ = train(backbone(kind), tiny.triplets(8))
    regraft.export("run", "small", dimensions=8, layers=1)
    expected = model.embed(TEXTS, dimensions=8, layers=1)
    close(SentenceTransformer("small").encode(TEXTS), expected)
    close(regraft.load("small").embed(TEXTS), expected)
    assert not any(".1." in name for name in load_file("small/model.safetensors"))


def test_what_no_file_can_hold_is_refused(backbone):
    with pytest.raises(ModelError, match="ends in a norm"):
        regraft.export(backbone("modernbert"), "out", task="embed", layers=1)
    with pytest.raises(SettingsError, match="for embedders"):
        regraft.export(backbone("llama", auto=LM), "out", dimensions=8)
    with pytest.raises(SettingsError, match="from 1 to 32"):
        regraft.export(backbone("bert"), "out", task="embed", dimensions=33)
    assert not list(Path().glob("*out*"))


@pytest.mark.parametrize(("fault", "library"), [("weights", "transformers"), ("prompt", "sentence-transformers")])
@pytest.mark.thinned(2)
def test_an_export_that_would_give_other_outputs_fails_and_leaves_the_earlier_one(
    backbone, monkeypatch, fault, library
):
    settings = {"task": "embed", "prompts": {"query": "where "}}
    regraft.export(backbone("bert"), "out", **settings)
    before, write = regraft.load("out").embed(TEXTS), regraft.Embedder._write_parts

    def spoiled(model, folder):
        parts = write(model, folder)
        if fault == "prompt":
            (folder / "config_sentence_transformers.json").write_text("{}")
        else:
            weights = load_file(folder / "model.safetensors")
            save_file({name: weight * 1.01 for name, weight in weights.items()}, folder / "model.safetensors")
        return parts

    monkeypatch.setattr(regraft.Embedder, "_write_parts", spoiled)
    with pytest.raises(ModelError, match=f"In {library}, the outputs differ"):
        regraft.export(backbone("bert"), "out", **settings)
    assert np.array_equal(regraft.load("out").embed(TEXTS), before)


def test_a_merge_that_changes_the_outputs_fails(backbone, monkeypatch):
    train(backbone("llama", auto=LM), PAIRS, task="sft", adapter__rank=2, model__quantize="nf4")
    monkeypatch.setattr(quantize, "round_weights", lambda *arguments: None)
    with pytest.raises(ModelError, match="Merged, the outputs differ"):
        regraft.export("run", "out")
