"""A checkpoint is loaded as what it is, or is refused with the name of what would be lost."""

import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForCausalLM as LM

import regraft
from regraft.core.errors import ModelError

import tiny
from runs import close, train

TEXTS = ["cat", "the dog is in the barn . " * 6 + "where", "where is the owl"]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def with_tensors(source, name="model.safetensors", **tensors):
    folder = Path(shutil.copytree(source, "changed", dirs_exist_ok=True))
    save_file({key: own.clone() for key, own in load_file(folder / name).items()} | tensors, folder / name)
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
    assert [regraft.load(folder, unused=own).width for own in ([], "linear")] == [8, 32]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"num_hidden_layers": 1}, r"encoder.layer.\*.attention"),
        ({"position_embedding_type": "alibi"}, "position_embedding_type"),
        ({"architectures": ["OwnBert"], "auto_map": {"AutoModel": "own.OwnBert"}}, "auto_map.*trust_remote_code"),
    ],
)
def test_so_is_a_config_that_says_more_than_the_class_does(backbone, changes, name):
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
def test_the_heads_of_other_jobs_are_only_listed(backbone, cli, kind, auto, head):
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


def test_a_run_of_the_first_release_keeps_the_defaults_that_it_began_with(backbone):
    edit(Path(sentence_folder(backbone, similarity_fn_name="dot"), "tokenizer_config.json"), truncation_side="left")
    then = {"name": "theirs", "similarity": "cosine", "truncation_side": "right"}
    rows, steady = tiny.triplets(8), {"train__schedule": "constant", "train__warmup": 0}
    _, expected = train(then, rows, "whole", train__max_steps=3, **steady)
    train(then, rows, **steady)
    record = json.loads(Path("run/run.json").read_text())
    del record["pinned"], record["recipe"]["model"]["similarity"], record["recipe"]["model"]["truncation_side"]
    Path("run/run.json").write_text(json.dumps(record | {"format": 1}))
    for steps in (2, 3):
        _, found = train("theirs", rows, train__max_steps=steps, **steady)
    assert [step["loss"] for step in found] == [step["loss"] for step in expected]


def sentence_folder(backbone, tokenizer=None, **options):
    parts = [
        modules.Transformer(backbone("bert", tokenizer_options=tokenizer), max_seq_length=16),
        modules.Pooling(32),
        modules.Dense(32, 12),
    ]
    SentenceTransformer(modules=parts, **options).save("theirs", create_model_card=False)
    return "theirs"


def assert_same_vectors(folder):
    """As it comes, and as it is exported."""
    model = regraft.load(folder)
    regraft.export(folder, "copy")
    for theirs in (SentenceTransformer(folder), SentenceTransformer("copy")):
        for role in ("query", "document"):
            expected = getattr(theirs, f"encode_{role}")(
                TEXTS, normalize_embeddings=model.settings.similarity == "cosine"
            )
            close(model.embed(TEXTS, role), expected)
    return model, theirs


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_a_similarity_function_ranks_trains_and_is_exported(backbone, name):
    model, theirs = assert_same_vectors(sentence_folder(backbone, similarity_fn_name=name))
    rows = tiny.triplets(8)
    queries, documents = [row["query"] for row in rows], [row[key] for key in ("positive", "negative") for row in rows]
    scores = theirs.similarity(theirs.encode(queries), theirs.encode(documents))
    assert theirs.similarity_fn_name == name
    close(model.similarity(model.embed(queries), model.embed(documents)), scores)
    ranked = [
        {"query": q, "positive": documents[best], "negative": documents[:best] + documents[best + 1 :]}
        for q, best in zip(queries, scores.argmax(1), strict=True)
    ]
    assert regraft.evaluate(model, ranked)["mrr@10"] == regraft.evaluate(model, ranked)["accuracy"] == 1
    trained, [step] = train("theirs", rows)
    expected = torch.nn.functional.cross_entropy(scores * (20 if name == "cosine" else 1), torch.arange(8))
    assert (step["loss"], trained.settings.similarity) == (pytest.approx(float(expected), abs=1e-4), name)


def test_named_prompts_are_kept_and_a_default_one_stays_out_of_documents(backbone):
    prompts = {"query": "where ", "document": "", "s2p_query": "good bad "}
    model, theirs = assert_same_vectors(sentence_folder(backbone, prompts=prompts, default_prompt_name="s2p_query"))
    assert (theirs.prompts, theirs.default_prompt_name) == (prompts, "s2p_query")
    close(model.embed(TEXTS, "s2p_query"), theirs.encode(TEXTS))
    close(regraft.load("copy").embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 6}}}),
        ("sentence_bert_config.json", {"tokenizer_args": {"model_max_length": 7}, "config_args": {"hidden_size": 32}}),
        ("sentence_bert_config.json", {"query_length": 5, "document_length": 9}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("config_sentence_transformers.json", {"truncate_dim": 5}),
        ("sentence_roberta_config.json", {"max_seq_length": 6}),
    ],
)
def test_the_rest_of_a_folder_gives_sentence_transformers_vectors(backbone, file, changes):
    usual = regraft.load(sentence_folder(backbone)).embed(TEXTS, "query")
    if "roberta" in file:
        Path("theirs/sentence_bert_config.json").rename(f"theirs/{file}")
    edit(f"theirs/{file}", **changes)
    found = assert_same_vectors("theirs")[0].embed(TEXTS, "query")
    assert found.shape != usual.shape or not np.allclose(found, usual, atol=1e-3)


@pytest.mark.parametrize(
    ("file", "changes", "name"),
    [
        ("sentence_bert_config.json", {"config_args": {"hidden_act": "relu"}}, "config_args.hidden_act"),
        (
            "sentence_bert_config.json",
            {"processing_kwargs": {"text": {"add_special_tokens": False}}},
            "add_special_tokens",
        ),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}, "similarity_fn_name"),
    ],
)
def test_or_is_refused_by_its_key(backbone, file, changes, name):
    edit(Path(sentence_folder(backbone), file), **changes)
    with pytest.raises(ModelError, match=name):
        regraft.load("theirs")
