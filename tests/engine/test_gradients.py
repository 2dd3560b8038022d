"""The comparison that the tests of gradients rest on."""

import copy

import pytest
import torch

import tiny
from gradients import KEY_BIAS, assert_same_gradients, gradients_of


def gradients(network):
    states = network(input_ids=torch.arange(5, 25)[None]).last_hidden_state
    (states * torch.linspace(-1, 1, states.numel()).sin().view_as(states)).sum().backward()
    return gradients_of(network)


@pytest.mark.parametrize("factor", [0, -1, 1.001, torch.nan])
def test_a_wrong_tensor_is_caught_however_small(factor):
    right = {"large": torch.ones(3), "small": torch.full((3,), 1e-9)}
    assert_same_gradients({name: gradient * 1.00001 for name, gradient in right.items()}, right)
    with pytest.raises(AssertionError, match="small is off"):
        assert_same_gradients(right | {"small": right["small"] * factor}, right)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "opt", "mpnet", "deberta-v2"])
def test_a_key_bias_has_no_gradient_and_must_be_given_none(kind):
    network = tiny.network(kind)
    exact, rounded = gradients(copy.deepcopy(network).double()), gradients(network)
    # Only a gradient that is all rounding shrinks with a wider type.
    zeros = [name for name in exact if exact[name].abs().max() < 1e-4 * rounded[name].abs().max()]
    assert zeros and zeros == list(filter(KEY_BIAS.search, exact))
    with pytest.raises(AssertionError, match="should be zero"):
        assert_same_gradients(rounded | {zeros[0]: 1e-4 * rounded[zeros[0].replace("bias", "weight")].amax(1)}, rounded)


def test_a_key_bias_that_is_rotated_is_compared_like_any_other():
    right, name = gradients(tiny.network("qwen2")), "layers.0.self_attn.k_proj.bias"
    with pytest.raises(AssertionError, match="is off"):
        assert_same_gradients(right | {name: right[name] * 1.001}, right)
