"""A model on its way to a GPU, on the stand-in device: what the host holds, and what a T4 computes in."""

import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM as LM
from transformers import core_model_loading

import regraft
from regraft.models.loading import streaming

import tiny
from pretend_cuda import T4, pretend_cuda
from runs import assert_same_weights, curve, train
from sweep import PAIRS

TEXTS = [row["prompt"] for row in PAIRS]


@pytest.fixture
def host_bytes(monkeypatch):
    """After each tensor is read and each weight is set: the bytes of all those that are still on the host."""
    storages, sizes, read = weakref.WeakSet(), [], core_model_loading._materialize_copy

    def note(tensor):
        storages.add(tensor.untyped_storage())
        held = [storage for storage in storages if not hasattr(storage, "on_gpu") and storage.device.type == "cpu"]
        sizes.append(sum(storage.nbytes() for storage in held if not storage.filename))
        return tensor

    monkeypatch.setattr(core_model_loading, "_materialize_copy", lambda *given: note(read(*given)))
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda module, name, weight: note(weight) if hasattr(weight, "_is_hf_initialized") else None
    ):
        yield sizes


def deep(backbone, kind="llama"):
    """Its folder, and its bytes in half precision."""
    folder = backbone(kind, auto=LM, dtype=torch.bfloat16, num_hidden_layers=16)
    return folder, sum(tensor.nbytes for tensor in load_file(f"{folder}/model.safetensors").values())


@pytest.mark.parametrize(("kind", "quantize"), [("llama", "nf4"), ("llama", None), ("mixtral", "int8")])
@pytest.mark.thinned(2)
def test_the_host_holds_a_few_tensors_at_a_time(backbone, host_bytes, kind, quantize):
    folder, size = deep(backbone, kind)
    with pretend_cuda(capability=T4):
        model = regraft.load(folder, device="cuda", quantize=quantize)
        assert {weight.device.type for weight in model.parameters()} == {"cuda"}
    assert model.backbone.network.dtype == torch.float16
    assert 0 < max(host_bytes) < size / 6


@pytest.mark.thorough
def test_weights_that_wait_for_a_merge_are_in_files_if_the_host_is_short(backbone, host_bytes, monkeypatch):
    folder, size = deep(backbone)
    train(folder, PAIRS, task="sft", adapter__rank=2, model__quantize="nf4", train__max_steps=1)
    options = {"task": "embed", "device": "cuda", "quantize": "nf4"}
    with pytest.MonkeyPatch.context() as patch, pretend_cuda(capability=T4):
        patch.setattr(streaming, "free_memory", lambda device: 0)
        host_bytes.clear()
        found = regraft.load("run", **options).embed(TEXTS)
        assert 0 < max(host_bytes) < size / 3
        patch.setattr(streaming, "free_memory", lambda device: 1 << 40)
        np.testing.assert_array_equal(found, regraft.load("run", **options).embed(TEXTS))
        assert max(host_bytes) > size / 2


@pytest.mark.parametrize(("kind", "quantize"), [("gpt2", "nf4"), ("gpt_oss", "nf4"), ("mixtral", "int8")])
def test_quantizing_while_reading_gives_the_weights_of_quantizing_afterwards(backbone, monkeypatch, kind, quantize):
    folder = backbone(kind, auto=LM, dtype=torch.bfloat16)
    found = regraft.load(folder, quantize=quantize)
    monkeypatch.setattr(streaming.WeightStream, "_take", lambda *given: None)
    assert_same_weights(found, regraft.load(folder, quantize=quantize))


def test_qlora_on_a_t4_computes_in_fp16_and_follows_the_cpus_curve(backbone):
    folder = backbone("llama", auto=LM, dtype=torch.bfloat16)
    settings = {"adapter.rank": 2, "model.quantize": "nf4", "model.new_tokens": ["<new>"], "train.max_steps": 2}
    _, expected = train(folder, PAIRS, "cpu", "sft", **settings)
    settings |= {"data.train": PAIRS, "train.batch_size": 8, "train.learning_rate": 1e-3}
    with pretend_cuda(capability=T4):
        model = regraft.train(task="sft", model=folder, output="t4", device="cuda", **settings)
    assert {layer.compute_dtype for layer in model.modules() if hasattr(layer, "compute_dtype")} == {torch.float16}
    assert "precision: fp16" in Path("t4/recipe.yaml").read_text()
    assert curve(tiny.read_metrics(Path("t4"))[0]) == pytest.approx(curve(expected), rel=2**-7)


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_a_model_that_overflows_fp16_runs_in_fp32_on_a_t4(caplog, quantize):
    network = tiny.network("llama", LM)
    with torch.no_grad():
        network.model.layers[0].mlp.up_proj.weight *= 1e3
        network.model.layers[0].mlp.down_proj.weight *= 1e3
    network.save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    expected = regraft.load("large", task="embed", quantize=quantize).embed(TEXTS)
    with pretend_cuda(capability=T4):
        found = regraft.load("large", task="embed", quantize=quantize, device="cuda").embed(TEXTS)
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert caplog.text.count("cannot run in fp16 (its activations are too large)") == 1


@pytest.mark.parametrize("kind", ["lfm2", "gpt_oss"])
def test_a_hybrid_and_a_model_with_sinks_stay_in_fp16_on_a_t4(backbone, kind):
    with pretend_cuda(capability=T4):
        assert regraft.load(backbone(kind, auto=LM), device="cuda", quantize="nf4").backbone.precision == "fp16"


def test_a_model_whose_code_fails_in_fp16_runs_in_fp32_on_a_t4(backbone, caplog):
    folder, options = backbone("deberta-v2"), {"task": "embed", "quantize": "nf4"}
    with pretend_cuda(capability=T4):
        found = regraft.load(folder, device="cuda", **options).embed(TEXTS)
    np.testing.assert_allclose(found, regraft.load(folder, **options).embed(TEXTS), atol=1e-5)
    assert "cannot run in fp16" in caplog.text
