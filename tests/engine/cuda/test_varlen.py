"""The variable-length kernel's trials, on the stand-in device."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import regraft
from regraft.engine import attention
from regraft.engine.cuda import varlen

import tiny
from gradients import assert_same_gradients, gradients_of
from pretend_cuda import A10, H100, pretend_cuda

TEXTS = [row["positive"] for row in tiny.triplets(3)]


@pytest.mark.parametrize(
    ("capability", "size", "recompute", "trains_with_kernel"),
    [(A10, 200, False, False), (A10, 224, True, False), (A10, 256, True, True), (H100, 224, False, True)],
)
def test_a_head_size_that_the_kernel_has_no_backward_pass_for_trains_with_sdpa(
    backbone, monkeypatch, capability, size, recompute, trains_with_kernel
):
    folder = backbone("llama", auto=AutoModelForCausalLM, head_dim=size)
    with_gradients, ragged = set(), attention.ragged_attention
    monkeypatch.setattr(
        attention, "ragged_attention", lambda *given: with_gradients.add(torch.is_grad_enabled()) or ragged(*given)
    )

    def gradients():
        model.zero_grad()
        model.train()(model.tokenize(TEXTS, None))[:, 0].sum().backward()
        return gradients_of(model)

    with pretend_cuda(capability=capability):
        model = regraft.load(folder, task="embed", device="cuda", training=True)
        model.prepare_for_training(recompute=recompute)
        found = gradients()
        assert with_gradients == {False, trains_with_kernel}
        monkeypatch.setattr(varlen, "fits", lambda *given: False)
        assert_same_gradients(found, gradients(), 2**-4)  # A few of bf16's steps.
