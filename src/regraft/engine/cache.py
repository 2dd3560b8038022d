"""The keys and values of the rows that are being sampled."""

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.attention import Options, PackedMask, PackedRow, attend_to
from regraft.engine.layout import Row


class Cache:
    """Keys and values of the rows that are still going. Prompts end in one column, so each step fills the next."""

    def __init__(self, lengths: list[int], room: int, device: torch.device) -> None:
        self.device, self.rows = device, len(lengths)
        self.filled, self.columns = max(lengths), max(lengths) + room
        starts = self.filled - torch.tensor(lengths, device=device)
        self.positions = torch.arange(self.columns, device=device) - starts[:, None]  # Negative before a prompt.
        self.layers: dict[nn.Module, list[Tensor]] = {}  # Keys and values: [rows, heads, columns, size].

    def fill(self, module: nn.Module, rows: list[int], paths: list[np.ndarray], key: Tensor, value: Tensor) -> None:
        """key, value: [tokens, heads, size], of a packed row of prompts."""
        if module not in self.layers:
            self.layers[module] = [p.new_zeros(self.rows, p.shape[1], self.columns, p.shape[2]) for p in (key, value)]
        owners = np.repeat(rows, [len(path) for path in paths])
        columns = np.concatenate([np.arange(self.filled - len(path), self.filled) for path in paths])
        for stored, part in zip(self.layers[module], (key, value), strict=True):
            stored[owners, :, columns] = part[np.concatenate(paths)]

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: Options
    ) -> Tensor:
        """One new token for each row. query, key, value and the result: [rows, heads, size]."""
        keys, values = (stored[: self.rows, :, : self.filled] for stored in self.layers[module])
        keys[:, :, -1], values[:, :, -1] = key, value
        if mask.step_bias is None:
            positions = self.positions[: self.rows, None, None, : self.filled]
            allowed = mask.allows(positions[..., -1:], positions.clamp(min=0)) & (positions >= 0)
            mask.step_bias = torch.where(allowed, 0.0, -torch.inf)
        # Heads that share their keys are set side by side as if they were queries, so the cache is not repeated.
        return attend_to(query.unflatten(1, (key.shape[1], -1)), keys, values, mask.step_bias, options).flatten(1, 2)

    @classmethod
    def joined(cls, caches: list["Cache"], room: int) -> "Cache":
        """Their rows in one, with `room` for more tokens, and without the columns that only finished rows used."""
        lengths = [length for own in caches for length in (own.positions[: own.rows, own.filled - 1] + 1).tolist()]
        whole = cls(lengths, room, caches[0].device)
        for module in list(caches[0].layers):
            like = caches[0].layers[module]
            whole.layers[module] = [p.new_zeros(whole.rows, p.shape[1], whole.columns, p.shape[3]) for p in like]
            row = 0
            for own in caches:
                width = min(own.filled, whole.filled)
                for stored, part in zip(whole.layers[module], own.layers.pop(module), strict=True):
                    kept = part[: own.rows, :, own.filled - width : own.filled]
                    stored[row : row + own.rows, :, whole.filled - width : whole.filled] = kept
                row += own.rows
        return whole

    def drop(self, row: int) -> None:
        """The last row takes its place, which moves far less than closing the gap would."""
        self.rows -= 1
        for stored in (self.positions, *(part for parts in self.layers.values() for part in parts)):
            stored[row] = stored[self.rows]


class Prefill(PackedRow):
    def __init__(self, row: Row, cache: Cache, rows: list[int], paths: list[np.ndarray]) -> None:
        super().__init__(row, cache.device)
        self.cache, self.rows, self.paths = cache, rows, paths

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: Options
    ) -> Tensor:
        self.cache.fill(module, self.rows, self.paths, key, value)
        return super().attend(module, query, key, value, mask, options)
