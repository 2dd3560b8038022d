"""The one interface to generation, over this process's decoder and over servers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Self

from regraft.generation.sampling import Sample, SampleRequest

Requests = dict[int, SampleRequest]  # Keyed by request number, which is the same in every process.


class Until(Enum):
    """How far a step of the sampler goes."""

    NEXT_TOKEN = auto()  # For serving. Requests start in the order of their arrival.
    END_OF_ROUND = auto()  # A few tokens, for a client that has more to submit as samples end.
    ALL_DONE = auto()  # For a client that only waits, so that processes need not meet after each round.


@dataclass(eq=False)
class SampleFuture:
    sampler: "Sampler"
    request: SampleRequest
    sample: Sample | None = None

    def done(self) -> bool:
        return self.sample is not None

    def result(self) -> Sample:
        """Steps the sampler until the sample is there."""
        while self.sample is None:
            assert not self.sampler.is_idle, "The sampler's `with` block ended before this sample did."
            self.sampler.step(Until.ALL_DONE)
        return self.sample


class Sampler(ABC):
    """Samples in a `with` block, which starts from the policy's current weights and frees its caches at the end.

    It has no thread: futures are resolved only within `step`. So the batches follow from the order of the calls, and
    a resumed run repeats them exactly. Every process must make the same calls, and gets every sample.
    """

    def __init__(self) -> None:
        self._numbers = count()
        self._submitted: Requests = {}  # The requests submitted since the last step.
        self._futures: dict[int, SampleFuture] = {}  # The futures that are not done yet.

    def __enter__(self) -> Self:
        self.update_weights()
        return self

    def __exit__(self, *error: object) -> None:
        self._submitted, self._futures = {}, {}

    @property
    def is_idle(self) -> bool:
        return not self._futures

    def submit(self, request: SampleRequest) -> SampleFuture:
        number = next(self._numbers)
        self._submitted[number], self._futures[number] = request, SampleFuture(self, request)
        return self._futures[number]

    def step(self, until: Until = Until.END_OF_ROUND) -> None:
        """Start what was submitted, sample on, and resolve the futures of the requests that have ended."""
        submitted, self._submitted = self._submitted, {}
        for number, sample in self._advance(submitted, until).items():
            self._futures.pop(number).sample = sample

    def sample(self, requests: Sequence[SampleRequest]) -> list[Sample]:
        """Sample requests that are all known at the start, in a `with` block of their own."""
        with self:
            futures = [self.submit(request) for request in requests]
            return [future.result() for future in futures]

    @abstractmethod
    def update_weights(self) -> None:
        """Make the next samples come from the policy's weights as they are now."""

    @abstractmethod
    def end_conversation(self, conversation: int) -> None:
        """Free what was kept for the conversation's next turn."""

    @abstractmethod
    def _advance(self, submitted: Requests, until: Until) -> dict[int, Sample]:
        """Return the samples that have ended since the last call, in any process."""
