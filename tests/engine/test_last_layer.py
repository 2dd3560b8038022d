"""The last layer at the tokens that are read, against the whole layer."""

import pytest
import torch

from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine
from regraft.engine.passes import transformer_layers
from regraft.engine.replay import checkpointing_options

import tiny
from gradients import assert_same_gradients, gradients_of

COMMON = ["bert", "modernbert", "gpt2", "llama", "gemma2", "qwen3_5_text", "gemma4_text", "gpt_oss", "falcon_h1"]
NOT_SKIPPED = {"albert", "falcon", "mamba", "falcon_h1"}
PREFIX = tuple(range(40, 70))
SEQUENCES = [
    Tokens((*PREFIX, *range(100, 130)), reads=(0, 29, 45, 59)),
    Tokens((*PREFIX, *range(150, 160)), reads=(29, 39)),
    Tokens(tuple(range(200, 250)), reads=()),
    Tokens(tuple(range(90, 140)), reads=tuple(range(20, 50))),
    Tokens((7, 8), reads=(0, 1)),
]


def read(hidden):
    return [hidden.take(path[list(s.reads)]) for path, s in zip(hidden.paths, hidden.sequences, strict=True)]


def outputs_and_gradients(engine, positions):
    engine.trunk.network.zero_grad()
    states = engine.map(SEQUENCES, read, longest=30, positions=positions)
    (states * torch.arange(states.numel()).sin().view_as(states)).sum().backward()
    return states.detach(), gradients_of(engine.trunk.network)


@pytest.mark.parametrize("recomputes", [False, pytest.param(True, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(
    "kind",
    [
        kind if kind in COMMON else pytest.param(kind, marks=pytest.mark.thorough)
        for kind in tiny.ENCODERS | tiny.DECODERS | tiny.HYBRIDS
    ],
)
def test_states_and_gradients_are_those_of_the_whole_layer(kind, recomputes):
    engine, rows = Engine(network := tiny.network(kind)), []
    if recomputes and network.supports_gradient_checkpointing:
        network.gradient_checkpointing_enable(checkpointing_options(network.device))
    engine.prepare_for_training()
    network.train()
    expected, expected_gradients = outputs_and_gradients(engine, None)
    states, gradients = outputs_and_gradients(engine, lambda sequence: sequence.reads)
    torch.testing.assert_close(states, expected, atol=2e-5, rtol=1e-4)
    assert_same_gradients(gradients, expected_gradients)

    if kind not in NOT_SKIPPED:
        last_layer = transformer_layers(network, engine.trunk.depth)[-1]
        with last_layer.register_forward_hook(lambda _, inputs, output: rows.append(output[0].flatten(0, -2))):
            engine.map(SEQUENCES, read, longest=30, positions=lambda sequence: sequence.reads)
        assert int(rows[0].any(1).sum()) == (37 if engine.causal else 38)


def test_the_trial_draws_no_random_number_and_leaves_dropout_on():
    engine = Engine(network := tiny.network("bert", dropout=0.1))
    network.train()
    torch.manual_seed(0)
    first = outputs_and_gradients(engine, lambda sequence: sequence.reads)[0]
    torch.manual_seed(0)
    assert torch.equal(first, outputs_and_gradients(engine, lambda sequence: sequence.reads)[0])
    assert all(module.training for module in network.modules())
