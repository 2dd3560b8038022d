"""Holds the engine against plain transformers, run one sequence at a time."""

import copy

import numpy as np
import torch

from regraft.core.tokens import Tokens
from regraft.engine.engine import Engine

import tiny
from gradients import assert_same_gradients, gradients_of

LONGEST = 70


def sequences():
    """Longer than any window, with shared beginnings and a repeat; together longer than the position table."""
    a, b, c, d = (np.random.default_rng(n).integers(4, tiny.VOCABULARY, n).tolist() for n in (LONGEST, 40, 61, 3))
    return [Tokens(tuple(ids)) for ids in (a, d, a[:20] + b, c, a[:9], d[:1], a[:20] + b[:7] + d, c)]


def every_state(hidden):
    rows = [hidden.take(path)[:, -1] for path in hidden.paths]
    return torch.stack([torch.nn.functional.pad(row, (0, 0, 0, LONGEST - len(row))) for row in rows])


def one_at_a_time(network, batch):
    rows = [network(input_ids=torch.tensor([s.ids], device=network.device)).last_hidden_state[0] for s in batch]
    return torch.stack([torch.nn.functional.pad(row, (0, 0, 0, LONGEST - len(row))) for row in rows])


def assert_equals_plain(network, path, plain=None, prepare=lambda engine: None, **options):
    plain = plain or copy.deepcopy(network)
    engine = Engine(network, **options)
    assert engine.verdict.path == path, engine.verdict.reason
    prepare(engine)
    found, expected = engine.map(sequences(), every_state), one_at_a_time(plain, sequences())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    weights = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0)).to(expected.device)
    for states in (found, expected):
        (states * weights).mean().backward()
    assert_same_gradients(gradients_of(network), gradients_of(plain))
    return engine
