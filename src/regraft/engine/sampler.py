"""Samples from a causal model in this process: with our own cache on the packed path, else by `generate`."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from regraft.engine.attention import Options, PackedMask, PackedRow, attend_to, carrier
from regraft.engine.cpu.linear import can_prepack, prepacked
from regraft.engine.layout import Row, micro_batches, pack
from regraft.engine.logprobs import LanguageHead
from regraft.engine.passes import Pass
from regraft.engine.sampling import Chooser, Request, Rules, Sample
from regraft.tokens import Tokens

# A cached token takes far less memory than one that is trained on, so the token budget stretches this much.
CACHED_PER_TRAINED = 16
FEWEST_STEPS_TO_PREPACK, ROWS_TO_PREPACK = 16, range(4, 129)


class _Cache:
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

    def drop(self, row: int) -> None:
        """The last row takes its place, which moves far less than closing the gap would."""
        self.rows -= 1
        for stored in (self.positions, *(part for parts in self.layers.values() for part in parts)):
            stored[row] = stored[self.rows]


class _Prefill(PackedRow):
    def __init__(self, row: Row, cache: _Cache, rows: list[int], paths: list[np.ndarray]) -> None:
        super().__init__(row, cache.device)
        self.cache, self.rows, self.paths = cache, rows, paths

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: PackedMask, options: Options
    ) -> Tensor:
        self.cache.fill(module, self.rows, self.paths, key, value)
        return super().attend(module, query, key, value, mask, options)


class LocalSampler:
    def __init__(self, head: LanguageHead) -> None:
        self.head, self.engine, self.trunk = head, head.engine, head.engine.trunk

    @torch.no_grad()
    def sample(self, requests: Sequence[Request], rules: Rules) -> list[Sample]:
        chooser = Chooser(requests, rules)
        order = sorted(range(len(requests)), key=lambda row: (len(requests[row].prompt), requests[row].prompt))
        alike = [list(rows) for _, rows in groupby(order, key=lambda row: requests[row].prompt)]
        switch = min(self.trunk.rotary_switches, default=np.inf) if self.engine.verdict.path == "packed" else 0
        world, served = self.engine.world, [rows for rows in alike if _length(requests[rows[0]]) <= switch]
        others = [rows for rows in alike if _length(requests[rows[0]]) > switch]
        # `generate` makes passes that we cannot keep in step, so under FSDP every process runs all of them.
        for rows in others if world.fsdp else others[world.dp_rank :: world.dp_size]:
            self._generate(rows, chooser)
        # Neighbours are of like length, so taking them in turn evens the tokens out.
        for batch in self._batches(served[world.dp_rank :: world.dp_size], requests):
            self._decode(batch, chooser)
        while self._any_process_goes_on(False):
            self.trunk.run(self.trunk.packed([Tokens(requests[0].prompt[:1])], False))
        made = world.all_gather_dp({row: sample for row, sample in enumerate(chooser.samples) if sample.ids})
        samples = [next(own[row] for own in made if row in own) for row in range(len(requests))]
        longest = max((len(r.prompt) for r in requests), default=0) + max((len(s.ids) - 1 for s in samples), default=0)
        self.engine.padded_tokens += len(requests) * longest
        return samples

    def _any_process_goes_on(self, this_one: bool) -> bool:
        """Under FSDP each pass needs all processes, so those that have finished make idle ones."""
        return self.engine.world.fsdp and any(self.engine.world.all_gather(this_one))

    def _batches(self, groups: list[list[int]], requests: Sequence[Request]) -> Iterator[list[list[int]]]:
        batch: list[list[int]] = []
        room = self.engine.max_tokens * CACHED_PER_TRAINED
        for group in groups:
            most_rows = max(1, room // _length(requests[group[0]]))
            for rows in (group[start : start + most_rows] for start in range(0, len(group), most_rows)):
                if batch and sum(map(len, batch)) + len(rows) > most_rows:
                    yield batch
                    batch = []
                batch.append(rows)
        if batch:
            yield batch

    def _decode(self, groups: list[list[int]], chooser: Chooser) -> None:
        """`groups` are the rows of each distinct prompt."""
        rows = [row for group in groups for row in group]
        requests = [chooser.requests[row] for row in rows]
        cache = _Cache([len(r.prompt) for r in requests], max(r.max_new_tokens for r in requests), self.trunk.device)
        logits = self._prefill([Tokens(chooser.requests[group[0]].prompt) for group in groups], groups, cache)
        steps = max(request.max_new_tokens for request in requests)
        pays = steps >= FEWEST_STEPS_TO_PREPACK and len(rows) in ROWS_TO_PREPACK
        plain = can_prepack(self.trunk.device) and not (self.trunk.autocast or self.engine.world.sharded)
        one_token = partial(self.trunk.run, self.trunk.packed([Tokens(requests[0].prompt[:1])], False))
        with (
            prepacked(self.head.network, len(rows), one_token) if pays and plain else nullcontext(),
            # A step is many small operations, each a little cheaper in this mode. Sharded weights outlive it.
            nullcontext() if self.engine.world.sharded else torch.inference_mode(),
        ):
            self._extend(rows, logits, cache, chooser)

    def _extend(self, rows: list[int], logits: Tensor, cache: _Cache, chooser: Chooser) -> None:
        while True:
            chooser.choose(rows, logits)
            for place in reversed(range(len(rows))):
                if chooser.is_done(rows[place]):
                    cache.drop(place)
                    rows[place] = rows[-1]
                    rows.pop()
            if not rows:
                return
            ids = np.array([chooser.samples[row].ids[-1] for row in rows])
            positions = cache.positions[: len(rows), cache.filled]
            cache.filled += 1
            logits = self.head.logits(self._run(ids, positions, cache))

    def _prefill(self, prompts: list[Tokens], groups: list[list[int]], cache: _Cache) -> Tensor:
        """[rows, vocabulary]: the logits of each row's first new token."""
        starts = np.cumsum([0, *map(len, groups)])
        logits: dict[int, Tensor] = {}
        for members in micro_batches([[prompt] for prompt in prompts], self.engine.max_tokens, prefix_tree=True):
            row = pack([prompts[i] for i in members], prefix_tree=True)
            places = [(r, path) for i, path in zip(members, row.paths, strict=True) for r in range(*starts[i : i + 2])]
            prefill = _Prefill(row, cache, [r for r, _ in places], [path for _, path in places])
            states = self._run(row.ids, torch.from_numpy(row.positions), prefill)
            logits |= zip(members, self.head.logits(states[[path[-1] for path in row.paths]]), strict=True)
        return torch.stack([logits[i] for i, group in enumerate(groups) for _ in group])

    def _run(self, ids: np.ndarray, positions: Tensor, attends: _Cache | _Prefill) -> Tensor:
        self._any_process_goes_on(True)
        self.engine.tokens += len(ids)
        arguments = self.trunk.row_arguments(ids, np.zeros_like(ids), positions, carrier(attends, len(ids)))
        return self.trunk.run(Pass(arguments, []))[:, 0]

    def _generate(self, rows: list[int], chooser: Chooser) -> None:
        """The rows of one prompt, so that there is no padding. Our choice of each token overrides `generate`'s."""
        network, request = self.head.network, chooser.requests[rows[0]]

        def choose(ids: Tensor, logits: Tensor) -> Tensor:
            going = [place for place, row in enumerate(rows) if not chooser.is_done(row)]
            forced = torch.zeros_like(logits)
            forced[going, chooser.choose([rows[place] for place in going], logits[going].float())] = 1
            self.engine.tokens += len(rows)
            return forced

        def done(ids: Tensor, scores: Any, **others: Any) -> Tensor:
            return torch.tensor([chooser.is_done(row) for row in rows], device=ids.device)

        ids = torch.tensor([request.prompt] * len(rows), device=self.trunk.device)
        self.engine.tokens += ids.numel() - len(rows)
        # The checkpoint's own penalties would change the distribution from the one that training sees.
        own, network.generation_config = network.generation_config, type(network.generation_config)()
        try:
            with self.trunk.plain_attention(), self.trunk.autocasting():
                network.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(chooser.requests[row].max_new_tokens for row in rows),
                    logits_processor=cast(Any, [choose]),
                    stopping_criteria=cast(Any, [done]),
                )
        finally:
            network.generation_config = own


def _length(request: Request) -> int:
    return len(request.prompt) + request.max_new_tokens
