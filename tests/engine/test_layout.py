import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from regraft.core.tokens import Tokens
from regraft.engine.layout import group_by_size, micro_batches, pack, partition

# Three token values, so that beginnings are often shared.
sequence = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(lambda ids: Tokens(tuple(ids)))
batch = st.lists(sequence, min_size=1, max_size=8)


@given(batch, st.booleans())
def test_each_path_spells_its_sequence_at_its_positions(sequences, share):
    row = pack(sequences, share)
    for tokens, path in zip(sequences, row.paths, strict=True):
        assert tuple(row.ids[path]) == tokens.ids
        assert list(row.positions[path]) == list(range(len(tokens)))
    assert list(np.concatenate([span.path[-span.new_tokens :] for span in row.spans])) == list(range(len(row.ids)))


@given(batch)
def test_a_shared_row_holds_each_distinct_prefix_once(sequences):
    prefixes = {tokens.ids[:end] for tokens in sequences for end in range(1, len(tokens) + 1)}
    assert len(pack(sequences, True).ids) == len(prefixes)
    assert len(pack(sequences, False).ids) == sum(map(len, sequences))


def test_equal_ids_in_other_segments_are_not_shared():
    row = pack([Tokens((5, 6, 7), (0, 0, 1)), Tokens((5, 6, 7), (0, 1, 1))], True)
    assert [list(row.segments[path]) for path in row.paths] == [[0, 0, 1], [0, 1, 1]]


@given(st.lists(st.lists(sequence, min_size=1, max_size=3), min_size=1, max_size=8), st.integers(1, 40), st.booleans())
def test_micro_batches_take_each_example_once_within_the_budget(examples, budget, share):
    batches = micro_batches(examples, budget, share)
    assert sorted(index for members in batches for index in members) == list(range(len(examples)))
    for members in batches:
        row = pack([tokens for index in members for tokens in examples[index]], share)
        assert len(members) == 1 or len(row.ids) <= budget


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 99)), min_size=1, max_size=30), st.integers(0, 500))
def test_groups_waste_no_more_than_they_may(shapes, slack):
    groups = group_by_size(shapes, slack)
    assert sorted(index for group in groups for index in group) == list(range(len(shapes)))
    for group in groups:
        sizes = np.array([shapes[index] for index in group])
        assert len(group) * sizes.max(0).prod() <= 1.1 * sizes.prod(1).sum() + slack


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_partition_evens_out_tokens_and_keeps_shared_prefixes_together(ranks):
    pairs = [Tokens((0,) * 50 + (prompt,) * 20 + (side,) * 5) for side in (1, 2) for prompt in range(1, 31)]
    parts = partition(pairs, ranks, prefix_tree=True)
    assert sorted(index for rank in parts for index in rank) == list(range(60))
    assert all({(index + 30) % 60 for index in rank} == set(rank) for rank in parts)
    for share in (True, False):
        sizes = list(map(len, partition(pairs, ranks, share)))
        assert max(sizes) - min(sizes) <= 6


def test_the_samples_of_a_prompt_stay_in_one_micro_batch_if_they_fit():
    samples = [[Tokens((prompt,) * 10 + (sample,) * 10)] for prompt in (1, 2) for sample in range(3, 7)]
    assert micro_batches(samples, 80, True) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert micro_batches(samples, 40, True) == [[0, 1, 2], [3, 4], [5, 6, 7]]
