"""Merges requests that are waiting together into one call of the model."""

import asyncio
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from regraft.models.model import without_truncation_warnings


class _QueuedRequest(NamedTuple):
    options: Hashable
    inputs: list[Any]
    future: "asyncio.Future[Sequence[Any]]"


class Batcher:
    """Batches whatever arrived while the last batch ran, so no request waits for a batch to fill."""

    def __init__(self, compute: Callable[[Any, list[Any]], Sequence[Any]], max_inputs: int) -> None:
        """`compute` takes options and inputs, and returns a result for each input."""
        self._compute, self._max_inputs = compute, max_inputs
        self._queue: deque[_QueuedRequest] = deque()
        self._thread = ThreadPoolExecutor(1)  # A model is not thread-safe.
        self._draining: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return sum(not request.future.done() for request in self._queue)

    async def submit(self, options: Hashable, inputs: list[Any]) -> Sequence[Any]:
        """Queue a request. Only requests with equal `options` are merged."""
        self._queue.append(request := _QueuedRequest(options, inputs, asyncio.get_running_loop().create_future()))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return await request.future

    async def _drain(self) -> None:
        while self._queue:
            batch = [self._queue.popleft()]
            room = self._max_inputs - len(batch[0].inputs)
            for _ in range(len(self._queue)):
                request = self._queue.popleft()
                if request.options == batch[0].options and len(request.inputs) <= room:
                    batch.append(request)
                    room -= len(request.inputs)
                else:
                    self._queue.append(request)
            if batch := [request for request in batch if not request.future.done()]:  # Others' clients have gone.
                await self._run(batch)

    async def _run(self, batch: list[_QueuedRequest]) -> None:
        inputs = [value for request in batch for value in request.inputs]
        job = asyncio.get_running_loop().run_in_executor(
            self._thread, without_truncation_warnings, self._compute, batch[0].options, inputs
        )
        await asyncio.wait([job])
        if error := job.exception():
            traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
            if len(batch) > 1:
                for request in batch:  # One by one, so that a bad request fails alone.
                    await self._run([request])
            elif not batch[0].future.done():
                batch[0].future.set_exception(error)
            return
        results, start = job.result(), 0
        for request in batch:
            if not request.future.done():
                request.future.set_result(results[start : start + len(request.inputs)])
            start += len(request.inputs)
