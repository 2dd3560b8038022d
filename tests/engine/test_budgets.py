"""A micro-batch keeps no more for its backward pass than the budget's tokens do as short, separate sequences."""

import pytest
import torch

from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine

import tiny

BUDGET = 1024


def most_kept(engine, sequences):
    """The bytes that the largest micro-batch saves."""
    sizes = []
    for batch in engine.split([[sequence] for sequence in sequences]):
        saved = {}

        def keep(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            engine.map([sequences[i] for i in batch], lambda hidden: [states[-1] for states in hidden.each()])
        sizes.append(sum(saved.values()))
    return max(sizes)


@pytest.mark.parametrize(
    ("kind", "sequences"),
    [
        ("bloom", [Tokens((number,) * 150) for number in range(4, 20)]),
        ("gemma2", [Tokens((number,) * 150) for number in range(4, 20)]),
        ("llama", [Tokens((4,) * 150 + (number,)) for number in range(4, 300)]),
    ],
    ids=["eager attention", "a softcap", "a long shared prefix"],
)
def test_attention_weights_and_copied_keys_are_counted(kind, sequences):
    engine = Engine(tiny.network(kind), max_tokens=BUDGET)
    short = [Tokens((number,) * 4) for number in range(4, 4 + BUDGET // 4)]
    assert most_kept(engine, sequences) <= 1.25 * most_kept(engine, short)
