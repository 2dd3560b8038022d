"""The unpadded path, for models whose attention cannot take a packed row."""

import pytest
import torch

import regraft
from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine
from regraft.models.settings import AdapterSettings

import tiny
from plain_engine import assert_equals_plain, every_state, sequences


def tokens_in_matmuls(network, run):
    """For each linear layer, how many tokens it takes in `run`."""
    counts = {}

    def count(layer, args, output):
        counts[layer] = counts.get(layer, 0) + args[0][..., 0].numel()

    for name, layer in network.named_modules():
        if isinstance(layer, torch.nn.Linear) and "pooler" not in name:
            layer.register_forward_hook(count)
    run()
    return set(counts.values())


@pytest.mark.parametrize(("kind", "tokens"), [("bloom", 177), ("mpnet", 234), ("t5", 234)])
def test_linear_layers_take_no_padding_and_no_repeated_prefix(kind, tokens, monkeypatch):
    monkeypatch.setattr("regraft.engine.engine.CPU_SLACK", 1000)  # All in one call.
    engine = Engine(network := tiny.network(kind))
    assert tokens_in_matmuls(network, lambda: engine.map(sequences(), every_state)) == {engine.tokens} == {tokens}


def test_an_adapter_takes_the_same_tokens_as_its_base_layer(backbone):
    model = regraft.load(backbone("bloom"), task="embed", training=True)
    model.prepare_for_training(AdapterSettings(rank=2))
    counts = []
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            layer.register_forward_pre_hook(lambda layer, args: counts.append(args[0][..., 0].numel()))
    model.engine.map([Tokens((5,) * 20 + (side,) * side) for side in (6, 7)], every_state)
    assert counts == [33] * 8


def test_sequences_that_share_a_prefix_stay_in_one_call_whatever_their_lengths():
    engine = Engine(tiny.network("bloom"), max_tokens=8192)
    batch = [Tokens((prompt,) * 20 + (side,) * side) for prompt in range(100, 130) for side in (2, 50)]
    engine.map(batch, every_state)
    assert engine.tokens == 30 * 72


def test_a_table_of_relative_positions_is_not_taken_for_tokens():
    network = tiny.network("deberta-v2", share_att_key=True, position_buckets=8, max_relative_positions=16)
    assert_equals_plain(network, "unpadded")


def test_experts_with_a_capacity_drop_the_same_tokens_as_alone():
    sizes = {"d_kv": 8, "d_ff": 48, "num_sparse_encoder_layers": 1, "num_experts": 2, "router_jitter_noise": 0.0}
    encoder = tiny.network("switch_transformers", expert_capacity=40, **sizes).get_encoder()
    assert_equals_plain(encoder, "unpadded")
