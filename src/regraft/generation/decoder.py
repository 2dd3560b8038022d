"""A running batch on the packed path: rows join it by a prefill, get a token at each step, and leave when done."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.engine.cpu.linear import can_prepack, prepacked_linear, streaming_weights
from regraft.engine.devices import free_memory, to_device
from regraft.engine.fast_paths import is_plain
from regraft.engine.layout import micro_batches
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.parallel.sharding import unsharded
from regraft.generation.cuda_graphs import UNCAPTURABLE, CudaGraphs
from regraft.generation.fused_linear import count_weights, fusable_layers, fused_layers, half_precision_linear
from regraft.generation.kv_cache import DecodeRow, KVCache, PrefillRow, SavedKV
from regraft.generation.sampling import SampleRequest, sample_tokens

CACHED_PER_TRAINED = 16  # A cached token takes far less memory than a trained one, so the token budget is multiplied.
CACHE_GROWTH = 256  # The KV cache grows by this many tokens at a time, since most samples end long before their limit.
MIN_STEPS_TO_FUSE, BATCH_SIZES_TO_FUSE = 16, range(4, 129)
FOLDED_SHARE = 0.4  # The share of the free memory that a half-precision copy of the weights may take.


class Decoder:
    """Decodes the running batch. The weights must not change between `open` and `close`."""

    def __init__(self, head: LanguageHead) -> None:
        self.head, self.engine, self.trunk = head, head.engine, head.engine.trunk
        self.needs_lockstep = False  # Whether each pass fetches weights from the other processes.
        # A row's recurrent states take as much memory as this many tokens of the KV cache.
        state_bytes = sum(layer.state_bytes for layer in self.trunk.recurrent_layers)
        self._state_tokens = state_bytes // self.engine.token_costs.kv_cache
        self._resources = ExitStack()
        self.close()

    @torch.no_grad()
    def open(self) -> None:
        world = self.engine.world
        self.needs_lockstep = world.fsdp and not self._resources.enter_context(unsharded(self.trunk.network, world))
        if self.trunk.device.type == "cuda" and not (world.sharded or is_plain()):
            self._graphs: CudaGraphs | None = CudaGraphs(self.head.network, self._decode, self.cache)

    def close(self) -> None:
        self._resources.close()
        self.cache, self._graphs, self._has_tried_fusing = KVCache(self.trunk.device), None, False
        self.rows: list[SampleRequest] = []  # In the order of their slots in the cache.
        self.preempted: deque[SampleRequest] = deque()  # They left the batch unfinished, and must be prefilled again.
        self.saved: dict[int, SavedKV] = {}  # For the conversations that are between turns.
        self._logits: list[Tensor] = []  # Concatenated, [rows, vocabulary]: for each row's next token.

    @property
    def capacity(self) -> int:
        """The tokens that the KV cache may hold. The saved KV caches may hold as many again."""
        return self.engine.budgets.kv_cache if self.engine.budgets else self.engine.max_tokens * CACHED_PER_TRAINED

    def can_decode(self, request: SampleRequest) -> bool:
        """Whether we can decode it: not once LongRoPE changes frequencies, nor in lockstep if that might happen."""
        new_tokens = request.max_new_tokens if self.needs_lockstep else len(request.sample.ids)
        switch = min(self.trunk.rotary_switches, default=np.inf)
        return self.engine.verdict.path == "packed" and len(request.prompt) + new_tokens <= switch

    def reserved_length(self, request: SampleRequest) -> int:
        """The cache width that a row is counted for: its length and one more growth, not all that it may ever write."""
        new_tokens = min(request.max_new_tokens, len(request.sample.ids) + CACHE_GROWTH)
        return len(request.prompt) + new_tokens + self._state_tokens

    def add(self, requests: list[SampleRequest]) -> None:
        """Prefill the requests as prefix trees, so that shared tokens are computed once."""
        if not requests:
            return
        groups, device = group_by_prompt(requests), self.trunk.device
        first_slots = np.cumsum([len(self.rows), *map(len, groups)])
        requests = [request for group in groups for request in group]
        self.rows += requests
        self.cache.reserve([len(request.tokens) for request in requests], self._growth())
        saved = {r.tokens: kv for r in requests if (kv := self._take_saved(r)) is not None}
        prompts, logits = [group[0].tokens for group in groups], dict[int, Tensor]()
        for indices in self._prefill_batches(prompts, saved):
            batch, slots = [prompts[i] for i in indices], [slice(*first_slots[i : i + 2]) for i in indices]
            prefill = PrefillRow(batch, list(map(saved.get, batch)), self.cache, slots, self.trunk.min_fork_saving)
            self._announce_pass(len(prefill.layout.ids))
            ids, positions = to_device(np.stack([prefill.layout.ids, prefill.layout.positions]), device)
            states = self._forward(ids, positions, prefill)
            last_tokens = to_device([path[-1] for path in prefill.layout.paths], states.device)
            logits |= zip(indices, self.head.logits(states[last_tokens]), strict=True)
        self._logits.append(torch.stack([logits[i] for i, group in enumerate(groups) for _ in group]))
        is_long = max(row.max_new_tokens for row in self.rows) >= MIN_STEPS_TO_FUSE
        if not self._has_tried_fusing and is_long and (self.trunk.autocast or len(self.rows) in BATCH_SIZES_TO_FUSE):
            self._fuse_layers()

    def step(self) -> None:
        """Sample a token for each row, drop the rows that are done, and compute the others' next logits."""
        rows, cache = self.rows, self.cache
        sample_tokens(rows, torch.cat(self._logits) if len(self._logits) > 1 else self._logits[0])
        self._logits = []
        for slot in reversed(range(len(rows))):
            if (row := rows[slot]).is_done:
                saved_tokens = sum(len(kv.ids) + self._state_tokens for kv in self.saved.values())
                if row.conversation is not None and saved_tokens < self.capacity:
                    self.saved[row.conversation] = cache.save(slot, row.tokens.ids[:-1])
                self._remove(slot)
            elif not self.can_decode(row):
                self.preempted.append(self._remove(slot))
        if not rows:
            return
        if max(cache.lengths) >= cache.width:
            # The cache is about to grow. If it would pass its capacity, preempt the rows that are cheapest to redo.
            while len(rows) > 1 and len(rows) * max(map(self.reserved_length, rows)) > self.capacity:
                self.preempted.appendleft(self._remove(cache.lengths.index(min(cache.lengths))))
        cache.reserve([], self._growth())
        ids, positions = [row.sample.ids[-1] for row in rows], cache.lengths
        cache.lengths = [length + 1 for length in positions]
        self._announce_pass(len(rows))
        if self._graphs and self.head.network not in UNCAPTURABLE:
            self._logits = [self._graphs(ids, positions)]
        else:
            inputs = to_device([ids, positions], cache.device)
            self._logits = [self._decode(inputs[0], inputs[1], max(cache.lengths))]

    def wait_for_other_processes(self) -> None:
        """Make dummy passes until all processes finish, since in lockstep each pass needs every process."""
        while self.needs_lockstep and any(self.engine.world.all_gather(False)):
            self._dummy_pass(0)

    def _take_saved(self, request: SampleRequest) -> SavedKV | None:
        """What the last turn left, if it is of use. A recurrent state cannot be taken back to an earlier token."""
        kv = None if request.conversation is None else self.saved.pop(request.conversation, None)
        if kv is None or not kv.states:
            return kv
        continues = request.tokens.ids[:-1][: len(kv.ids)] == kv.ids
        return kv if continues and all(layer.resumes for layer in self.trunk.recurrent_layers) else None

    def _prefill_batches(self, prompts: list[Tokens], saved: dict[Tokens, SavedKV]) -> Iterator[list[int]]:
        """Indices of prompts for each pass. Those that go on from a recurrent state share nothing, and go apart."""
        for resumes in (False, True):
            members = [i for i, p in enumerate(prompts) if resumes == (p in saved and bool(saved[p].states))]
            examples, budget = [[prompts[i]] for i in members], self.engine.inference_max_tokens
            for batch in micro_batches(examples, budget, not resumes, cost=self.engine.sequence_cost):
                yield [members[i] for i in batch]

    def _announce_pass(self, tokens: int) -> None:
        if self.needs_lockstep:
            self.engine.world.all_gather(True)
        self.engine.tokens += tokens

    def _remove(self, slot: int) -> SampleRequest:
        """Remove the row in `slot`, and move the last row into it."""
        self.cache.drop(slot)
        self.rows[slot], self.rows[-1] = self.rows[-1], self.rows[slot]
        return self.rows.pop()

    def _growth(self) -> int:
        return min(max(row.tokens_left for row in self.rows), CACHE_GROWTH)

    def _fuse_layers(self) -> None:
        """Put the linear layers into their quickest form for decoding, where that is possible."""
        self._has_tried_fusing = True
        device, half_dtype = self.trunk.device, self.trunk.autocast
        if self.engine.world.sharded or is_plain() or not (layers := fusable_layers(self.head.network)):
            return
        trial_pass = partial(self._dummy_pass, self.rows[0].prompt.ids[0])
        if half_dtype:
            if 2 * count_weights(layers) < FOLDED_SHARE * free_memory(device):
                make_linear = partial(half_precision_linear, half_dtype)
                self._resources.enter_context(fused_layers(layers, make_linear, trial_pass))
        elif can_prepack(device):
            # A copy of the weights is a tenth faster, and takes less memory than training will. LoRA needs one.
            if self.engine.is_trained or any(hasattr(layer, "base_layer") for layer in layers):
                make_linear = partial(prepacked_linear, len(self.rows))
                self._resources.enter_context(fused_layers(layers, make_linear, trial_pass))
            else:
                self._resources.enter_context(streaming_weights(layers))

    def _dummy_pass(self, token: int) -> None:
        self.trunk.run(self.trunk.packed([Tokens((token,))], False))

    def _decode(self, ids: Tensor, positions: Tensor, width: int) -> Tensor:
        return self.head.logits(self._forward(ids, positions, DecodeRow(self.cache, positions, width)))

    def _forward(self, ids: Tensor, positions: Tensor, row: DecodeRow | PrefillRow) -> Tensor:
        return self.trunk.run(self.trunk.row_call(row, ids, torch.zeros_like(ids), positions, []))[:, 0]


def group_by_prompt(requests: Iterable[SampleRequest]) -> list[list[SampleRequest]]:
    """Group the requests by prompt, shortest first. A preempted request's sampled tokens count as prompt."""
    ordered = sorted(requests, key=lambda request: (len(request.tokens), request.tokens.key))
    return [list(group) for _, group in groupby(ordered, key=lambda request: request.tokens.key)]
