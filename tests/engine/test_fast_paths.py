"""Each fast path against the plain one."""

import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import regraft
from regraft.backbone.settings import AdapterSettings
from regraft.engine import logprobs, sampler
from regraft.engine.cpu import products
from regraft.engine.cpu.lora import QuickLora
from regraft.engine.layout import partition
from regraft.policy.model import Decoding
from regraft.tokens import Tokens

import tiny
from runs import close, nudge

TEXTS = [row["positive"] for row in tiny.triplets(6)]


def adapted(backbone, kind, adapter):
    model = regraft.load(backbone(kind, auto=AutoModelForCausalLM))
    model.prepare_for_training(AdapterSettings(rank=2, kind=adapter))
    nudge(model)
    return model


def outputs_and_gradients(model):
    model.zero_grad()
    outputs = model([model.dialogues.answer(text, " and so on") for text in TEXTS])
    (outputs * torch.linspace(-1, 1, outputs.numel()).view_as(outputs)).sum().backward()
    return outputs.detach(), {name: w.grad.clone() for name, w in model.named_parameters() if w.grad is not None}


@pytest.mark.parametrize(("kind", "adapter"), [("llama", "lora"), ("gpt2", "rslora"), ("llama", "dora")])
def test_quick_lora_equals_pefts(backbone, kind, adapter):
    model = adapted(backbone, kind, adapter)
    found = outputs_and_gradients(model)
    layers = [layer for layer in model.modules() if isinstance(layer, QuickLora)]
    assert layers and all(layer.is_plain == (adapter != "dora") for layer in layers)
    for layer in layers:
        layer.__class__ = peft.tuners.lora.Linear
    torch.testing.assert_close(found, outputs_and_gradients(model), atol=1e-5, rtol=1e-4)


@pytest.fixture
def onednn(monkeypatch):
    """Sends every product through oneDNN, on any processor and however small."""
    if not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(products, "PREFER_ONEDNN", True)
    monkeypatch.setattr(products, "LEAST_WORK", 1)


@pytest.mark.parametrize("adapter", [None, "lora", "dora"])
@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_products_by_onednn_equal_torchs(backbone, onednn, monkeypatch, kind, adapter):
    folder = backbone(kind, auto=AutoModelForCausalLM)
    model = adapted(backbone, kind, adapter) if adapter else regraft.load(folder)
    with torch.profiler.profile() as profile:
        found = outputs_and_gradients(model)
    assert "mkldnn::_linear_pointwise" in {event.key for event in profile.key_averages()}
    monkeypatch.setattr(products, "PREFER_ONEDNN", False)
    torch.testing.assert_close(found, outputs_and_gradients(model), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shape", [(200, 48, 4), (200, 4, 48), (1, 8, 8)])
def test_a_weights_gradient_is_the_same_either_way_round(onednn, shape):
    gradient, inputs = (torch.randn(shape[0], width, generator=torch.manual_seed(width)) for width in shape[1:])
    torch.testing.assert_close(products.weight_gradient(gradient, inputs), gradient.T @ inputs, atol=1e-4, rtol=1e-5)


def test_onednn_stays_out_of_an_onnx_export(backbone, onednn, cli):
    regraft.load(backbone("bert"), task="embed").save("saved")
    code, _, errors = cli("export", "saved", "exported", "--format", "onnx")
    assert code == 0, errors


@pytest.mark.parametrize(
    ("kind", "adapter"), [("llama", "lora"), ("qwen2", "lora"), ("gpt2", "lora"), ("llama", "dora")]
)
def test_prepacked_decoding_equals_plain_decoding_and_leaves_nothing_behind(backbone, monkeypatch, kind, adapter):
    model, packings, original = adapted(backbone, kind, adapter), [], sampler.prepacked
    monkeypatch.setattr(sampler, "prepacked", lambda *given: (packings.append(1), original(*given))[1])
    decoding, seeds = Decoding(max_new_tokens=16, temperature=1), [(i,) for i in range(6)]
    found = model.complete(TEXTS, decoding, seeds)
    assert not any("forward" in vars(layer) for layer in model.modules())
    monkeypatch.setattr(sampler, "ROWS_TO_PREPACK", ())
    for own, plain in zip(found, model.complete(TEXTS, decoding, seeds), strict=True):
        assert own.sample.ids == plain.sample.ids
        close(own.sample.logprobs, plain.sample.logprobs)
    assert packings == [1]


def test_kept_logits_equal_chunked_ones(backbone, monkeypatch):
    model = regraft.load(backbone("llama", auto=AutoModelForCausalLM))
    kept = outputs_and_gradients(model)
    monkeypatch.setattr(logprobs, "LOGITS_AT_ONCE", 3 * tiny.VOCABULARY)
    torch.testing.assert_close(kept, outputs_and_gradients(model), atol=1e-5, rtol=1e-4)


def test_int8_is_near_fp32_and_does_not_depend_on_the_batch(backbone):
    exact, rounded = (regraft.load(backbone("bert"), task="embed", precision=name) for name in ("fp32", "int8"))
    vectors = rounded.embed(TEXTS)
    assert 1e-5 < np.abs(vectors - exact.embed(TEXTS)).max() < 0.02
    np.testing.assert_allclose(vectors, [rounded.embed(text) for text in TEXTS], atol=2e-3)
    rounded.save("saved")
    close(regraft.load("saved").embed(TEXTS), exact.embed(TEXTS))


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_int8_serves_scorers_and_policies(backbone, kind):
    folder = backbone(kind, auto=AutoModelForSequenceClassification, num_labels=1)
    exact, rounded = (regraft.load(folder, precision=name).score(TEXTS) for name in ("fp32", "int8"))
    assert 0 < np.abs(rounded - exact).max() < 0.05 * max(1, np.abs(exact).max())
    policy = regraft.load(backbone("gpt2", auto=AutoModelForCausalLM), precision="int8")
    assert len(policy.generate(TEXTS, max_new_tokens=16)) == 6


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_dealing_evens_out_tokens_and_keeps_common_beginnings_together(ranks):
    pairs = [Tokens((0,) * 50 + (prompt,) * 20 + (side,) * 5) for side in (1, 2) for prompt in range(1, 31)]
    parts = partition(pairs, ranks, prefix_tree=True)
    assert sorted(index for rank in parts for index in rank) == list(range(60))
    assert all({(index + 30) % 60 for index in rank} == set(rank) for rank in parts)
    for share in (True, False):
        sizes = list(map(len, partition(pairs, ranks, share)))
        assert max(sizes) - min(sizes) <= 6
