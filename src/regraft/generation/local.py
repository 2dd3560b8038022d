"""The sampler in this process: which process takes a request, and when the request joins the decoder's batch."""

from collections import deque
from contextlib import nullcontext
from itertools import chain, filterfalse
from typing import Any, cast

import torch
from torch import Tensor

from regraft.engine.logits.logprobs import LanguageHead
from regraft.generation.decoder import group_by_prompt
from regraft.generation.packed_decoder import PackedDecoder
from regraft.generation.sampler import Requests, Sampler, Until
from regraft.generation.sampling import Sample, SampleRequest, sample_tokens

TOKENS_PER_ROUND = 8  # Requests join between rounds, so that one pass prefills several prompts.


class LocalSampler(Sampler):
    """Uses our decoder on the packed path, and transformers' `generate` for what that cannot take."""

    def __init__(self, head: LanguageHead) -> None:
        super().__init__()
        self.head, self.world, self.decoder = head, head.engine.world, PackedDecoder(head)
        self.queue: deque[SampleRequest] = deque()  # Waiting for room in the decoder's batch.
        self._assigned: Requests = {}  # The unfinished requests whose samples this process reports.
        self._is_assigned: dict[int, bool] = {}  # For each open conversation, whether it is in this process.

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        self.decoder.close()
        self.queue, self._assigned, self._is_assigned = deque(), {}, {}

    def update_weights(self) -> None:
        """Drop the copies of the weights and the KV caches. Unfinished requests are prefilled again."""
        self.queue.extendleft(reversed(self.decoder.rows))
        self.decoder.close()
        self.decoder.open()

    def end_conversation(self, conversation: int) -> None:
        self._is_assigned.pop(conversation, None)
        self.decoder.saved.pop(conversation, None)

    @torch.no_grad()
    def _advance(self, submitted: Requests, until: Until) -> dict[int, Sample]:
        # Inference mode makes small operations cheaper, but sharded weights fetched in it could not be trained later.
        with nullcontext() if self.world.sharded else torch.inference_mode():
            self._enqueue(self._assign(submitted), until)
            self._schedule(until)
        ended = [number for number, request in self._assigned.items() if request.is_done]
        samples = {number: self._assigned.pop(number).sample for number in ended}
        return {number: sample for shard in self.world.all_gather_dp(samples) for number, sample in shard.items()}

    def _assign(self, submitted: Requests) -> list[SampleRequest]:
        """Return the requests that this process runs. A later turn stays with the process that has its KV cache."""
        first_turns = [request for request in submitted.values() if request.conversation not in self._is_assigned]
        # The groups are sorted by length, so taking every nth gives each process about as many tokens.
        groups = group_by_prompt(first_turns)[self.world.dp_rank :: self.world.dp_size]
        shard, to_run = {request for group in groups for request in group}, []
        for number, request in submitted.items():
            is_assigned = request in shard
            if request.conversation is not None:
                is_assigned = self._is_assigned.setdefault(request.conversation, is_assigned)
            if is_assigned:
                self._assigned[number] = request
            # We cannot keep the passes of `generate` in lockstep, so under FSDP every process runs all of those.
            if is_assigned or (self.decoder.needs_lockstep and not self._can_decode(request)):
                to_run.append(request)
        return to_run

    def _enqueue(self, requests: list[SampleRequest], until: Until) -> None:
        if until is Until.NEXT_TOKEN:
            self.queue.extend(requests)
        else:
            to_decode = [*chain(*group_by_prompt(filter(self._can_decode, requests)))]
            for group in group_by_prompt(filterfalse(self._can_decode, requests)):
                self._generate(group)
            # Later turns go before the requests that have not begun, since their saved KV caches take memory.
            self.queue.extendleft(reversed(to_decode))
        self.queue = deque(request for request in self.queue if not request.cancelled)

    def _schedule(self, until: Until) -> None:
        """The scheduling loop: admit what fits, decode a round, and queue what was preempted."""
        decoder, is_serving = self.decoder, until is Until.NEXT_TOKEN
        while decoder.rows or self.queue:
            if decoder.rows or self._can_decode(self.queue[0]):
                decoder.add(self._admit(whole_groups=not is_serving))
                for _ in range(1 if is_serving else TOKENS_PER_ROUND):
                    if decoder.rows:
                        decoder.step()
                while decoder.preempted:
                    self.queue.appendleft(decoder.preempted.pop())
            else:
                self._generate([self.queue.popleft()])
            if until is not Until.ALL_DONE:
                break
        decoder.wait_for_other_processes()

    def _can_decode(self, request: SampleRequest) -> bool:
        return self.head.engine.verdict.path == "packed"

    def _admit(self, whole_groups: bool) -> list[SampleRequest]:
        """Take as many requests from the queue as the KV cache has room for."""
        queue, running, admitted = self.queue, self.decoder.rows, list[SampleRequest]()
        first = (running or queue)[0]
        longest = max(map(self.decoder.reserved_length, running), default=0)
        while queue and self._can_decode(queue[0]) and self.decoder.can_share_batch(first, queue[0]):
            longest = max(longest, self.decoder.reserved_length(queue[0]))
            batch_size = len(running) + len(admitted) + 1
            if batch_size > 1 and batch_size * longest > self.decoder.capacity:
                break
            admitted.append(queue.popleft())
        # The requests of one prompt wait until all of them fit and can share a prefill, unless they never would.
        if whole_groups and queue and admitted and (running or admitted[0].prompt != queue[0].prompt):
            while admitted and admitted[-1].prompt == queue[0].prompt:
                queue.appendleft(admitted.pop())
        return admitted

    def _generate(self, requests: list[SampleRequest]) -> None:
        """Run requests of one prompt, so with no padding, through `generate`. Our choice of token overrides its."""
        network, engine = self.head.network, self.head.engine

        def force_our_tokens(ids: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, request in enumerate(requests) if not request.is_done]
            forced = torch.zeros_like(logits)
            forced[rows, sample_tokens([requests[row] for row in rows], logits[rows].float())] = 1
            engine.tokens += len(requests)
            return forced

        def are_done(ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
            return torch.tensor([request.is_done for request in requests], device=ids.device)

        ids = torch.tensor([requests[0].tokens.ids] * len(requests), device=engine.trunk.device)
        engine.tokens += ids.numel() - len(requests)
        # The checkpoint's penalties would change the distribution from the one that training sees.
        saved_config, network.generation_config = network.generation_config, type(network.generation_config)()
        try:
            with engine.trunk.plain_attention(), engine.trunk.autocasting():
                network.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    max_new_tokens=max(request.tokens_left for request in requests),
                    logits_processor=cast(Any, [force_our_tokens]),
                    stopping_criteria=cast(Any, [are_done]),
                )
        finally:
            network.generation_config = saved_config
