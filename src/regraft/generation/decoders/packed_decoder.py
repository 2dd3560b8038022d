"""The decoder of the packed path: the engine's attention and recurrent layers, over a cache of our own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.fast_paths import is_plain
from regraft.engine.layout import micro_batches
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.media.splicing import MediaLayout
from regraft.engine.passes import packed_media
from regraft.generation.decoders.cpu_step import CpuStep
from regraft.generation.decoders.cuda_graphs import UNCAPTURABLE, CudaGraphs
from regraft.generation.decoders.decoder import Decoder
from regraft.generation.decoders.kv_cache import DecodeRow, KVCache, PrefillRow, SavedKV
from regraft.generation.sampling import SampleRequest


class PackedDecoder(Decoder[SavedKV]):
    """Its `rows` are in the order of their slots in the cache."""

    def __init__(self, head: LanguageHead) -> None:
        super().__init__(head)
        state_bytes = sum(layer.state_bytes for layer in self.trunk.recurrent_layers)
        self._state_tokens = state_bytes // self.engine.token_costs.kv_cache

    def open(self) -> None:
        super().open()
        if self.trunk.device.type == "cuda" and not (self.engine.world.sharded or is_plain()):
            self._graphs: CudaGraphs | None = CudaGraphs(self.head.network, self._decode, self.cache)

    def close(self) -> None:
        super().close()
        self.cache, self._graphs, self._prefills = KVCache(self.trunk.device), None, count()
        self._cpu_step: CpuStep | None = None

    def _use_kernels(self) -> None:
        super()._use_kernels()
        self._cpu_step = CpuStep(self.head.network, self._decode_row, self.cache)

    def _prefill(self, groups: list[list[SampleRequest]]) -> dict[int, Tensor]:
        """Prefill the prompts as prefix trees, so that shared tokens are computed once."""
        first_slots = np.cumsum([len(self.cache.lengths), *map(len, groups)])
        requests = [request for group in groups for request in group]
        self.cache.reserve([request.length for request in requests], self._growth())
        for group, number in zip(groups, self._prefills, strict=False):
            self.cache.forks += [(number, request.length) for request in group]
        saved = {r.tokens: kv for r in requests if (kv := self._take_saved(r)) is not None}
        prompts, logits = [group[0].tokens for group in groups], dict[int, Tensor]()
        for indices in self._prefill_batches(prompts, saved):
            batch, slots = [prompts[i] for i in indices], [slice(*first_slots[i : i + 2]) for i in indices]
            prefill = PrefillRow(batch, list(map(saved.get, batch)), self.cache, slots, self.trunk.min_fork_saving)
            self._announce_pass(len(prefill.layout.ids))
            ids, positions = to_device(np.stack([prefill.layout.ids, prefill.layout.positions]), self.trunk.device)
            last_tokens = to_device([path[-1] for path in prefill.layout.paths], self.trunk.device)
            media = packed_media(prefill, batch)
            logits |= zip(indices, self._forward(ids, positions, prefill, last_tokens, media), strict=True)
            self._note_position_shifts((groups[i] for i in indices), media.position_shifts if media else [])
        return logits

    def _next_logits(self) -> Tensor:
        cache = self.cache
        cache.reserve([], self._growth())
        ids, positions = [row.sample.ids[-1] for row in self.rows], cache.lengths
        cache.lengths = [length + 1 for length in positions]
        self._announce_pass(len(ids))
        inputs = np.array([ids, positions, self._shifts_of(self.rows)])
        if self._cpu_step:
            return self._cpu_step(inputs)
        if self._graphs and self.head.network not in UNCAPTURABLE:
            return self._graphs(inputs)
        return self._decode(to_device(inputs, cache.device), max(cache.lengths))

    def _is_full(self) -> bool:
        return max(self.cache.lengths) >= self.cache.width

    def _save(self, slot: int, conversation: int) -> None:
        self.saved[conversation] = self.cache.save(slot, self.rows[slot].tokens.ids[:-1])

    def _remove(self, slot: int) -> SampleRequest:
        self.cache.drop(slot)
        return super()._remove(slot)

    def _take_saved(self, request: SampleRequest) -> SavedKV | None:
        """A recurrent state cannot be taken back to an earlier token."""
        kv = super()._take_saved(request)
        if kv is None or not kv.states:
            return kv
        # Some layers can go on only a token at a time, which on a GPU takes longer than a new prefill.
        is_quick = self.trunk.device.type == "cpu" or all(layer.resumes for layer in self.trunk.recurrent_layers)
        return kv if request.continues(kv.ids) and is_quick else None

    def _prefill_batches(self, prompts: list[Tokens], saved: dict[Tokens, SavedKV]) -> Iterator[list[int]]:
        """Indices of prompts for each pass. Those that go on from a recurrent state share nothing, and go apart."""
        for resumes in (False, True):
            members = [i for i, p in enumerate(prompts) if resumes == (p in saved and bool(saved[p].states))]
            examples, budget = [[prompts[i]] for i in members], self.engine.inference_max_tokens
            for batch in micro_batches(examples, budget, not resumes, cost=self.engine.sequence_cost):
                yield [members[i] for i in batch]

    def _growth(self) -> int:
        return max(map(self._reserved_growth, self.rows))

    def _decode(self, inputs: Tensor, width: int) -> Tensor:
        """`inputs` is [3, rows]: each new token's id, its place in the cache, and its position less that place."""
        return self._decode_row(inputs, DecodeRow(self.cache, inputs[1], width))

    def _decode_row(self, inputs: Tensor, row: DecodeRow) -> Tensor:
        ids, places, shifts = inputs
        return self._forward(ids, places + shifts, row, slice(None))

    def _forward(
        self,
        ids: Tensor,
        positions: Tensor,
        row: DecodeRow | PrefillRow,
        reads: Tensor | slice,
        media: MediaLayout | None = None,
    ) -> Tensor:
        """The logits of the tokens at `reads`."""
        return self.head.logits(self._states(ids, positions, row, media)[reads])

    def _states(self, ids: Tensor, positions: Tensor, row: Any, media: MediaLayout | None) -> Tensor:
        call = self.trunk.row_call(row, ids, torch.zeros_like(ids), positions, [])
        return self.trunk.run(replace(call, media=media))[:, 0]
