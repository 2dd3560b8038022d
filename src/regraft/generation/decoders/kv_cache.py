"""The KV cache and recurrent states of the running batch, and how a prefill and a decoding step use them.

Layers are known by the order of their calls in a pass, since a looped model calls one module several times.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from regraft.core.tokens import Tokens, common_prefix
from regraft.engine.attention import PackedMask, PackedRow, dense_attention
from regraft.engine.devices import to_device
from regraft.engine.eager_attention import AttentionOptions
from regraft.engine.layout import Indices, RowLayout, Span, pack
from regraft.engine.recurrent.forks import ForkPlan, Recurrence, State


class SavedKV(NamedTuple):
    """A row's KV cache and recurrent states, kept from the end of one turn for the next."""

    ids: tuple[int, ...]
    layers: dict[int, list[Tensor]]  # Keys and values: [tokens, heads, size].
    states: dict[int, State]  # After all of `ids`. Unlike keys and values, they cannot be cut short.


class KVCache:
    """A slot for each running row, filled from position 0. The slots in use come first."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lengths = device, list[int]()
        self.forks: list[tuple[int, int]] = []  # For each slot, its prompt: a number, and a length.
        self.slots = self.width = self.reallocations = 0
        self.layers: dict[int, list[Tensor]] = {}  # Keys and values: [slots, heads, width, size].
        self.shared_layers: dict[int, int] = {}  # The layers that attend to an earlier one's keys and values.
        self.states: dict[int, State] = {}  # Of the recurrent layers: [slots, ...].

    @property
    def state_buffers(self) -> list[Tensor]:
        return [buffer for state in self.states.values() for buffer in state.values()]

    def snapshot_states(self) -> Callable[[], None]:
        """A function that puts the recurrent states back as they are now, for a step that is to run again."""
        copies = [buffer.clone() for buffer in self.state_buffers]

        def rewind() -> None:
            for buffer, copy in zip(self.state_buffers, copies, strict=True):
                buffer.copy_(copy)

        return rewind

    def shared_prompts(self) -> Indices:
        """[rows, 2]: for each row, the first slot that has its prompt, and that prompt's length."""
        first_slots: dict[tuple[int, int], int] = {}
        return np.array([(first_slots.setdefault(fork, slot), fork[1]) for slot, fork in enumerate(self.forks)])

    def reserve(self, lengths: Sequence[int], growth: int) -> None:
        """Add rows of these `lengths`. If any row then lacks room for a token, make room for `growth` more."""
        rows, filled = len(self.lengths), max(self.lengths, default=0)
        self.lengths += lengths
        if len(self.lengths) <= self.slots and max(self.lengths) < self.width:
            return
        self.slots, self.width = len(self.lengths), max(self.lengths) + growth
        self.reallocations += 1
        for buffers in self.layers.values():
            for index, old in enumerate(buffers):
                buffers[index] = old.new_zeros(self.slots, old.shape[1], self.width, old.shape[3])
                buffers[index][:rows, :, :filled] = old[:rows, :, :filled]
        for state in self.states.values():
            for kind, old in state.items():
                state[kind] = torch.cat([old[:rows], old.new_zeros(self.slots - rows, *old.shape[1:])])

    def buffers(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, which are allocated at its first pass."""
        if layer not in self.layers:
            self.layers[layer] = [t.new_zeros(self.slots, t.shape[1], self.width, t.shape[2]) for t in (key, value)]
        return self.layers[layer]

    def write_state(self, layer: int, slots: slice, state: State) -> None:
        """Fork one row's recurrent state into all of `slots`."""
        if layer not in self.states:
            self.states[layer] = {kind: tensor.new_zeros(self.slots, *tensor.shape) for kind, tensor in state.items()}
        for kind, tensor in state.items():
            self.states[layer][kind][slots] = tensor

    def save(self, slot: int, ids: tuple[int, ...]) -> SavedKV:
        def copy_slot(buffer: Tensor) -> Tensor:
            return buffer[slot, :, : len(ids)].transpose(0, 1).clone()

        layers = {layer: list(map(copy_slot, buffers)) for layer, buffers in self.layers.items()}
        states = {layer: {kind: t[slot].clone() for kind, t in state.items()} for layer, state in self.states.items()}
        return SavedKV(ids, layers, states)

    def drop(self, slot: int) -> None:
        """Free a slot by moving the last row into it, which copies far less than closing the gap would."""
        length, fork = self.lengths.pop(), self.forks.pop()
        if slot < len(self.lengths):
            self.lengths[slot], self.forks[slot] = length, fork
            for buffer in (buffer for buffers in self.layers.values() for buffer in buffers):
                buffer[slot, :, :length] = buffer[len(self.lengths), :, :length]
            for buffer in self.state_buffers:
                buffer[slot] = buffer[len(self.lengths)]


class DecodeRow:
    """Adds one token to each of the first slots. No shape depends on a tensor's values, so it can be a CUDA graph."""

    visible = None

    def __init__(self, cache: KVCache, positions: Tensor, width: int) -> None:
        """`positions` are the new tokens', [rows], and are all below `width`."""
        self.cache, self.device, self.positions, self.longest = cache, cache.device, positions, width
        self._slots = torch.arange(len(positions), device=cache.device)
        self._attention_layers, self._recurrent_layers = count(), count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions) -> Tensor:
        """Cache the new tokens and attend over the cache. query, key, value and the result: [rows, heads, size]."""
        buffers, is_own = self._next_layer()
        keys, values = (buffer[: len(query), :, : self.longest] for buffer in buffers)
        if is_own:
            keys[self._slots, :, self.positions], values[self._slots, :, self.positions] = key, value
        # The heads that share a KV head are treated as its queries, so the cache need not be repeated for them.
        grouped_query = query.unflatten(1, (key.shape[1], -1))
        if options.sinks is not None:
            options = options._replace(sinks=options.sinks.view(key.shape[1], -1, 1))
        return dense_attention(grouped_query, keys, values, self._bias(mask), options).flatten(1, 2)

    def recur(self, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        """Advance each row's state by its token. Each input and the result: [rows, ...]."""
        buffers = self.cache.states[next(self._recurrent_layers)]
        before = {kind: buffer[: len(self.positions)] for kind, buffer in buffers.items()}
        output, after = recurrence([tensor[:, None] for tensor in inputs], before)
        for kind, state in after.items():
            if state is not before[kind]:  # Some kernels update it in place.
                before[kind].copy_(state)
        return output[:, 0]

    def _next_layer(self) -> tuple[list[Tensor], bool]:
        """The next attention layer's keys and values, and whether they are its own and not an earlier layer's."""
        layer, shared = next(self._attention_layers), self.cache.shared_layers
        return self.cache.layers[shared.get(layer, layer)], layer not in shared

    def _bias(self, mask: PackedMask) -> Tensor:
        """[rows, 1, 1, width]"""
        if mask.step_bias is None:
            query_positions = self.positions.view(-1, 1, 1, 1)
            key_positions = torch.arange(self.longest, device=self.device).view(1, 1, 1, -1)
            allowed = mask.allows(query_positions, key_positions) & (key_positions <= query_positions)
            mask.step_bias = torch.where(allowed, 0.0, -torch.inf)
        return mask.step_bias


class PrefillRow(PackedRow):
    """Runs the prefix tree of some prompts, less the tokens that were `saved`, and fills each prompt's `slots`.

    With recurrent layers, either no prompt has anything saved, or each goes on from all that it has.
    """

    def __init__(
        self,
        prompts: Sequence[Tokens],
        saved: Sequence[SavedKV | None],
        cache: KVCache,
        slots: Sequence[slice],
        min_fork_saving: float,
    ) -> None:
        self._saved_states = [kv.states for kv in saved if kv is not None and kv.states]
        tree = pack(prompts, prefix_tree=not self._saved_states)
        last_nodes = [path[-1] for path in tree.paths]  # These are always computed, for their logits.
        is_reused, reused_nodes = np.zeros(len(tree.ids), bool), list[Indices]()
        self._reused: list[tuple[SavedKV, Tensor]] = []  # With the positions to take from each.
        for prompt, path, kv in zip(prompts, tree.paths, saved, strict=True):
            if kv is not None:
                nodes = path[: common_prefix(kv.ids, prompt.ids)]
                positions = np.flatnonzero(~is_reused[nodes] & ~np.isin(nodes, last_nodes))
                is_reused[nodes[positions]] = True
                reused_nodes.append(nodes[positions])
                self._reused.append((kv, to_device(positions, cache.device)))
        # Reused tokens are keys only, and are numbered after the tokens that are computed.
        computed = np.flatnonzero(~is_reused)
        renumbered = np.concatenate([computed, *reused_nodes]).argsort()
        spans = [Span(renumbered[path], int((~is_reused[path[-length:]]).sum())) for path, length, _ in tree.spans]
        spans, paths = [span for span in spans if span.new_tokens], [renumbered[path] for path in tree.paths]
        row = RowLayout(tree.ids[computed], tree.positions[computed], tree.segments[computed], paths, spans)
        super().__init__(row, cache.device, min_fork_saving)
        self.has_media = bool((tree.ids < 0).any())  # Among the saved tokens too.
        self._cache, self._slots, self._paths = cache, slots, list(map(self._put, paths))
        self._attention_layers, self._recurrent_layers = count(), count()
        self._keys_by_values: dict[int, tuple[int, Tensor, Tensor]] = {}  # Each layer's, by the values' address.

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions) -> Tensor:
        layer = next(self._attention_layers)
        owner, owners_key, _ = self._keys_by_values.setdefault(value.data_ptr(), (layer, key, value))
        if owner != layer and layer not in self._cache.layers and torch.equal(key, owners_key):
            self._cache.shared_layers[layer] = owner
        owner = self._cache.shared_layers.get(layer, layer)
        if self._reused:
            key = torch.cat([key, *(kv.layers[owner][0].index_select(0, at) for kv, at in self._reused)])
            value = torch.cat([value, *(kv.layers[owner][1].index_select(0, at) for kv, at in self._reused)])
        if owner == layer:
            for buffer, states in zip(self._cache.buffers(layer, key, value), (key, value), strict=True):
                for slots, path in zip(self._slots, self._paths, strict=True):
                    buffer[slots, :, : len(path)] = states.index_select(0, path).transpose(0, 1)
        return super().attend(query, key, value, mask, options)

    def recur(self, recurrence: Recurrence, inputs: Sequence[Tensor]) -> Tensor:
        layer = next(self._recurrent_layers)
        if layer == 0:
            computed = [path[path < len(self.layout.ids)] for path in self.layout.paths]
            self._forks = ForkPlan(computed, self.device, self.min_fork_saving, keep_states=True)
        output, states = self._forks.run(recurrence, inputs, [saved[layer] for saved in self._saved_states])
        for slots, state in zip(self._slots, states, strict=True):
            self._cache.write_state(layer, slots, state)
        return output
