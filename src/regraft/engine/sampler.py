"""Samples from a causal model in this process: with our own cache on the packed path, else by `generate`."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from regraft.engine.attention import carrier
from regraft.engine.cache import Cache, Prefill
from regraft.engine.cpu.linear import can_prepack, prepacked
from regraft.engine.layout import micro_batches, pack
from regraft.engine.logprobs import LanguageHead
from regraft.engine.passes import Pass
from regraft.engine.sampling import Request, Sample, choose
from regraft.tokens import Tokens

# A cached token takes far less memory than one that is trained on, so the token budget stretches this much.
CACHED_PER_TRAINED = 16
ROOM_AHEAD = 256  # A cache grows by so many tokens at a time, since most samples end long before their limit.
FEWEST_STEPS_TO_PREPACK, ROWS_TO_PREPACK = 16, range(4, 129)


class LocalSampler:
    def __init__(self, head: LanguageHead) -> None:
        self.head, self.engine, self.trunk = head, head.engine, head.engine.trunk

    @torch.no_grad()
    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        world, alike = self.engine.world, _by_prompt(requests)
        served, others = ([own for own in alike if self._is_cached(own[0]) == cached] for cached in (True, False))
        # `generate` makes passes that we cannot keep in step, so under FSDP every process runs all of them.
        for group in others if world.fsdp else others[world.dp_rank :: world.dp_size]:
            self._generate(group)
        # Neighbours are of like length, so taking them in turn evens the tokens out.
        for batch in self._batches(served[world.dp_rank :: world.dp_size]):
            self._decode(batch, lambda going: [])
        while self._any_process_goes_on(False):
            self.trunk.run(self.trunk.packed([Tokens(requests[0].prompt[:1])], False))
        made = world.all_gather_dp({row: own.sample for row, own in enumerate(requests) if own.sample.ids})
        samples = [next(own[row] for own in made if row in own) for row in range(len(requests))]
        longest = max((len(r.prompt) for r in requests), default=0) + max((len(s.ids) - 1 for s in samples), default=0)
        self.engine.padded_tokens += len(requests) * longest
        return samples

    @torch.no_grad()
    def serve(self, waiting: Callable[[], deque[Request]]) -> None:
        """Sample until nothing is left. At each token, those that are `waiting` join as far as there is room."""

        def admitted(going: list[Request]) -> list[Request]:
            joining, room = list[Request](), self.engine.max_tokens * CACHED_PER_TRAINED
            while (queue := waiting()) and self._is_cached(queue[0]):
                rows = [*going, *joining, queue[0]]
                if len(rows) > 1 and len(rows) * max(map(_likely_length, rows)) > room:
                    break
                joining.append(queue.popleft())
            return joining

        while queue := waiting():
            if self._is_cached(queue[0]):
                self._decode(admitted([]), admitted)
            else:
                self._generate([queue.popleft()])

    def _is_cached(self, request: Request) -> bool:
        return self.engine.verdict.path == "packed" and _length(request) <= min(
            self.trunk.rotary_switches, default=np.inf
        )

    def _any_process_goes_on(self, this_one: bool) -> bool:
        """Under FSDP each pass needs all processes, so those that have finished make idle ones."""
        return self.engine.world.fsdp and any(self.engine.world.all_gather(this_one))

    def _batches(self, groups: list[list[Request]]) -> Iterator[list[Request]]:
        batch: list[Request] = []
        room = self.engine.max_tokens * CACHED_PER_TRAINED
        for group in groups:
            most_rows = max(1, room // _length(group[0]))
            for rows in (group[start : start + most_rows] for start in range(0, len(group), most_rows)):
                if batch and len(batch) + len(rows) > most_rows:
                    yield batch
                    batch = []
                batch += rows
        if batch:
            yield batch

    def _decode(self, joining: list[Request], admitted: Callable[[list[Request]], list[Request]]) -> None:
        """`admitted` is given the rows that are going, after each token, and gives any that join them."""
        rows, caches, logits, is_prepacked = list[Request](), list[Cache](), list[Tensor](), False
        with ExitStack() as stack:
            # A step is many small operations, each a little cheaper in this mode. Sharded weights outlive it.
            stack.enter_context(nullcontext() if self.engine.world.sharded else torch.inference_mode())
            while rows or joining:
                if joining:
                    groups = _by_prompt(joining)
                    joining = [request for group in groups for request in group]
                    caches.append(Cache([len(r.prompt) for r in joining], _room(joining), self.trunk.device))
                    logits.append(self._prefill([Tokens(group[0].prompt) for group in groups], groups, caches[-1]))
                    rows += joining
                    is_prepacked = is_prepacked or self._prepack(rows, stack)
                if len(caches) > 1 or caches[0].filled == caches[0].columns:
                    caches = [Cache.joined(caches, _room(rows))]
                logits = self._extend(rows, torch.cat(logits) if len(logits) > 1 else logits[0], caches[0])
                caches, joining = caches if rows else [], admitted(rows)

    def _prepack(self, rows: list[Request], stack: ExitStack) -> bool:
        pays = max(own.max_new_tokens for own in rows) >= FEWEST_STEPS_TO_PREPACK and len(rows) in ROWS_TO_PREPACK
        if pays := pays and can_prepack(self.trunk.device) and not (self.trunk.autocast or self.engine.world.sharded):
            one_token = partial(self.trunk.run, self.trunk.packed([Tokens(rows[0].prompt[:1])], False))
            stack.enter_context(prepacked(self.head.network, len(rows), one_token))
        return pays

    def _extend(self, rows: list[Request], logits: Tensor, cache: Cache) -> list[Tensor]:
        """Choose a token for each row, and drop those that are done. Gives the next logits, if any row is left."""
        choose(rows, logits)
        for place in reversed(range(len(rows))):
            if rows[place].is_done:
                cache.drop(place)
                rows[place] = rows[-1]
                rows.pop()
        if not rows:
            return []
        ids, positions = np.array([row.sample.ids[-1] for row in rows]), cache.positions[: len(rows), cache.filled]
        cache.filled += 1
        return [self.head.logits(self._run(ids, positions, cache))]

    def _prefill(self, prompts: list[Tokens], groups: list[list[Request]], cache: Cache) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first new token."""
        starts = np.cumsum([0, *map(len, groups)])
        logits: dict[int, Tensor] = {}
        for members in micro_batches([[prompt] for prompt in prompts], self.engine.max_tokens, prefix_tree=True):
            row = pack([prompts[i] for i in members], prefix_tree=True)
            places = [(r, path) for i, path in zip(members, row.paths, strict=True) for r in range(*starts[i : i + 2])]
            prefill = Prefill(row, cache, [r for r, _ in places], [path for _, path in places])
            states = self._run(row.ids, torch.from_numpy(row.positions), prefill)
            logits |= zip(members, self.head.logits(states[[path[-1] for path in row.paths]]), strict=True)
        return torch.stack([logits[i] for i, group in enumerate(groups) for _ in group])

    def _run(self, ids: np.ndarray, positions: Tensor, attends: Cache | Prefill) -> Tensor:
        self._any_process_goes_on(True)
        self.engine.tokens += len(ids)
        arguments = self.trunk.row_arguments(ids, np.zeros_like(ids), positions, carrier(attends, len(ids)))
        return self.trunk.run(Pass(arguments, []))[:, 0]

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

        ids = torch.tensor([request.prompt] * len(rows), device=self.trunk.device)
        self.engine.tokens += ids.numel() - len(rows)
        # The checkpoint's own penalties would change the distribution from the one that training sees.
        own, network.generation_config = network.generation_config, type(network.generation_config)()
        try:
            with self.trunk.plain_attention(), self.trunk.autocasting():
                network.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(row.max_new_tokens for row in rows),
                    logits_processor=cast(Any, [force]),
                    stopping_criteria=cast(Any, [done]),
                )
        finally:
            network.generation_config = own


def _length(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens


def _likely_length(request: Request) -> int:
    return len(request.prompt) + min(request.max_new_tokens, len(request.sample.ids) + 4 * ROOM_AHEAD)


def _room(requests: Sequence[Request]) -> int:
    return min(max(own.max_new_tokens - len(own.sample.ids) for own in requests), ROOM_AHEAD)


def _by_prompt(requests: Sequence[Request]) -> list[list[Request]]:
    """The rows of each distinct prompt, the shortest first."""
    ordered = sorted(requests, key=lambda own: (len(own.prompt), own.prompt))
    return [list(rows) for _, rows in groupby(ordered, key=lambda own: own.prompt)]
