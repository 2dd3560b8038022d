"""What is said about the packages of fused kernels, and what is kept from them."""

import logging
import sys
from types import ModuleType

import pytest
from transformers import AutoModelForCausalLM as LM
from transformers.integrations import hub_kernels
from transformers.models.mamba import modeling_mamba

import regraft
from regraft.models.loading import recurrent_kernels
from regraft.models.settings import AdapterSettings

import every_type
from gradients import gradients_of
from pretend_cuda import pretend_cuda


@pytest.fixture
def said(caplog, monkeypatch):
    """The warnings so far, transformers' too, as in a new process."""
    recurrent_kernels.suggest.cache_clear()
    hub_kernels.logger.warning_once.cache_clear()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("kind", "packages"),
    [
        ("qwen3_5_text", ("causal-conv1d", "flash-linear-attention")),
        ("nemotron_h", ("causal-conv1d", "mamba-ssm")),
        ("lfm2", ("causal-conv1d",)),
        ("llama", ()),
    ],
)
def test_the_packages_are_those_that_transformers_would_use(monkeypatch, kind, packages):
    network = every_type.build(kind)
    assert recurrent_kernels.missing_packages(network) == packages
    monkeypatch.setitem(sys.modules, "causal_conv1d", ModuleType("causal_conv1d"))
    assert recurrent_kernels.missing_packages(network) == packages[1:]


def test_a_gpu_gets_one_notice_and_a_cpu_none(backbone, said):
    folder = backbone("lfm2", auto=LM)
    regraft.load(folder).generate(["the cat"], max_new_tokens=3)
    assert said() == []
    with pretend_cuda():
        regraft.load(backbone("lfm2", auto=LM, layer_types=["full_attention"] * 2), device="cuda")
        assert said() == []
        for _ in range(2):
            regraft.load(folder, device="cuda")
    assert said() == ["The recurrent layers would be faster with fused kernels: pip install causal-conv1d"]


def test_the_kernel_for_a_whole_layer_is_not_used_where_it_would_skip_an_adapter(backbone, monkeypatch):
    calls = []
    monkeypatch.setattr(modeling_mamba, "mamba_inner_fn", lambda *given, **options: calls.append(1))
    for rank in (2, None):
        with pretend_cuda():
            options = {"task": "embed", "device": "cuda", "precision": "fp32", "engine": "padded", "training": True}
            model = regraft.load(backbone("mamba"), **options)
            model.prepare_for_training(AdapterSettings(rank=rank))
            calls.clear()
            model.train()(model.tokenize(["the cat"], None))[:, 0].sum().backward()
        assert any("x_proj" in name for name in gradients_of(model))
        assert bool(calls) == (rank is None)
