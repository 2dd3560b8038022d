"""A sentence-transformers folder gives that library's vectors, or is refused by the key that we cannot follow."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import regraft
from regraft.core.errors import ModelError

import tiny
from runs import close, train

TEXTS = ["cat", "the dog is in the barn . " * 6 + "where", "where is the owl"]


def edit(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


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
    for reference in (SentenceTransformer(folder), SentenceTransformer("copy")):
        for role in ("query", "document"):
            expected = getattr(reference, f"encode_{role}")(
                TEXTS, normalize_embeddings=model.settings.similarity == "cosine"
            )
            close(model.embed(TEXTS, role), expected)
    return model, reference


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
@pytest.mark.thinned(2)
def test_a_similarity_function_ranks_trains_and_is_exported(backbone, name):
    model, reference = assert_same_vectors(sentence_folder(backbone, similarity_fn_name=name))
    rows = tiny.triplets(8)
    queries, documents = [row["query"] for row in rows], [row[key] for key in ("positive", "negative") for row in rows]
    scores = reference.similarity(reference.encode(queries), reference.encode(documents))
    assert reference.similarity_fn_name == name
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
    model, reference = assert_same_vectors(sentence_folder(backbone, prompts=prompts, default_prompt_name="s2p_query"))
    assert (reference.prompts, reference.default_prompt_name) == (prompts, "s2p_query")
    close(model.embed(TEXTS, "s2p_query"), reference.encode(TEXTS))
    close(regraft.load("copy").embed(TEXTS), reference.encode(TEXTS))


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
@pytest.mark.thinned(2)
def test_the_rest_of_a_folder_gives_sentence_transformers_vectors(backbone, file, changes):
    default = regraft.load(sentence_folder(backbone)).embed(TEXTS, "query")
    if "roberta" in file:
        Path("theirs/sentence_bert_config.json").rename(f"theirs/{file}")
    edit(f"theirs/{file}", **changes)
    vectors = assert_same_vectors("theirs")[0].embed(TEXTS, "query")
    assert vectors.shape != default.shape or not np.allclose(vectors, default, atol=1e-3)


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
def test_an_unsupported_key_is_refused_by_name(backbone, file, changes, name):
    edit(Path(sentence_folder(backbone), file), **changes)
    with pytest.raises(ModelError, match=name):
        regraft.load("theirs")
