"""Merges requests that wait together into one call of the model."""

import asyncio
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from regraft.models.model import without_truncation_warnings

Compute = Callable[[Any, list[Any]], Sequence[Any]]  # From options and items, to a result for each item.


class QueueFull(Exception):
    pass


class _Waiting(NamedTuple):
    options: Hashable
    items: list[Any]
    answer: "asyncio.Future[Sequence[Any]]"


class Batcher:
    """Nothing waits for company: a batch is whatever arrived while the last one ran."""

    def __init__(self, compute: Compute, most_items: int, most_waiting: int) -> None:
        self._compute, self._most_items, self._most_waiting = compute, most_items, most_waiting
        self._waiting: deque[_Waiting] = deque()
        self._thread = ThreadPoolExecutor(1)  # One, since a model is not for two threads at once.
        self._running: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return sum(not request.answer.done() for request in self._waiting)

    async def submit(self, options: Hashable, items: list[Any]) -> Sequence[Any]:
        """Only requests with equal `options` are merged."""
        if self.waiting >= self._most_waiting:
            raise QueueFull
        request = _Waiting(options, items, asyncio.get_running_loop().create_future())
        self._waiting.append(request)
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._drain())
        return await request.answer

    async def _drain(self) -> None:
        while self._waiting:
            batch = [self._waiting.popleft()]
            room = self._most_items - len(batch[0].items)
            for _ in range(len(self._waiting)):
                request = self._waiting.popleft()
                if request.options == batch[0].options and len(request.items) <= room:
                    batch.append(request)
                    room -= len(request.items)
                else:
                    self._waiting.append(request)
            await self._run([request for request in batch if not request.answer.done()])

    async def _run(self, batch: list[_Waiting]) -> None:
        if not batch:
            return
        items = [item for request in batch for item in request.items]
        computing = asyncio.wrap_future(
            self._thread.submit(without_truncation_warnings, self._compute, batch[0].options, items)
        )
        await asyncio.wait([computing])
        if error := computing.exception():
            traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
            if len(batch) == 1 and not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            for request in batch if len(batch) > 1 else ():  # So that one bad request fails alone.
                await self._run([request])
            return
        results = computing.result()
        start = 0
        for request in batch:
            if not request.answer.done():
                request.answer.set_result(results[start : start + len(request.items)])
            start += len(request.items)
