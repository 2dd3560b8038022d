"""Recurrent layers on the packed path."""

import copy

import numpy as np
import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5

from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine
from regraft.engine.recurrent import cpu_kernels
from regraft.engine.replay import checkpointing_options

import tiny
from plain_engine import assert_equals_plain, every_state, sequences

RECURRENT = ["mamba", "lfm2", "qwen3_5_text", "granitemoehybrid", "falcon_h1"]


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_fork_at_every_branch_gives_the_plain_outputs_and_gradients(kind, monkeypatch):
    monkeypatch.setattr("regraft.engine.recurrent.forks.CPU_CALL", 1)
    assert_equals_plain(tiny.network(kind), "packed")


@pytest.mark.parametrize("kind", RECURRENT)
def test_projections_take_each_distinct_token_once(kind):
    network, counts = tiny.network(kind), []
    engine = Engine(network)
    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and not name.endswith(("x_proj", "dt_proj")):  # Mamba's, after its conv.
            layer.register_forward_hook(lambda module, args, output: counts.append(args[0][..., 0].numel()))
    engine.map(sequences(), every_state)
    assert set(counts) == {engine.tokens} == {177}


@pytest.mark.parametrize(("kind", "path"), [("qwen3_5_text", "packed"), ("bloom", "unpadded")])
def test_a_recomputed_layer_gets_the_layout_of_its_forward_pass(kind, path):
    network = tiny.network(kind)
    plain = copy.deepcopy(network)

    def recompute(engine):
        network.activation_checkpointing_enable(checkpointing_options(torch.device("cpu")))
        network.train()

    assert_equals_plain(network, path, plain, prepare=recompute)


@pytest.mark.parametrize("fault", ["ignores the state", "gives no gradient"])
def test_a_kernel_that_cannot_go_on_from_a_state_gets_whole_sequences(monkeypatch, fault):
    monkeypatch.setenv("REGRAFT_PLAIN", "1")
    kernel = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def faulty(*args, initial_state, **kwargs):
        output, state = kernel(*args, initial_state=None if fault == "ignores the state" else initial_state, **kwargs)
        return output, state.detach() if fault == "gives no gradient" and state is not None else state

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", faulty)
    assert assert_equals_plain(tiny.network("qwen3_5_text"), "packed").trunk.min_fork_saving == np.inf


def test_the_probe_refuses_a_path_whose_states_are_right_and_whose_gradients_are_not(monkeypatch):
    monkeypatch.setenv("REGRAFT_PLAIN", "1")
    kernel = modeling_qwen3_5.torch_chunk_gated_delta_rule

    def faulty(*args, initial_state, **kwargs):
        return kernel(*args, initial_state=None if initial_state is None else initial_state.detach(), **kwargs)

    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", faulty)
    engine = assert_equals_plain(tiny.network("qwen3_5_text"), "unpadded")
    assert "packed gradients differ" in engine.verdict.reason


def test_a_masked_tail_is_hidden_from_a_convolution_as_on_the_padded_path():
    batch = [Tokens((5, 6, 7, 9, 9, 9), masked_tail=3), Tokens((5, 6, 8, 10, 9), masked_tail=1)]
    packed, padded = (Engine(tiny.network("lfm2"), force_padded=force) for force in (False, True))
    torch.testing.assert_close(packed.map(batch, every_state), padded.map(batch, every_state), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", ["qwen3_5_text", "granitemoehybrid", "falcon_h1"])
def test_the_cpu_kernels_are_used_for_the_delta_rule_and_mamba_2(kind):
    assert all(layer.uses_cpu_kernels for layer in Engine(tiny.network(kind)).trunk.recurrent_layers or [None])


def test_a_layer_keeps_its_own_functions_if_ours_compute_something_else(monkeypatch):
    step = cpu_kernels._step
    monkeypatch.setattr(cpu_kernels, "_step", lambda *args: step(*args) + 0.01)
    [layer] = assert_equals_plain(tiny.network("qwen3_5_text"), "packed").trunk.recurrent_layers
    assert not layer.uses_cpu_kernels


def test_with_fused_kernels_no_pass_with_a_gradient_takes_their_decoding_steps(monkeypatch):
    """Those have no backward pass, and some do not say so."""
    monkeypatch.setenv("REGRAFT_PLAIN", "1")
    monkeypatch.setattr("regraft.engine.recurrent.forks.CPU_CALL", 1)
    engine = Engine(tiny.network("qwen3_5_text"))
    for name in ("causal_conv1d_update", "torch_recurrent_gated_delta_rule"):
        monkeypatch.setattr(modeling_qwen3_5, name, lambda *args, **kwargs: pytest.fail("a decoding step"))
    batch = [Tokens((5, 6, 7, *ending)) for ending in ((8,), (9,), (9, 10), (9, 11), (12, 13, 14))]
    assert engine.map(batch, every_state).requires_grad
