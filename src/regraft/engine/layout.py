"""Where each token goes: into which micro-batch, where in the packed row, and into which attention group."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from regraft.core.tokens import Tokens, shared_length

Indices = NDArray[np.int64]
SPLIT_COST = 4  # A token that two ranks both compute counts as this many tokens of uneven load.
WORTH_SHARING = 0.2  # A shorter share of a sequence is not worth padding it to another's length.
NOTHING = Tokens(())


class Span(NamedTuple):
    """The tokens that one sequence adds to a row: the last `new_tokens` of its path."""

    path: Indices  # Where all of the sequence's tokens are in the row, including a shared prefix.
    new_tokens: int
    masked_tail: int = 0  # See `Tokens`.


@dataclass(frozen=True)
class RowLayout:
    """Sequences laid end to end, with each shared prefix present once."""

    ids: Indices  # [tokens]
    positions: Indices  # [tokens]
    segments: Indices  # [tokens]: token type ids.
    paths: list[Indices]  # For each sequence, where its tokens are in the row.
    spans: list[Span]  # In row order; together they cover the row once.


def pack(sequences: Sequence[Tokens], prefix_tree: bool) -> RowLayout:
    """Lay out a row. With `prefix_tree`, it is the sequences' prefix tree in depth-first order."""
    # Once sorted, a sequence's longest common prefix with any earlier one is with the one just before it.
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].key) if prefix_tree else range(len(sequences))
    paths: dict[int, Indices] = {}
    spans: list[Span] = []
    ids: list[int] = []
    segments: list[int] = []
    previous, path = NOTHING, np.empty(0, np.int64)
    for index in order:
        sequence = sequences[index]
        shared = shared_length(previous, sequence) if prefix_tree else 0
        new_tokens = len(sequence) - shared
        path = paths[index] = np.concatenate([path[:shared], np.arange(len(ids), len(ids) + new_tokens)])
        ids += sequence.ids[shared:]
        segments += sequence.segments[shared:] if sequence.segments else [0] * new_tokens
        if new_tokens:
            spans.append(Span(path, new_tokens, sequence.masked_tail))
        previous = sequence
    positions = np.concatenate([np.arange(len(span.path) - span.new_tokens, len(span.path)) for span in spans])
    return RowLayout(np.array(ids), positions, np.array(segments), [paths[i] for i in range(len(paths))], spans)


def distinct_tokens(length: int, shared: int) -> float:
    return length - shared


def micro_batches(
    examples: Sequence[Sequence[Tokens]],
    max_tokens: int,
    prefix_tree: bool,
    shortest_first: bool = False,
    cost: Callable[[int, int], float] = distinct_tokens,
) -> list[list[int]]:
    """Indices of examples, in batches that cost at most `max_tokens`. An example over that is alone in its batch.

    `cost` is a sequence's, from its length and how much of that it shares with an earlier one.
    """

    def cost_after(previous: Tokens, sequence: Tokens) -> float:
        total = cost(len(sequence), shared_length(previous, sequence) if prefix_tree else 0)
        if (source := sequence.source) is not None:
            total += cost(len(source), len(source) if prefix_tree and source == previous.source else 0)
        return total

    if prefix_tree:
        examples = [sorted(example, key=lambda sequence: sequence.key) or [NOTHING] for example in examples]
        order = sorted(range(len(examples)), key=lambda i: examples[i][0].key)
    else:
        sizes = [sum(sequence.size for sequence in example) for example in examples]
        order = sorted(range(len(examples)), key=sizes.__getitem__, reverse=not shortest_first)

    def cost_of(indices: list[int], previous: Tokens = NOTHING) -> float:
        sequences = [sequence for index in indices for sequence in examples[index]]
        return sum(map(cost_after, [previous, *sequences], sequences))

    # A branch that fits in one batch is not cut in two, each of which would compute its prefix.
    branches = [[index] for index in order]
    if prefix_tree:
        branches = [[order[i] for i in branch] for branch in group_by_branch([examples[i][0] for i in order])]
    batches: list[list[int]] = []
    used, previous = 0.0, NOTHING
    for branch in branches:
        for part in [branch] if len(branch) == 1 or cost_of(branch) <= max_tokens else [[index] for index in branch]:
            added = cost_of(part, previous)
            if batches and used + added <= max_tokens:
                batches[-1] += part
                used += added
            else:
                batches.append(part)
                used = cost_of(part)
            previous = examples[part[-1]][-1] if prefix_tree else previous
    return batches


def group_by_branch(sequences: Sequence[Tokens]) -> list[list[int]]:
    """Indices of sequences, in groups that share a source, or a good part of their tokens."""
    branches: list[list[int]] = []
    previous = NOTHING
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].key):
        sequence = sequences[index]
        shares_source = sequence.source is not None and sequence.source == previous.source
        if not (shares_source or shared_length(previous, sequence) > WORTH_SHARING * len(sequence)):
            branches.append([])
        branches[-1].append(index)
        previous = sequence
    return branches


def partition(sequences: Sequence[Tokens], ranks: int, prefix_tree: bool) -> list[list[int]]:
    """Indices of sequences for each rank, balanced by token count. In a prefix tree, a branch stays together."""
    if ranks == 1:
        return [list(range(len(sequences)))]
    if not prefix_tree:
        by_rank: list[list[int]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for index in sorted(range(len(sequences)), key=lambda i: -sequences[i].size):
            rank = loads.index(min(loads))
            loads[rank] += sequences[index].size
            by_rank[rank].append(index)
        return by_rank
    order = sorted(range(len(sequences)), key=lambda i: sequences[i].key)
    overlaps = np.array([0, *(_shared_size(sequences[a], sequences[b]) for a, b in pairwise(order)), 0])
    offsets = np.cumsum([0, *(sequences[i].size - shared for i, shared in zip(order, overlaps, strict=False))])
    # A shared prefix that is split between ranks is computed twice, which costs more than uneven loads do.
    penalty = SPLIT_COST * (overlaps - overlaps[1:-1].min(initial=overlaps.max())).clip(0)
    bounds = sorted(int((np.abs(offsets - offsets[-1] * rank / ranks) + penalty).argmin()) for rank in range(1, ranks))
    return [order[start:end] for start, end in pairwise([0, *bounds, len(order)])]


def _shared_size(first: Tokens, second: Tokens) -> int:
    return shared_length(first, second) + (first.source_length if first.source == second.source else 0)


def group_by_size(
    shapes: Sequence[tuple[int, int]],
    slack: int,
    limit: float = np.inf,
    share: float = 0.1,
    counts: Sequence[int] = (),
    cells: Callable[[int, int], int] = operator.mul,
) -> list[list[int]]:
    """Group the indices of 2D shapes, so that padding a group adds at most `share` of its cells plus `slack`.

    `slack` is the overhead of one more call, in cells. Only a group of one may exceed `limit` cells once padded.
    With `counts`, each shape stands for so many of it. `cells` counts those of one shape.
    """
    groups: list[list[int]] = []
    real_cells = size = height = width = 0
    for index in sorted(range(len(shapes)), key=lambda i: shapes[i], reverse=True):
        (rows, columns), count = shapes[index], counts[index] if counts else 1
        real_cells, size = real_cells + count * cells(rows, columns), size + count
        height, width = max(height, rows), max(width, columns)
        if groups and size * cells(height, width) <= min((1 + share) * real_cells + slack, limit):
            groups[-1].append(index)
        else:
            groups.append([index])
            real_cells, size, height, width = count * cells(rows, columns), count, rows, columns
    return groups
