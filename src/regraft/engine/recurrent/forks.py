"""Runs a recurrent layer over a prefix tree. A shared prefix runs once, and its branches start from its final state."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.engine.devices import to_device
from regraft.engine.layout import Indices, group_by_size

State = dict[tuple[str, int], Tensor]  # A layer's convolution windows and recurrent states, by kind and index.
# From inputs, each [batch, length, ...], and the state before them (empty at the start), to outputs and a new state.
Recurrence = Callable[[Sequence[Tensor], State], tuple[Tensor, State]]

CPU_CALL, ACCELERATOR_CALL = 32, 1024  # The overhead of one more call of a recurrence, in tokens.


class Segment(NamedTuple):
    """Consecutive tokens of a sequence."""

    tokens: Indices  # Where they are in the row.
    parent: int | None  # The segment whose final state this one starts from.
    keeps_state: bool  # Whether its own final state is needed. If so, it cannot be padded.


def call_overhead(device: torch.device) -> int:
    return CPU_CALL if device.type == "cpu" else ACCELERATOR_CALL


def plan_segments(paths: Sequence[Indices], min_saving: float, keep_states: bool) -> tuple[list[Segment], list[int]]:
    """Cut the paths of a prefix tree into segments, parents first. Also returns the last segment of each path.

    A shared run of tokens becomes a segment if that saves `min_saving` tokens. Otherwise each branch repeats it.
    """
    segments: list[Segment] = []
    last_segments = [0] * len(paths)
    # Each item is some paths that are equal up to `start`, where their parent ends, and differ no sooner than `fork`.
    pending: list[tuple[list[int], int, int, int | None]] = [(list(range(len(paths))), 0, 0, None)]
    while pending:
        members, start, fork, parent = pending.pop()
        branches = defaultdict[int, list[int]](list)
        for index in members:
            if len(paths[index]) > fork:
                branches[paths[index][fork]].append(index)
            elif start == fork and parent is not None:
                last_segments[index] = parent
            elif keep_states or len(members) == 1:  # Otherwise a longer path covers its tokens.
                last_segments[index] = len(segments)
                segments.append(Segment(paths[index][start:], parent, keep_states))
        for branch in branches.values():
            shortest = min(len(paths[index]) for index in branch)
            # Paths of a tree never meet again, so the tokens that all of them have are a prefix.
            end = int(np.all([paths[i][:shortest] == paths[branch[0]][:shortest] for i in branch], 0).sum())
            # A single token would take the layer's decoding step, whose kernels have no backward pass.
            if end - start > 1 and (len(branch) - 1) * (end - start) >= min_saving:
                segments.append(Segment(paths[branch[0]][start:end], parent, True))
                pending.append((branch, end, end, len(segments) - 1))
            else:
                pending.append((branch, start, end, parent))
    return segments, last_segments


class ForkPlan:
    """The calls that a recurrence takes for one row: made once for a forward pass, and used by all its layers."""

    def __init__(
        self, paths: Sequence[Indices], device: torch.device, min_saving: float, keep_states: bool = False
    ) -> None:
        """`paths` are distinct, and cover the row. With `keep_states`, `run` gives the state at the end of each."""
        self.segments, self._last_segments = plan_segments(paths, min_saving, keep_states)
        self._keep_states = keep_states
        self._calls = self._group_into_calls(call_overhead(device))
        self._shapes: list[tuple[int, int]] = []
        inputs, outputs, offset = [], np.empty(max(path.max() for path in paths) + 1, np.int64), 0
        for call in self._calls:
            segments = [self.segments[index] for index in call]
            length = max(len(segment.tokens) for segment in segments)
            if not segments[0].keeps_state:
                length = max(length, 2)  # As in `plan_segments`, never a decoding step.
            for segment in segments:
                inputs.append(np.pad(segment.tokens, (0, length - len(segment.tokens)), "edge"))
                outputs[segment.tokens] = offset + np.arange(len(segment.tokens))
                offset += length
            self._shapes.append((len(call), length))
        self._inputs, self._outputs = to_device(np.concatenate(inputs), device), to_device(outputs, device)

    def run(
        self, recurrence: Recurrence, inputs: Sequence[Tensor], initial: Sequence[State] = ()
    ) -> tuple[Tensor, list[State]]:
        """From inputs, each [tokens, ...], to outputs, [tokens, width], and any final states that are kept.

        `initial` has a state for each path to start from. Such paths must share no tokens.
        """
        first_states = dict(zip(self._last_segments, initial, strict=False))
        final_states: dict[int, State] = {}
        sizes, outputs = [count * length for count, length in self._shapes], []
        # One gather and a split, because a gather for each call would make a row-sized gradient for each.
        inputs_by_call = zip(*(tensor.index_select(0, self._inputs).split(sizes) for tensor in inputs), strict=True)
        for call, shape, tensors in zip(self._calls, self._shapes, inputs_by_call, strict=True):
            parents = [(index, self.segments[index].parent) for index in call]
            before = [first_states.get(i, {}) if parent is None else final_states[parent] for i, parent in parents]
            state = {key: torch.stack([each[key] for each in before]) for key in before[0]}
            output, state = recurrence([tensor.unflatten(0, shape) for tensor in tensors], state)
            outputs.append(output.flatten(0, 1))
            if self.segments[call[0]].keeps_state:
                for index, row in zip(call, zip(*state.values(), strict=True), strict=True):
                    final_states[index] = dict(zip(state, row, strict=True))
        ends = [final_states[index] for index in self._last_segments] if self._keep_states else []
        return (torch.cat(outputs) if len(outputs) > 1 else outputs[0]).index_select(0, self._outputs), ends

    def _group_into_calls(self, slack: int) -> list[list[int]]:
        """Segments whose state is kept share a call only at equal depth and length. The others are padded, and last."""
        depths: list[int] = []
        for segment in self.segments:
            depths.append(0 if segment.parent is None else depths[segment.parent] + 1)

        def kind(index: int) -> tuple[bool, int, int]:
            segment = self.segments[index]
            return (False, depths[index], len(segment.tokens)) if segment.keeps_state else (True, depths[index] > 0, 0)

        calls: list[list[int]] = []
        for (is_padded, _, _), group in groupby(sorted(range(len(self.segments)), key=kind), kind):
            members = list(group)
            if is_padded:
                shapes = [(len(self.segments[index].tokens), 1) for index in members]
                calls += [[members[i] for i in similar] for similar in group_by_size(shapes, slack)]
            else:
                calls.append(members)
        return calls
