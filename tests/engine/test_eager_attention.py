"""Eager attention over long sequences is computed in chunks, to save memory."""

import pytest
import torch

from regraft.core.tokens import Tokens
from regraft.engine import attention, eager_attention
from regraft.engine.engine import Engine

import tiny
from gradients import assert_same_gradients
from plain_engine import assert_equals_plain


def test_dropout_keeps_nothing_of_a_long_texts_square_for_the_backward_pass():
    network, saved = tiny.network("bert", dropout=0.1, max_position_embeddings=2048), []
    engine = Engine(network)
    engine.prepare_for_training()
    network.train()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        assert engine.map([Tokens(tuple(range(4, 304)) * 6)], lambda hidden: hidden.states.sum(0)).requires_grad
    held = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in saved}
    assert sum(held.values()) < 3 * 4 * 1800**2  # One layer's weights alone are four of these squares.


@pytest.mark.parametrize("causal", [True, False])
def test_chunked_attention_has_the_plain_outputs_and_gradients(monkeypatch, causal):
    torch.manual_seed(0)
    inputs = {name: torch.randn(2, 2, 12, 4, requires_grad=True) for name in "qkv"}
    bias = None if causal else torch.where(torch.rand(2, 1, 12, 12) < 0.8, 0, -torch.inf)

    def run(options):
        torch.manual_seed(1)
        output = attention.dense_attention(*inputs.values(), bias, options)
        return output, dict(zip(inputs, torch.autograd.grad(output.square().sum(), list(inputs.values())), strict=True))

    expected = run(capped := attention.AttentionOptions(0.5, 0.0, 3.0, False))
    monkeypatch.setattr(eager_attention, "LONG_SPAN", 4)
    monkeypatch.setattr(eager_attention, "CPU_SCORES", 5 * 48)
    torch.testing.assert_close(run(capped)[0], expected[0])
    assert_same_gradients(run(capped)[1], expected[1])


def test_the_backward_pass_uses_the_dropout_mask_of_the_forward_pass(monkeypatch):
    monkeypatch.setattr(eager_attention, "LONG_SPAN", 4)
    monkeypatch.setattr(eager_attention, "CPU_SCORES", 20)
    query, key = torch.randn(2, 1, 1, 6, 6, generator=torch.Generator().manual_seed(0))
    # With these values the output is the weights themselves, and the values' gradient is their sum.
    value = torch.eye(6)[None, None].requires_grad_()
    weights = attention.dense_attention(
        query, key, value, torch.zeros(1, 1, 6, 6), attention.AttentionOptions(0.5, 0.3, None, False)
    )
    weights.sum().backward()
    assert (weights == 0).any()
    torch.testing.assert_close(value.grad[..., 0], weights.sum(2))


def test_sinks_get_the_plain_gradient_through_pieces(monkeypatch):
    monkeypatch.setattr(eager_attention, "LONG_SPAN", 4)
    monkeypatch.setattr(eager_attention, "CPU_SCORES", 2000)
    assert_equals_plain(tiny.network("gpt_oss"), "packed")


def test_a_gpu_gets_few_large_pieces():
    query = torch.empty(4, 16, 4096, 1, device="meta")
    assert len(eager_attention._query_chunks(query, query)) == 16
