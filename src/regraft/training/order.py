"""Which examples make up each step. It follows from the seed and the step alone, so resuming needs no state."""

import heapq
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import count, islice
from typing import Any

import numpy as np

from regraft.core.progress import log
from regraft.training.objective import Stream
from regraft.training.settings import TrainSettings


class Mixture:
    """Takes the streams in turn. Each one's batches are spread evenly over an epoch, so no stretch lacks any."""

    def __init__(self, streams: Mapping[str, Stream], settings: TrainSettings) -> None:
        self._settings, self._sizes = settings, {name: len(stream.data) for name, stream in streams.items()}
        self._batches = {name: math.ceil(size / settings.batch_size) for name, size in self._sizes.items()}
        self._shuffled = lru_cache(2 * len(streams))(self._order)
        rates = {name: stream.weight * self._batches[name] for name, stream in streams.items()}
        self.steps_per_epoch = max(1, round(sum(rates.values())))
        self.steps = settings.max_steps or max(1, round(settings.epochs * sum(rates.values())))
        self._turns, self._step = _schedule(rates), 0
        if len(rates) > 1:
            for name in rates.keys() - {name for _, name, _ in islice(_schedule(rates), self.steps)}:
                log.warning("No step of the %d draws from %s. Raise its weight, or train for longer.", self.steps, name)

    def batch(self, step: int) -> tuple[str, list[int]]:
        """The stream that `step` draws from, and the indices of its examples. Steps must not go backwards."""
        while self._step < step:
            self._step, self._turn = self._step + 1, next(self._turns)
        _, name, number = self._turn
        (epoch, position), size = divmod(number, self._batches[name]), self._settings.batch_size
        return name, self._shuffled(name, epoch)[position * size : (position + 1) * size].tolist()

    def _order(self, name: str, epoch: int) -> Any:
        size, random = self._sizes[name], np.random.default_rng([self._settings.seed, epoch])
        return random.permutation(size) if self._settings.shuffle else np.arange(size)


def _schedule(batches_per_epoch: Mapping[str, float]) -> Iterator[tuple[float, str, int]]:
    """Every stream's batches in the order that they are due, as (time in epochs, stream, batch number)."""

    def turns(name: str) -> Iterator[tuple[float, str, int]]:
        return (((number + 0.5) / batches_per_epoch[name], name, number) for number in count())

    return heapq.merge(*map(turns, batches_per_epoch))
