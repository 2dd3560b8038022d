"""The decoder of every model off the packed path: the model's own forward, over its own caches."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from regraft.core.media import has_media
from regraft.core.tokens import Tokens
from regraft.engine.devices import to_device
from regraft.engine.engine import Engine
from regraft.generation.decoders.cache_trial import CacheSupport, try_cache
from regraft.generation.decoders.cached_model import CachedModel
from regraft.generation.decoders.cohorts import CachedRow, Cohort, gather
from regraft.generation.decoders.decoder import Decoder, group_by_prompt
from regraft.generation.sampling import SampleRequest

_SUPPORT = WeakKeyDictionary[Engine, CacheSupport]()  # Each model is tried once.

T = TypeVar("T")
Pass = tuple[list[int], Tensor, list[CachedRow]]  # Indices of prompts, their last states, and their caches.


class SavedRow(NamedTuple):
    ids: tuple[int, ...]
    row: CachedRow


class CohortDecoder(Decoder[SavedRow]):
    """At each step, the rows that may share a pass are gathered into one cohort, unless they are one already."""

    def open(self) -> None:
        super().open()
        if self.engine not in _SUPPORT:
            with torch.random.fork_rng([]):  # A resumed run makes the trial at another step than the first did.
                _SUPPORT[self.engine] = try_cache(self.engine)
        self.support = _SUPPORT[self.engine]
        self._state_tokens = self.support.state_bytes // self.engine.token_costs.kv_cache
        # Llama 4 scales attention by a token's place in the cache, from a length on that no short trial reaches.
        config = self.trunk.config
        self._padding_limit = config.floor_scale if getattr(config, "attn_temperature_tuning", False) else np.inf

    def close(self) -> None:
        super().close()
        self.cached: dict[SampleRequest, CachedRow] = {}

    @property
    def capacity(self) -> int:
        return super().capacity // 2  # A cohort is there twice while it is gathered.

    def _prefill(self, groups: list[list[SampleRequest]]) -> dict[int, Tensor]:
        prompts, logits = [group[0].tokens for group in groups], dict[int, Tensor]()
        if (model := self.support.model) is None:
            return self._recompute(prompts)
        saved = {i: s for i, group in enumerate(groups) for request in group if (s := self._take_saved(request))}
        fresh = [i for i in range(len(prompts)) if i not in saved]
        for indices, states, rows in (*self._resume(model, prompts, saved), *self._begin(model, prompts, fresh)):
            logits |= zip(indices, self.head.logits(states), strict=True)
            self.cached |= {request: row for i, row in zip(indices, rows, strict=True) for request in groups[i]}
            self._note_position_shifts((groups[i] for i in indices), rows[0].cohort.position_shifts)
        return logits

    def _next_logits(self) -> Tensor:
        if (model := self.support.model) is None:
            groups = group_by_prompt(self.rows)
            logits = self._recompute([group[0].tokens for group in groups])
            self.rows[:] = [request for group in groups for request in group]
            return torch.stack([logits[i] for i, group in enumerate(groups) for _ in group])
        groups, states = _split(self.rows, lambda row: self._cohort_key(row.length, self.support.merges)), []
        for group, cohort in zip(groups, self._regroup(groups), strict=True):
            self._announce_pass(len(group))
            states.append(model.extend(cohort, [request.sample.ids[-1:] for request in group], self._shifts_of(group)))
        self.rows[:] = [request for group in groups for request in group]
        return self.head.logits(torch.cat(states))

    def _is_full(self) -> bool:
        return len(self.rows) * (max(row.size for row in self.rows) + self._state_tokens) > self.capacity

    def _save(self, slot: int, conversation: int) -> None:
        request = self.rows[slot]
        if self.support.resumes and request.prompt.source is None:  # An encoder-decoder's next turn has a new source.
            [row] = gather([self.cached[request]], self.trunk.device).rows
            self.saved[conversation] = SavedRow(request.tokens.ids[:-1], row)

    def _remove(self, slot: int) -> SampleRequest:
        self.cached.pop(self.rows[slot], None)
        return super()._remove(slot)

    def _take_saved(self, request: SampleRequest) -> SavedRow | None:
        saved = super()._take_saved(request)
        return saved if saved and request.continues(saved.ids) and not has_media(request.prompt.ids) else None

    def _regroup(self, groups: list[list[SampleRequest]]) -> list[Cohort]:
        """Give each group a cohort of just its rows, which no other request reads."""
        readers = Counter(row.cohort for row in self.cached.values())
        for group in groups:
            rows = [self.cached[request] for request in group]
            is_private = readers[rows[0].cohort] == len(rows)
            if not (is_private and rows == rows[0].cohort.rows):
                self.cached |= zip(group, gather(rows, self.trunk.device, consume=is_private).rows, strict=True)
        return [self.cached[group[0]].cohort for group in groups]

    def _begin(self, model: CachedModel, prompts: list[Tokens], members: list[int]) -> Iterator[Pass]:
        for indices in self._calls(prompts, members, self.support.pads):
            states, cohort = model.prefill([prompts[i] for i in indices], self._announce_pass)
            yield indices, states, cohort.rows

    def _resume(self, model: CachedModel, prompts: list[Tokens], saved: dict[int, SavedRow]) -> Iterator[Pass]:
        """Later turns share a pass only if they add as many tokens, since padding within a row would move windows."""
        new_ids = {i: prompts[i].ids[len(saved[i].ids) :] for i in saved}
        for alike in _split(saved, lambda i: (len(new_ids[i]), self._cohort_key(len(prompts[i]), self.support.merges))):
            count = len(new_ids[alike[0]])
            batch_size = max(1, self.engine.inference_max_tokens // count)
            for indices in (alike[start : start + batch_size] for start in range(0, len(alike), batch_size)):
                cohort = gather([saved.pop(i).row for i in indices], self.trunk.device)
                self._announce_pass(len(indices) * count)
                yield indices, model.extend(cohort, [new_ids[i] for i in indices]), cohort.rows

    def _recompute(self, sequences: Sequence[Tokens]) -> dict[int, Tensor]:
        """The logits after each sequence, with no cache."""
        logits: dict[int, Tensor] = {}
        for indices in self._calls(sequences, range(len(sequences)), self.engine.verdict.pads):
            call = self.engine.forward_call([sequences[i] for i in indices])
            self._announce_pass(call.size)
            states = self.trunk.run(call)[to_device([path[-1] for path in call.paths], self.trunk.device), 0]
            logits |= zip(indices, self.head.logits(states), strict=True)
        return logits

    def _calls(self, sequences: Sequence[Tokens], members: Iterable[int], may_pad: bool) -> Iterator[list[int]]:
        """Those of the `members` that each pass takes, the longest first."""

        def key(index: int) -> Hashable:
            source_key = None if self.engine.verdict.pads else sequences[index].source_length
            return source_key, self._cohort_key(len(sequences[index]), may_pad)

        for alike in _split(members, key):
            for call in self.engine.split_into_calls([sequences[i] for i in alike]):
                yield sorted((alike[i] for i in call), key=lambda i: -len(sequences[i]))

    def _cohort_key(self, length: int, may_pad: bool) -> Hashable:
        """A key that rows must share to be in one pass."""
        if self.support.model and not self.support.batches:
            return object()
        return None if may_pad and length < self._padding_limit else length


def _split(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())
