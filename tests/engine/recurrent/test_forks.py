"""Plans for recurrent layers, against a running sum over each sequence."""

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from regraft.core.tokens import Tokens
from regraft.engine.layout import pack
from regraft.engine.recurrent.forks import ForkPlan

CPU, KEY = torch.device("cpu"), ("recurrent_states", 0)
sequence = st.lists(st.integers(1, 2), min_size=1, max_size=12).map(lambda ids: Tokens(tuple(ids)))
batch = st.lists(sequence, min_size=1, max_size=8, unique=True)


def running_sum(inputs, state):
    sums = inputs[0].cumsum(1) + (state[KEY][:, None] if state else 0)
    return sums, {KEY: sums[:, -1]}


@given(batch, st.sampled_from([1, 5, np.inf]), st.booleans())
def test_each_token_follows_all_of_its_sequence_and_nothing_else(sequences, min_saving, keep_states):
    row = pack(sequences, True)
    paths = row.paths if keep_states else [span.path for span in row.spans]
    values = torch.randint(1000, (len(row.ids), 1), generator=torch.Generator().manual_seed(0))
    output, states = ForkPlan(paths, CPU, min_saving, keep_states).run(running_sum, [values])
    for path in row.paths:
        assert torch.equal(output[path], values[path].cumsum(0))
    assert [int(state[KEY]) for state in states] == [int(values[path].sum()) for path in paths if keep_states]


def calls_for(sequences, min_saving):
    row, shapes = pack(sequences, True), []

    def recorded(inputs, state):
        shapes.append(tuple(inputs[0].shape[:2]))
        return running_sum(inputs, state)

    ForkPlan([span.path for span in row.spans], CPU, min_saving).run(recorded, [torch.ones(len(row.ids), 1)])
    return shapes


def test_a_state_forks_only_where_that_saves_enough_tokens():
    # Two of the samples begin with the same three tokens, which is not worth a call.
    samples = [Tokens((1,) * 50 + (first,) * 3 + (last,) * 7) for first, last in ((2, 2), (2, 3), (4, 4))]
    assert calls_for(samples, 32) == [(1, 50), (3, 10)]
    assert calls_for(samples, np.inf) == [(3, 60)]


def test_no_call_that_may_need_a_gradient_is_a_decoding_step():
    assert calls_for([Tokens((1,) * 50 + (last,)) for last in (2, 3)], 1) == [(1, 50), (2, 2)]
