import json
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import regraft

import tiny
from runs import close, nudge, train

TEXTS = ["cat", "the dog is in the barn . " * 3, "where is the owl", "where is the fox"]
PAIRS = [("where is the cat", text) for text in TEXTS] + [("owl " * 9, "in the wood " * 60)]
CLASSIFIER = AutoModelForSequenceClassification
BART = {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "style": "bert"}


@torch.no_grad()
def logits_alone(network, tokenizer, texts):
    return torch.cat([network(torch.tensor([tokenizer(text).input_ids])).logits for text in texts])


@pytest.mark.parametrize(
    ("kind", "options", "pooling"),
    [
        *((kind, {}, "cls") for kind in ("bert", "distilbert", "roberta", "electra", "albert", "deberta-v2", "mpnet")),
        ("modernbert", {"classifier_pooling": "mean"}, "mean"),
        *((kind, {}, "last") for kind in ("gpt2", "gpt_neox", "qwen3", "gemma2", "bloom")),
        ("bart", BART, None),
        ("t5", {}, None),
    ],
)
def test_an_existing_classifier_scores_as_in_transformers(backbone, kind, options, pooling):
    folder = backbone(kind, auto=CLASSIFIER, id2label={0: "bad", 1: "fair", 2: "good"}, **options)
    expected = logits_alone(CLASSIFIER.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), TEXTS)
    model = regraft.load(folder, label="good")
    assert model.pooling == pooling
    close(model.score(TEXTS), expected[:, 2])
    close(regraft.load(folder, label=1).score(TEXTS), expected[:, 1])
    with pytest.raises(regraft.SettingsError, match="one of: bad, fair, good"):
        regraft.load(folder, task="reward")


def test_a_decoder_classifier_whose_pad_is_its_eos_scores_the_token_that_transformers_does(backbone):
    folder = backbone("llama", auto=CLASSIFIER, num_labels=1, pad_token_id=0)
    texts = [text + "</s>" for text in TEXTS]
    expected = logits_alone(CLASSIFIER.from_pretrained(folder), tiny.tokenizer(), texts)[:, 0]
    regraft.load(folder).save("saved")
    for name in (folder, "saved"):
        close(regraft.load(name).score(texts), expected)


CHAT_FOR_PAIRS = "{% for m in messages %}<turn>{{ m.role }}: {{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bert", {"auto": CLASSIFIER, "num_labels": 1}),
        ("qwen3", {"auto": CLASSIFIER, "num_labels": 1, "tokenizer_options": {"pad_token": "<pad>"}}),
        (
            "qwen3",
            {
                "auto": AutoModelForCausalLM,
                "tokenizer_options": {"pad_token": "<pad>", "chat_template": CHAT_FOR_PAIRS},
            },
        ),
    ],
)
def test_a_cross_encoder_scores_as_in_sentence_transformers(backbone, kind, options):
    shutil.copytree(backbone(kind, **options), "base")
    generative = options["auto"] is AutoModelForCausalLM
    if generative:
        tiny.tokenizer(words=["yes", "no"], **options["tokenizer_options"]).save_pretrained("base")
    reference = CrossEncoder("base", max_length=100)
    reference.save("theirs", create_model_card=False)
    pairs = PAIRS[:-1] if generative else PAIRS
    expected = reference.predict(pairs, activation_fn=torch.nn.Identity())
    regraft.load("theirs").save("ours")
    for name in ("theirs", "ours"):
        close(regraft.load(name).score(pairs), expected)


@pytest.mark.parametrize("kind", ["bert", "llama"])
def test_a_peft_classifier_with_no_tokenizer_scores_as_in_peft(backbone, kind):
    folder = backbone(kind, auto=AutoModelForCausalLM if kind == "llama" else None)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules="all-linear")
    reference = peft.get_peft_model(CLASSIFIER.from_pretrained(folder, num_labels=1), config).eval()
    nudge(reference)
    reference.save_pretrained("adapter")
    close(
        regraft.load("adapter").score(TEXTS),
        logits_alone(reference, AutoTokenizer.from_pretrained(folder), TEXTS)[:, 0],
    )


@pytest.mark.parametrize(("kind", "strategy"), [("bert", "cls_avg"), ("llama", "last")])
def test_an_angle_adapter_loads_with_its_pooling(backbone, kind, strategy):
    auto, task = (AutoModel, "FEATURE_EXTRACTION") if kind == "bert" else (AutoModelForCausalLM, "CAUSAL_LM")
    folder = backbone(kind, auto=auto)
    config = peft.LoraConfig(task_type=task, r=2, target_modules="all-linear")
    reference = peft.get_peft_model(auto.from_pretrained(folder), config).eval()
    nudge(reference)
    reference.save_pretrained("angle")
    Path("angle/angle_config.json").write_text(json.dumps({"pooling_strategy": strategy, "max_length": 99}))
    ids = torch.tensor([AutoTokenizer.from_pretrained(folder)(TEXTS[1]).input_ids])
    states = reference(input_ids=ids, output_hidden_states=True).hidden_states[-1][0].detach()
    expected = states[-1] if strategy == "last" else (states[0] + states.mean(0)) / 2
    close(regraft.load("angle").embed(TEXTS, normalize=False)[1], expected)


@pytest.mark.parametrize("task", ["reward", "rerank"])
def test_a_language_model_has_no_head_to_score_with(backbone, task):
    with pytest.raises(regraft.ModelError, match="no trained scoring head"):
        regraft.load(backbone("llama", auto=AutoModelForCausalLM), task=task)


def trained(backbone, kind, name="run", **settings):
    folder = backbone(kind, auto=AutoModelForCausalLM if kind in (*tiny.DECODERS, "mamba") else None)
    return train(folder, tiny.preferences(16), name, "reward", train__learning_rate=1e-2, **settings)[0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("gpt2", {"adapter__rank": 2, "model__quantize": "nf4"}),
        ("gpt_neox", {"adapter__rank": 2}),
        ("llama", {"adapter__rank": 2, "adapter__kind": "dora"}),
        ("llama", {"adapter__rank": 2, "adapter__kind": "dora", "model__quantize": "nf4"}),
        ("qwen3", {"adapter__rank": 2, "adapter__kind": "rslora", "train__recompute": True}),
        ("qwen3", {"adapter__rank": 2, "model__new_tokens": ["barn .", "<new>"]}),
        ("bert", {"adapter__rank": 2}),
        ("distilbert", {"adapter__rank": 2, "model__quantize": "nf4"}),
        ("roberta", {"adapter__rank": 2}),
        ("deberta-v2", {"adapter__rank": 2}),
    ],
)
@pytest.mark.thinned(6)
def test_an_export_gives_our_scores_in_a_batched_pipeline(backbone, kind, settings):
    model = trained(backbone, kind, **settings)
    expected = model.score(TEXTS)
    assert np.ptp(expected) > 1e-3
    close(np.concatenate([model.score([text]) for text in TEXTS]), expected)
    regraft.export("run", "exported")
    close(regraft.load("exported").score(TEXTS), expected)
    results = pipeline("text-classification", "exported", device="cpu")(TEXTS, batch_size=4, function_to_apply="none")
    close([result["score"] for result in results], expected)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gpt_neox", "GPTNeoXTokenizer"),
        ("gpt2", "GPT2Tokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("cohere", "CohereTokenizer"),
    ],
)
@pytest.mark.thinned(2)
def test_a_models_own_tokenizer_class_still_appends_the_eos_after_export(backbone, caplog, kind, name):
    shutil.copytree(backbone(kind, auto=AutoModelForCausalLM), "base")
    tokens = {f"{role}_token": "</s>" for role in ("bos", "eos", "unk", "pad", "sep", "cls", "mask")}
    Path("base/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name, **tokens}))
    model, _ = train("base", tiny.preferences(8), task="reward", adapter__rank=2)
    regraft.export("run", "exported")
    assert type(AutoTokenizer.from_pretrained("base")).__name__ == name
    assert AutoTokenizer.from_pretrained("exported")(TEXTS).input_ids == [list(s.ids) for s in model.tokenize(TEXTS)]
    assert "cannot be saved" not in caplog.text


def test_a_tokenizer_with_no_spare_token_gets_a_pad_at_export(backbone):
    shutil.copytree(backbone("gpt2", auto=AutoModelForCausalLM), "base")
    path = Path("base/tokenizer.json")
    content = json.loads(path.read_text())
    path.write_text(json.dumps(content | {"added_tokens": content["added_tokens"][:1]}))
    model, _ = train("base", tiny.preferences(8), task="reward", adapter__rank=2)
    regraft.export(model, "exported")
    classify = pipeline("text-classification", "exported", device="cpu")
    assert classify.model.config.pad_token_id == tiny.VOCABULARY
    close([result["score"] for result in classify(TEXTS, batch_size=4, function_to_apply="none")], model.score(TEXTS))


def test_int8_scores_do_not_depend_on_the_batch_and_the_export_reports_its_difference(backbone, caplog):
    model = trained(backbone, "llama", adapter__rank=2, model__quantize="int8")
    close(np.concatenate([model.score([text]) for text in TEXTS]), model.score(TEXTS))
    regraft.export("run", "exported")
    assert "the outputs differ from the adapter's by" in caplog.text
    np.testing.assert_allclose(regraft.load("exported").score(TEXTS), model.score(TEXTS), atol=0.05)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mamba", {}), ("t5", {"adapter__rank": 2}), ("llama", {"model__pooling": "mean", "adapter__rank": 2})],
)
@pytest.mark.thinned(2)
def test_our_own_head_serves_where_transformers_has_none_and_says_so(backbone, caplog, kind, settings):
    model = trained(backbone, kind, **settings)
    caplog.clear()
    regraft.export("run", "exported")
    assert "No transformers class has this head" in caplog.text
    close(regraft.load("exported").score(TEXTS), model.score(TEXTS))
    Path("exported/head.safetensors").unlink()
    with pytest.raises(regraft.ModelError, match="trained weights are missing"):
        regraft.load("exported")


@pytest.mark.parametrize("rank", [None, 2])
def test_with_the_head_removed_loading_fails(backbone, rank):
    trained(backbone, "llama", adapter__rank=rank)
    path = next(Path("run/model").glob("*.safetensors"))
    save_file({name: tensor for name, tensor in load_file(path).items() if "score" not in name}, path, {"format": "pt"})
    with pytest.raises(regraft.ModelError, match=r"lacks the weights score\.weight"):
        regraft.load("run")


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_the_default_limit_is_the_models_own_and_a_saved_one_stays(backbone, task):
    for context, limit in ((4096, 4096), (100_000, 32_768)):
        base = backbone("llama", max_position_embeddings=context)
        assert regraft.load(base, task=task, training=True).max_length == limit
    regraft.load(base, task=task, training=True, max_length=1024).save("saved")
    assert regraft.load("saved").max_length == 1024
