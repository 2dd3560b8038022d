"""A cohort is one of transformers' caches with its rows. Rows fork, leave and join by being gathered into a new one.

Caches are walked as plain containers of tensors, since not all have `reorder_cache`, and none can be concatenated.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from regraft.engine.devices import to_device


@dataclass(eq=False)
class Cohort:
    """Keys and values are padded on the left, so the distance between two of a row's tokens is as it is alone.

    Whatever else grows is padded on the right: cross-attention's keys and values, and compressed keys.
    """

    cache: Any
    layer_states: list[Tensor | None]  # What a model keeps in its layers, and not in its cache.
    lengths: list[int]
    source_lengths: list[int]  # Zeros in a causal model.
    position_shifts: Sequence[int] = ()  # What a prefill with media found. See `MediaLayout`.

    @property
    def rows(self) -> list["CachedRow"]:
        return [CachedRow(self, index) for index in range(len(self.lengths))]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in _tensors([self.cache, self.layer_states]))


class CachedRow(NamedTuple):
    cohort: Cohort
    number: int


def gather(rows: Sequence[CachedRow], device: torch.device, consume: bool = False) -> Cohort:
    """A cohort of these rows, in this order and as wide as the longest. A row that is named twice is forked.

    It is a copy, unless it may `consume` their cohort and need only move the last rows into the gaps.
    """
    runs = [(cohort, [row.number for row in run]) for cohort, run in groupby(rows, lambda row: row.cohort)]
    cohorts, indices = [cohort for cohort, _ in runs], [to_device(numbers, device) for _, numbers in runs]
    lengths = [row.cohort.lengths[row.number] for row in rows]
    source_lengths = [row.cohort.source_lengths[row.number] for row in rows]
    width, source_width = max(lengths), max(source_lengths)
    gaps = [place for place, row in enumerate(rows) if row.number != place]
    in_place = consume and len(runs) == 1 and all(rows[gap].number >= len(rows) for gap in gaps)

    def select(tensor: Tensor, index: Tensor) -> Tensor:
        if not in_place:
            return tensor.index_select(0, index.to(tensor.device))
        for gap in gaps:
            tensor[gap] = tensor[rows[gap].number]
        return tensor[: len(rows)]

    def join(name: Any, parts: list[Any], is_source: bool) -> Any:
        first, is_source = parts[0], is_source or name == "cross_attention_cache"
        if isinstance(first, Tensor) and first.ndim > 1:
            has_tokens = name in ("keys", "values")
            if has_tokens:
                parts = [part[..., :source_width, :] if is_source else part[..., -width:, :] for part in parts]
            return _concatenate(list(map(select, parts, indices)), pad_left=has_tokens and not is_source)
        if str(name).startswith("cumulative_length") and first and not is_source:
            return first - max(cohorts[0].lengths) + width
        if (children := _children(first)) is None:
            return first.clone() if isinstance(first, Tensor) else first
        siblings: list[Any] = list(map(_children, parts))
        return _with_children(first, {key: join(key, [each[key] for each in siblings], is_source) for key in children})

    cache, layer_states = join("", [[cohort.cache, cohort.layer_states] for cohort in cohorts], False)
    return Cohort(cache, layer_states, lengths, source_lengths)


def _concatenate(tensors: list[Tensor], pad_left: bool) -> Tensor:
    """Join batches, padded with zeros where their other sizes differ."""
    if len(tensors) == 1:
        return tensors[0]
    shape = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *shape)
    for rows, tensor in zip(joined.split(list(map(len, tensors))), tensors, strict=True):
        rows[tuple(slice(-size, None) if pad_left else slice(size) for size in tensor.shape)] = tensor
    return joined


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, dict):
        return node
    return None if isinstance(node, Tensor | PreTrainedConfig | type) else getattr(node, "__dict__", None)


def _with_children(node: Any, children: dict[Any, Any]) -> Any:
    if isinstance(node, list | tuple):
        return type(node)(children.values())
    node = copy.copy(node)
    (node if isinstance(node, dict) else vars(node)).update(children)
    return node


def _tensors(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    for child in (_children(node) or {}).values():
        yield from _tensors(child)
