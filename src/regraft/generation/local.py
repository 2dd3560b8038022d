"""The sampler in this process: which process takes a request, and when the request joins the decoder's batch."""

from collections import deque
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch

from regraft.engine.logits.logprobs import LanguageHead
from regraft.generation.decoders.cohort_decoder import CohortDecoder
from regraft.generation.decoders.decoder import Decoder, group_by_prompt
from regraft.generation.decoders.packed_decoder import PackedDecoder
from regraft.generation.sampler import Requests, Sampler, Until
from regraft.generation.sampling import Sample, SampleRequest

TOKENS_PER_ROUND = 8  # Requests join between rounds, so that one pass prefills several prompts.


class LocalSampler(Sampler):
    """One scheduling loop, over the decoder that suits the model's path."""

    def __init__(self, head: LanguageHead, decoder: Decoder[Any] | None = None) -> None:
        super().__init__()
        self.world = head.engine.world
        self.decoder = decoder or (PackedDecoder(head) if head.engine.verdict.path == "packed" else CohortDecoder(head))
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
        self.decoder.engine.check_media(request.prompt for request in submitted.values())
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
                to_run.append(request)
        return to_run

    def _enqueue(self, requests: list[SampleRequest], until: Until) -> None:
        if until is Until.NEXT_TOKEN:
            self.queue.extend(requests)
        else:
            # Later turns go before the requests that have not begun, since their saved KV caches take memory.
            self.queue.extendleft(reversed([*chain(*group_by_prompt(requests))]))
        self.queue = deque(request for request in self.queue if not request.cancelled)

    def _schedule(self, until: Until) -> None:
        """The scheduling loop: admit what fits, decode a round, and queue what was preempted."""
        decoder, is_serving = self.decoder, until is Until.NEXT_TOKEN
        while decoder.rows or self.queue:
            decoder.add(self._admit(whole_groups=not is_serving))
            for _ in range(1 if is_serving else TOKENS_PER_ROUND):
                if decoder.rows:
                    decoder.step()
            while decoder.preempted:
                self.queue.appendleft(decoder.preempted.pop())
            if until is not Until.ALL_DONE:
                break
        decoder.wait_for_other_processes()

    def _admit(self, whole_groups: bool) -> list[SampleRequest]:
        """Take as many requests from the queue as the KV cache has room for."""
        queue, running, admitted = self.queue, self.decoder.rows, list[SampleRequest]()
        first = (running or queue)[0]
        longest = max(map(self.decoder.reserved_length, running), default=0)
        while queue and self.decoder.can_share_batch(first, queue[0]):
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
