"""Samples from a causal model in this process: with our own cache on the packed path, else by `generate`."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from regraft.core.tokens import Tokens
from regraft.engine.attention import mask_carrying
from regraft.engine.cpu.linear import can_prepack, prepacked_linear, streaming_weights
from regraft.engine.devices import free_memory, to_device
from regraft.engine.fast_paths import is_plain
from regraft.engine.layout import micro_batches
from regraft.engine.logits.logprobs import LanguageHead
from regraft.engine.parallel.sharding import unsharded
from regraft.engine.passes import ForwardCall
from regraft.generation.cuda_graphs import Graphs
from regraft.generation.fused_linear import foldable, in_half_precision, prepacked, size_of
from regraft.generation.kv_cache import Cache, Decode, Past, Prefill
from regraft.generation.sampling import NextTurns, Request, Sample, choose

# A cached token takes far less memory than one that is trained on, so the token budget stretches this much.
CACHED_PER_TRAINED = 16
ROOM_AHEAD = 256  # A cache grows by so many tokens at a time, since most samples end long before their limit.
FEWEST_STEPS_TO_PREPACK, ROWS_TO_PREPACK = 16, range(4, 129)
FOLDED_SHARE = 0.4  # Of the free memory, the most that a half-precision copy of the weights may take.
TOKENS_IN_A_ROUND = 8  # Rows join between rounds, so that one pass reads the prompts of several.


@dataclass
class Batch:
    """The rows that are going, in the order of their slots in the cache."""

    cache: Cache
    held: ExitStack  # What lasts as long as the sampling does.
    pasts: dict[Request, Past] | None  # Of the rows that are between turns. None where there is only one turn.
    rows: list[Request] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # Together [rows, vocabulary], of each one's next token.
    paused: deque[Request] = field(default_factory=deque)  # They left the cache unfinished, and are prefilled again.
    is_prepacked: bool = False
    graphs: Graphs | None = None

    def next_logits(self) -> Tensor:
        return torch.cat(self.logits) if len(self.logits) > 1 else self.logits[0]

    def remove(self, slot: int) -> Request:
        """The last row takes its slot."""
        self.cache.drop(slot)
        self.rows[slot], self.rows[-1] = self.rows[-1], self.rows[slot]
        return self.rows.pop()


class LocalSampler:
    def __init__(self, head: LanguageHead) -> None:
        self.head, self.engine, self.trunk = head, head.engine, head.engine.trunk
        self._can_capture = self.trunk.device.type == "cuda" and not self.engine.world.sharded
        self._needs_others = self.engine.world.fsdp  # For each pass, to fetch the weights from.

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], next_turns: NextTurns | None = None) -> list[Sample]:
        """Each row's last sample. A row stays with one process, which keeps its cache between turns."""
        world, latest, samples = self.engine.world, list(requests), dict[int, Sample]()
        # Neighbours are of like length, so taking them in turn evens the tokens out.
        dealt = {own for group in _by_prompt(requests)[world.dp_rank :: world.dp_size] for own in group}
        mine = {row for row, own in enumerate(requests) if own in dealt}
        queue, new, sampling, unfinished = deque[Request](), set(range(len(requests))), set[int](), len(requests)
        with self._batch(keeps_pasts=next_turns is not None) as batch:
            while unfinished:
                # `generate` makes passes that we cannot keep in step, so under FSDP every process runs all of them.
                own = [
                    latest[r]
                    for r in sorted(new)
                    if r in mine or (self._needs_others and not self._is_cached(latest[r]))
                ]
                self._start(own, queue)
                self._decode(batch, queue, once=next_turns is not None)
                sampling |= new
                done = {row: latest[row].sample for row in sampling & mine if latest[row].is_done}
                done = dict(sorted(pair for part in world.all_gather_dp(done) for pair in part.items()))
                sampling, samples, new = sampling - done.keys(), samples | done, set()
                for row, request in (next_turns(done, not sampling) if next_turns else dict.fromkeys(done)).items():
                    past = batch.pasts.pop(latest[row], None) if batch.pasts else None
                    if request is None:
                        unfinished -= 1
                        continue
                    latest[row] = request
                    new.add(row)
                    if past and batch.pasts is not None and self._is_cached(request):
                        batch.pasts[request] = past
        longest = max((len(r.prompt) for r in latest), default=0)
        self.engine.padded_tokens += len(latest) * (
            longest + max((len(s.ids) - 1 for s in samples.values()), default=0)
        )
        return [samples[row] for row in range(len(requests))]

    @torch.no_grad()
    def serve(self, waiting: Callable[[], deque[Request]]) -> None:
        """Sample until nothing is left. At each token, those that are `waiting` join as far as there is room."""
        with self._batch(keeps_pasts=False) as batch:

            def next_in_line() -> deque[Request]:
                return batch.paused or waiting()

            while (queue := next_in_line()) or batch.rows:
                if batch.rows or self._is_cached(queue[0]):
                    self._join(batch, self._admitted(batch.rows, next_in_line))
                else:
                    self._generate([queue.popleft()])
                if batch.rows:
                    self._extend(batch, batch.next_logits())

    @contextmanager
    def _batch(self, keeps_pasts: bool) -> Iterator[Batch]:
        # A step is many small operations, each a little cheaper in this mode. Sharded weights outlive it.
        with nullcontext() if self.engine.world.sharded else torch.inference_mode(), ExitStack() as held:
            batch, world = Batch(Cache(self.trunk.device), held, {} if keeps_pasts else None), self.engine.world
            self._needs_others = world.fsdp and not held.enter_context(unsharded(self.trunk.network, world))
            batch.graphs = None if is_plain() else Graphs(partial(self._step, batch.cache), batch.cache)
            yield batch

    @property
    def _room(self) -> int:
        """In tokens: for the cache, and as much again for the pasts."""
        return self.engine.budgets.kv_cache if self.engine.budgets else self.engine.max_tokens * CACHED_PER_TRAINED

    def _is_cached(self, request: Request) -> bool:
        """A row passes to `generate` once LongRoPE changes its frequencies. Under FSDP, from the start if it may."""
        new_tokens = request.max_new_tokens if self._needs_others else len(request.sample.ids)
        switch = min(self.trunk.rotary_switches, default=np.inf)
        return self.engine.verdict.path == "packed" and len(request.prompt) + new_tokens <= switch

    def _any_process_goes_on(self, this_one: bool) -> bool:
        """Under FSDP each pass needs all processes, so those that have finished make idle ones."""
        return self._needs_others and any(self.engine.world.all_gather(this_one))

    def _start(self, requests: list[Request], queue: deque[Request]) -> None:
        """Later turns go before those that have not begun, since their pasts take memory."""
        for group in _by_prompt(own for own in requests if not self._is_cached(own)):
            self._generate(group)
        queue.extendleft(reversed([own for group in _by_prompt(filter(self._is_cached, requests)) for own in group]))

    def _decode(self, batch: Batch, queue: deque[Request], once: bool) -> None:
        """For one round, or until no row is left."""
        while batch.rows or queue:
            if not (batch.rows or self._is_cached(queue[0])):
                self._generate([queue.popleft()])
                continue
            joining = self._admitted(batch.rows, lambda: queue)
            # The rows of one prompt wait until all of them fit, unless they never would.
            if queue and joining and (batch.rows or joining[0].prompt != queue[0].prompt):
                while joining and joining[-1].prompt == queue[0].prompt:
                    queue.appendleft(joining.pop())
            self._join(batch, joining)
            for _ in range(TOKENS_IN_A_ROUND):
                if batch.rows:
                    self._extend(batch, batch.next_logits())
            while batch.paused:
                queue.appendleft(batch.paused.pop())
            if once:
                break
        while self._any_process_goes_on(False):
            self.trunk.run(self.trunk.packed([Tokens((0,))], False))

    def _admitted(self, going: list[Request], waiting: Callable[[], deque[Request]]) -> list[Request]:
        joining, longest = list[Request](), max(map(_length_ahead, going), default=0)
        while (queue := waiting()) and self._is_cached(queue[0]):
            longest, rows = max(longest, _length_ahead(queue[0])), len(going) + len(joining)
            if rows and (rows + 1) * longest > self._room:
                break
            joining.append(queue.popleft())
        return joining

    def _join(self, batch: Batch, joining: list[Request]) -> None:
        if not joining:
            return
        groups, logits = _by_prompt(joining), dict[int, Tensor]()
        starts = np.cumsum([len(batch.rows), *map(len, groups)])
        joining = [request for group in groups for request in group]
        batch.rows += joining
        batch.cache.reserve([len(request.ids) for request in joining], _room_ahead(batch.rows))
        pasts = {own.prompt: batch.pasts.pop(own) for own in joining if batch.pasts and own in batch.pasts}
        prompts = [Tokens(group[0].ids) for group in groups]
        for members in micro_batches(
            [[prompt] for prompt in prompts], self.engine.inference_max_tokens, prefix_tree=True
        ):
            own, slots = [prompts[i] for i in members], [slice(*starts[i : i + 2]) for i in members]
            prefill = Prefill(own, [pasts.get(prompt.ids) for prompt in own], batch.cache, slots)
            self._count(len(prefill.row.ids))
            ids, positions = to_device(np.stack([prefill.row.ids, prefill.row.positions]), self.trunk.device)
            states = self._run(ids, positions, prefill)
            lasts = to_device([path[-1] for path in prefill.row.paths], states.device)
            logits |= zip(members, self.head.logits(states[lasts]), strict=True)
        batch.logits.append(torch.stack([logits[i] for i, group in enumerate(groups) for _ in group]))
        batch.is_prepacked = batch.is_prepacked or self._prepack(batch.rows, batch.held)

    def _prepack(self, rows: list[Request], held: ExitStack) -> bool:
        """Returns whether that is settled."""
        trunk, half = self.trunk, self.trunk.autocast
        if max(own.max_new_tokens for own in rows) < FEWEST_STEPS_TO_PREPACK or not (
            half or len(rows) in ROWS_TO_PREPACK
        ):
            return False
        layers = [] if self.engine.world.sharded or is_plain() else foldable(self.head.network)
        if not (
            layers
            and (2 * size_of(layers) < FOLDED_SHARE * free_memory(trunk.device) if half else can_prepack(trunk.device))
        ):
            return True
        # A copy is a tenth faster, and takes less than the training that follows it. LoRA needs one to be folded into.
        if not (half or self.engine.is_trained or any(hasattr(layer, "base_layer") for layer in layers)):
            held.enter_context(streaming_weights(layers))
        else:
            form = partial(in_half_precision, half) if half else partial(prepacked_linear, len(rows))
            held.enter_context(
                prepacked(layers, form, partial(trunk.run, trunk.packed([Tokens(rows[0].prompt[:1])], False)))
            )
        return True

    def _extend(self, batch: Batch, logits: Tensor) -> None:
        """Choose a token for each row, drop those that are done, and compute the others' next logits."""
        rows, cache = batch.rows, batch.cache
        choose(rows, logits)
        for slot in reversed(range(len(rows))):
            if (row := rows[slot]).is_done:
                if batch.pasts is not None and sum(len(past.ids) for past in batch.pasts.values()) < self._room:
                    batch.pasts[row] = cache.past(slot, (*row.prompt, *row.sample.ids[:-1]))
                batch.remove(slot)
            elif not self._is_cached(row):
                batch.paused.append(batch.remove(slot))
        if rows and max(cache.lengths) >= cache.columns:
            # The cache is about to grow. If it would outgrow its room, the rows that are cheapest to redo make way.
            while len(rows) > 1 and len(rows) * max(map(_length_ahead, rows)) > self._room:
                batch.paused.appendleft(batch.remove(cache.lengths.index(min(cache.lengths))))
        batch.logits = []
        if rows:
            cache.reserve([], _room_ahead(rows))
            ids, positions = [row.sample.ids[-1] for row in rows], cache.lengths
            cache.lengths = [length + 1 for length in positions]
            self._count(len(rows))
            if batch.graphs and self._can_capture:
                batch.logits = [batch.graphs(ids, positions)]
                self._can_capture = not batch.graphs.has_failed
            else:
                inputs = to_device([ids, positions], cache.device)
                batch.logits = [self._step(cache, inputs[0], inputs[1], max(cache.lengths))]

    def _step(self, cache: Cache, ids: Tensor, positions: Tensor, width: int) -> Tensor:
        return self.head.logits(self._run(ids, positions, Decode(cache, positions, width)))

    def _count(self, tokens: int) -> None:
        """Before each pass."""
        self._any_process_goes_on(True)
        self.engine.tokens += tokens

    def _run(self, ids: Tensor, positions: Tensor, attends: Decode | Prefill) -> Tensor:
        arguments = self.trunk.row_arguments(ids, torch.zeros_like(ids), positions, mask_carrying(attends, len(ids)))
        return self.trunk.run(ForwardCall(arguments, []))[:, 0]

    def _generate(self, rows: list[Request]) -> None:
        """The rows of one prompt, so that there is no padding. Our choice of each token overrides `generate`'s."""
        network, request = self.head.network, rows[0]

        def force(ids: Tensor, logits: Tensor) -> Tensor:
            going = [place for place, row in enumerate(rows) if not row.is_done]
            forced = torch.zeros_like(logits)
            forced[going, choose([rows[place] for place in going], logits[going].float())] = 1
            self.engine.tokens += len(rows)
            return forced

        def done(ids: Tensor, scores: Any, **others: Any) -> Tensor:
            return torch.tensor([row.is_done for row in rows], device=ids.device)

        ids = torch.tensor([request.ids] * len(rows), device=self.trunk.device)
        self.engine.tokens += ids.numel() - len(rows)
        # The checkpoint's own penalties would change the distribution from the one that training sees.
        own, network.generation_config = network.generation_config, type(network.generation_config)()
        try:
            with self.trunk.plain_attention(), self.trunk.autocasting():
                network.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(row.max_new_tokens - len(row.sample.ids) for row in rows),
                    logits_processor=cast(Any, [force]),
                    stopping_criteria=cast(Any, [done]),
                )
        finally:
            network.generation_config = own


def _length_ahead(request: Request) -> int:
    """The columns that a row is counted for: what it has, and its next stretch. Not all that it may ever write."""
    return len(request.prompt) + min(request.max_new_tokens, len(request.sample.ids) + ROOM_AHEAD)


def _room_ahead(requests: Sequence[Request]) -> int:
    return min(max(own.max_new_tokens - len(own.sample.ids) for own in requests), ROOM_AHEAD)


def _by_prompt(requests: Iterable[Request]) -> list[list[Request]]:
    """The rows of each distinct prompt, the shortest first. A paused row's prompt takes in what it has sampled."""
    ordered = sorted(requests, key=lambda request: (len(request.ids), request.ids))
    return [list(rows) for _, rows in groupby(ordered, key=lambda request: request.ids)]
