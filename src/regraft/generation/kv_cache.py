"""The KV cache of the running batch, and the attention of a prefill and of a decoding step over it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from regraft.core.tokens import Tokens, common_prefix
from regraft.engine.attention import PackedMask, PackedRow, dense_attention
from regraft.engine.devices import to_device
from regraft.engine.eager_attention import AttentionOptions
from regraft.engine.layout import Indices, RowLayout, Span, pack


class SavedKV(NamedTuple):
    """A row's KV cache, kept from the end of one turn for the next."""

    ids: tuple[int, ...]
    layers: dict[nn.Module, list[Tensor]]  # Keys and values: [tokens, heads, size].


class KVCache:
    """A slot for each running row, filled from position 0. The slots in use come first."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lengths = device, list[int]()
        self.slots = self.width = self.reallocations = 0
        self.layers: dict[nn.Module, list[Tensor]] = {}  # Keys and values: [slots, heads, width, size].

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

    def buffers(self, module: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        """A layer's keys and values, which are allocated at its first pass."""
        if module not in self.layers:
            self.layers[module] = [t.new_zeros(self.slots, t.shape[1], self.width, t.shape[2]) for t in (key, value)]
        return self.layers[module]

    def save(self, slot: int, ids: tuple[int, ...]) -> SavedKV:
        def copy_slot(buffer: Tensor) -> Tensor:
            return buffer[slot, :, : len(ids)].transpose(0, 1).clone()

        return SavedKV(ids, {module: list(map(copy_slot, buffers)) for module, buffers in self.layers.items()})

    def drop(self, slot: int) -> None:
        """Free a slot by moving the last row into it, which copies far less than closing the gap would."""
        length = self.lengths.pop()
        if slot < len(self.lengths):
            self.lengths[slot] = length
            for buffer in (buffer for buffers in self.layers.values() for buffer in buffers):
                buffer[slot, :, :length] = buffer[len(self.lengths), :, :length]


class DecodeAttention:
    """Adds one token to each of the first slots. No shape depends on a tensor's values, so it can be a CUDA graph."""

    def __init__(self, cache: KVCache, positions: Tensor, width: int) -> None:
        """`positions` are the new tokens', [rows], and are all below `width`."""
        self.cache, self.device, self.positions, self.width = cache, cache.device, positions, width
        self._slots = torch.arange(len(positions), device=cache.device)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions
    ) -> Tensor:
        """Cache the new tokens and attend over the cache. query, key, value and the result: [rows, heads, size]."""
        keys, values = (buffer[: len(query), :, : self.width] for buffer in self.cache.layers[module])
        keys[self._slots, :, self.positions], values[self._slots, :, self.positions] = key, value
        if mask.step_bias is None:
            query_positions = self.positions.view(-1, 1, 1, 1)
            key_positions = torch.arange(self.width, device=self.device).view(1, 1, 1, -1)
            allowed = mask.allows(query_positions, key_positions) & (key_positions <= query_positions)
            mask.step_bias = torch.where(allowed, 0.0, -torch.inf)
        # The heads that share a KV head are treated as its queries, so the cache need not be repeated for them.
        grouped_query = query.unflatten(1, (key.shape[1], -1))
        return dense_attention(grouped_query, keys, values, mask.step_bias, options).flatten(1, 2)


class PrefillAttention(PackedRow):
    """Runs the prefix tree of some prompts, less the tokens that were `saved`, and fills each prompt's `slots`."""

    def __init__(
        self, prompts: Sequence[Tokens], saved: Sequence[SavedKV | None], cache: KVCache, slots: Sequence[slice]
    ) -> None:
        tree = pack(prompts, prefix_tree=True)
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
        super().__init__(row, cache.device)
        self._cache, self._slots_and_paths = cache, list(zip(slots, map(self._put, paths), strict=True))

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions
    ) -> Tensor:
        if self._reused:
            key = torch.cat([key, *(kv.layers[module][0].index_select(0, at) for kv, at in self._reused)])
            value = torch.cat([value, *(kv.layers[module][1].index_select(0, at) for kv, at in self._reused)])
        for buffer, states in zip(self._cache.buffers(module, key, value), (key, value), strict=True):
            for slots, path in self._slots_and_paths:
                buffer[slots, :, : len(path)] = states.index_select(0, path).transpose(0, 1)
        return super().attend(module, query, key, value, mask, options)
