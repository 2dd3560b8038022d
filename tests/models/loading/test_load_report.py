"""A checkpoint is loaded as what it is, or is refused with the name of what would be lost."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as LM

import regraft
from regraft.core.errors import ModelError

import tiny
from runs import train

TEXTS = ["cat", "the dog is in the barn . " * 6 + "where", "where is the owl"]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def with_tensors(source, name="model.safetensors", **tensors):
    folder = Path(shutil.copytree(source, "changed", dirs_exist_ok=True))
    save_file({key: tensor.clone() for key, tensor in load_file(folder / name).items()} | tensors, folder / name)
    return str(folder)


def test_a_head_that_nothing_reads_is_refused_until_it_is_named(backbone, cli):
    folder = with_tensors(backbone("bert"), **{"linear.weight": torch.ones(8, 32)})
    with pytest.raises(ModelError, match=r"linear.weight.*model.unused"):
        regraft.load(folder, task="embed")
    code, out, _ = cli("doctor", folder, "task=embed", "--json")
    assert (code, json.loads(out)["ledger.not_understood"]) == (1, ["linear.weight"])
    text = regraft.train(
        task="embed", model={"name": folder, "unused": "linear"}, data={"train": tiny.triplets(8)}, dry_run=True
    )
    assert "Left out of the checkpoint: linear.weight." in text
    edit("changed/config.json", architectures=["HF_ColBERT"])
    assert [regraft.load(folder, unused=unused).width for unused in ([], "linear")] == [8, 32]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"num_hidden_layers": 1}, r"encoder.layer.\*.attention"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"architectures": ["OwnBert"], "auto_map": {"AutoModel": "own.OwnBert"}}, "auto_map.*trust_remote_code"),
    ],
)
def test_a_config_that_says_more_than_the_class_does_is_refused(backbone, changes, name):
    edit(Path(with_tensors(backbone("bert")), "config.json"), **changes)
    with pytest.raises(ModelError, match=name):
        regraft.load("changed", task="embed")


@pytest.mark.parametrize(
    ("kind", "auto", "head"),
    [
        ("bert", "AutoModelForPreTraining", "cls.seq_relationship.weight"),
        ("distilbert", "AutoModelForMaskedLM", "vocab_transform.weight"),
        ("bert", "AutoModelForQuestionAnswering", "qa_outputs.weight"),
        ("llama", "AutoModelForSequenceClassification", "score.weight"),
    ],
)
def test_the_heads_of_other_tasks_are_only_listed(backbone, cli, kind, auto, head):
    code, out, _ = cli("doctor", backbone(kind, auto=getattr(transformers, auto)), "task=embed", "--json")
    assert code == 0 and head in json.loads(out)["ledger.other_heads"]


@pytest.mark.parametrize("kind", [transformers.DPRQuestionEncoder, transformers.DPRContextEncoder])
def test_a_dpr_encoder_is_refused(kind):
    kind(tiny.config("dpr")).save_pretrained("dpr")
    tiny.tokenizer("bert").save_pretrained("dpr")
    with pytest.raises(ModelError, match=r"gives no states|lacks the weights"):
        regraft.load("dpr", task="embed")


def test_an_adapter_with_more_than_lora_does_is_refused(backbone):
    base = LM.from_pretrained(backbone("llama", auto=LM))
    peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"])).save_pretrained("lora")
    with pytest.raises(ModelError, match=r"gate.weight"):
        regraft.load(
            with_tensors("lora", "adapter_model.safetensors", **{"base_model.model.gate.weight": torch.ones(2)})
        )
    edit("lora/adapter_config.json", alora_invocation_tokens=[5, 6])
    with pytest.raises(ModelError, match="alora_invocation_tokens"):
        regraft.load("lora")


@pytest.mark.parametrize("folder", ["run/model", "run/checkpoints/step-000001"])
def test_damaged_weights_are_named(backbone, cli, folder):
    train(backbone("bert"), tiny.triplets(8))
    with Path(folder, "model.safetensors").open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(8192))
    code, _, err = cli("predict", folder, tiny.write_jsonl(Path("texts.jsonl"), [{"text": "cat"}]))
    assert code == 2 and "model.safetensors is damaged" in err
    assert cli("doctor", folder)[0] == 1


def test_weights_that_are_not_numbers_give_an_error_and_no_vectors(backbone):
    folder = with_tensors(backbone("bert"), **{"embeddings.LayerNorm.bias": torch.full([32], torch.nan)})
    with pytest.raises(ModelError, match="not finite"):
        regraft.load(folder, task="embed").embed(TEXTS)
