"""The keys and values of the rows that are being sampled, and the two kinds of pass that attend to them."""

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


class Past(NamedTuple):
    """What a row had computed when its turn ended."""

    ids: tuple[int, ...]
    layers: dict[nn.Module, list[Tensor]]  # Keys and values: [tokens, heads, size].


class Cache:
    """A slot for each row that is going, filled from its first column. The slots in use come first."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lengths = device, list[int]()
        self.slots = self.columns = self.reallocations = 0
        self.layers: dict[nn.Module, list[Tensor]] = {}  # Keys and values: [slots, heads, columns, size].

    def reserve(self, lengths: Sequence[int], room: int) -> None:
        """Add rows of these `lengths`, and see that every row can take a token. If it grows, then by `room` tokens."""
        rows, filled = len(self.lengths), max(self.lengths, default=0)
        self.lengths += lengths
        if len(self.lengths) <= self.slots and max(self.lengths) < self.columns:
            return
        self.slots, self.columns = len(self.lengths), max(self.lengths) + room
        self.reallocations += 1
        for parts in self.layers.values():
            for place, old in enumerate(parts):
                parts[place] = old.new_zeros(self.slots, old.shape[1], self.columns, old.shape[3])
                parts[place][:rows, :, :filled] = old[:rows, :, :filled]

    def stores(self, module: nn.Module, key: Tensor, value: Tensor) -> list[Tensor]:
        if module not in self.layers:
            self.layers[module] = [p.new_zeros(self.slots, p.shape[1], self.columns, p.shape[2]) for p in (key, value)]
        return self.layers[module]

    def past(self, slot: int, ids: tuple[int, ...]) -> Past:
        def own(stored: Tensor) -> Tensor:
            return stored[slot, :, : len(ids)].transpose(0, 1).clone()

        return Past(ids, {module: list(map(own, parts)) for module, parts in self.layers.items()})

    def drop(self, slot: int) -> None:
        """The last row takes its place, which moves far less than closing the gap would."""
        last = self.lengths.pop()
        if slot < len(self.lengths):
            self.lengths[slot] = last
            for stored in (part for parts in self.layers.values() for part in parts):
                stored[slot, :, :last] = stored[len(self.lengths), :, :last]


class Decode:
    """A pass that adds one token to each of the first slots. Its shapes depend on no tensor's values."""

    def __init__(self, cache: Cache, positions: Tensor, width: int) -> None:
        """`positions` are the tokens', [rows], and are all below `width`."""
        self.cache, self.device, self.positions, self.width = cache, cache.device, positions, width
        self._slots = torch.arange(len(positions), device=cache.device)

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions
    ) -> Tensor:
        """query, key, value and the result: [rows, heads, size]."""
        keys, values = (stored[: len(query), :, : self.width] for stored in self.cache.layers[module])
        keys[self._slots, :, self.positions], values[self._slots, :, self.positions] = key, value
        if mask.step_bias is None:
            own, columns = self.positions.view(-1, 1, 1, 1), torch.arange(self.width, device=self.device)
            allowed = mask.allows(own, columns.view(1, 1, 1, -1)) & (columns <= own)
            mask.step_bias = torch.where(allowed, 0.0, -torch.inf)
        # Heads that share their keys are set side by side as if they were queries, so the cache is not repeated.
        return dense_attention(query.unflatten(1, (key.shape[1], -1)), keys, values, mask.step_bias, options).flatten(
            1, 2
        )


class Prefill(PackedRow):
    """A pass over the prefix tree of some prompts, less the tokens that their pasts hold. Each fills its `slots`."""

    def __init__(
        self, prompts: Sequence[Tokens], pasts: Sequence[Past | None], cache: Cache, slots: Sequence[slice]
    ) -> None:
        tree = pack(prompts, prefix_tree=True)
        ends = [path[-1] for path in tree.paths]  # Always computed, for their logits.
        is_known, recalled = np.zeros(len(tree.ids), bool), list[Indices]()
        self._recalled: list[tuple[Past, Tensor]] = []
        for prompt, path, past in zip(prompts, tree.paths, pasts, strict=True):
            if past is not None:
                held = path[: common_prefix(past.ids, prompt.ids)]
                columns = np.flatnonzero(~is_known[held] & ~np.isin(held, ends))
                is_known[held[columns]] = True
                recalled.append(held[columns])
                self._recalled.append((past, to_device(columns, cache.device)))
        # The recalled tokens are keys only, and are numbered after those of the row.
        new = np.flatnonzero(~is_known)
        places = np.concatenate([new, *recalled]).argsort()
        spans = [Span(places[path], int((~is_known[path[-own:]]).sum())) for path, own, _ in tree.spans]
        paths = [places[path] for path in tree.paths]
        row = RowLayout(
            tree.ids[new], tree.positions[new], tree.segments[new], paths, [span for span in spans if span.new_tokens]
        )
        super().__init__(row, cache.device)
        self._cache, self._filled = cache, [(own, self._put(path)) for own, path in zip(slots, paths, strict=True)]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions
    ) -> Tensor:
        if self._recalled:
            key, value = (
                torch.cat([part, *(past.layers[module][i].index_select(0, own) for past, own in self._recalled)])
                for i, part in enumerate((key, value))
            )
        for stored, part in zip(self._cache.stores(module, key, value), (key, value), strict=True):
            for slots, path in self._filled:
                stored[slots, :, : len(path)] = part.index_select(0, path).transpose(0, 1)
        return super().attend(module, query, key, value, mask, options)
