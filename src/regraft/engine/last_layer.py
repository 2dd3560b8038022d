"""Runs the last transformer layer only for the tokens whose states are read.

The others are needed there only as keys and values. So the layer runs on the whole row up to its attention, and then
again on the tokens that are read, which attend to those keys and values. No code of the model is copied.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from regraft.engine.attention import PackedMask, PackedRow, grouped_attention
from regraft.engine.devices import to_device
from regraft.engine.eager_attention import AttentionOptions
from regraft.engine.layout import Indices
from regraft.engine.patching import current_layout


class _ReachedAttention(Exception):
    """Ends the layer's first run."""


class _ReadRow(PackedRow):
    """A row whose queries are only its `reads`. The first `attend` only keeps the keys and values."""

    def __init__(self, row: PackedRow, reads: Indices) -> None:
        super().__init__(row.layout, row.device)
        self._reads, self._keys_and_values = reads, list[Tensor]()

    @property
    def queries(self) -> Indices:
        return self._reads

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: AttentionOptions) -> Tensor:
        if not self._keys_and_values:
            self._keys_and_values += key, value
            raise _ReachedAttention
        value = self._keys_and_values.pop()
        return grouped_attention(query, self._keys_and_values.pop(), value, mask, options)


class LastLayer(nn.Module):
    """A mixin. Where the running row has `reads`, the states of its other tokens come out as zeros."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        row = current_layout()
        if getattr(row, "reads", None) is None:
            return super().forward(*args, **kwargs)
        read_row, tokens, reads = _ReadRow(row, row.reads), len(row.layout.ids), to_device(row.reads, row.device)

        def with_read_row(value: Any) -> Any:
            return replace(value, row=read_row) if isinstance(value, PackedMask) else value

        def at_reads(value: Any) -> Any:
            return value.index_select(1, reads) if _has_tokens(value, tokens) else value

        def in_whole_row(value: Any) -> Any:
            if not _has_tokens(value, len(reads)):
                return value
            return value.new_zeros(1, tokens, *value.shape[2:]).index_copy(1, reads, value)

        args, kwargs = _map(with_read_row, (args, kwargs))
        try:
            return super().forward(*args, **kwargs)  # It has no attention.
        except _ReachedAttention:
            args, kwargs = _map(at_reads, (args, kwargs))
        return _map(in_whole_row, super().forward(*args, **kwargs))


def _has_tokens(value: Any, tokens: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, tokens)


def _map(change: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_map(change, item) for item in value)
    return {name: _map(change, item) for name, item in value.items()} if type(value) is dict else change(value)
