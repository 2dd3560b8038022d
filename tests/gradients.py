"""Compares gradients, each on its own scale: on the largest one's, a small tensor could be wholly wrong."""

import re

# Without rotary embeddings, a bias on the keys adds the same to all of a query's scores, which softmax ignores.
KEY_BIAS = re.compile(r"\b(key|k|k_lin|k_proj|pos_key_proj)\.bias$")
ROUNDING = 1e-5


def gradients_of(module):
    return {
        name: weight.grad.to_dense().clone() for name, weight in module.named_parameters() if weight.grad is not None
    }


def assert_same_gradients(found, expected, tolerance=1e-4):
    """Both map names to tensors. No error may be over `tolerance` times the largest value of its own tensor."""
    assert expected, "there are no gradients"
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    for name, gradient in expected.items():
        assert found[name].shape == gradient.shape, name
        size, error = _size(gradient), _size(found[name] - gradient)
        # A true zero has no size. It is what rounding leaves of the terms that its layer's weight sums too.
        if KEY_BIAS.search(name) and size <= (
            noise := ROUNDING * _size(expected[name.removesuffix("bias") + "weight"])
        ):
            assert _size(found[name]) <= noise, f"{name} should be zero, and is {_size(found[name]):.1e}"
        else:
            assert error <= tolerance * size, f"{name} is off by {error:.1e}, at a size of {size:.1e}"


def _size(tensor):
    return tensor.abs().max().item()
