"""Feeds requests to a running batch in the model's thread, and carries its events back."""

import asyncio
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from regraft.serve.batcher import QueueFull
from regraft.serve.routes.base import Generating


class Ticket:
    """One request. It is a `Client` to the model's thread."""

    def __init__(self, body: Any) -> None:
        self.body, self.is_gone, self.is_answered = body, False, False
        self._events: asyncio.Queue[Any] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()

    def send(self, event: Any) -> None:
        self.is_answered = event is None or isinstance(event, Exception)
        if not self.is_gone:
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def next(self) -> Any:
        if isinstance(event := await self._events.get(), Exception):
            raise event
        return event


class Scheduler:
    def __init__(self, routes: Generating, most_waiting: int) -> None:
        self._routes, self._most_waiting = routes, most_waiting
        self._new: deque[Ticket] = deque()
        self._started: list[Ticket] = []
        self._rows: deque[Any] = deque()  # Those of the last ticket to start that have not joined the batch.
        self._thread = ThreadPoolExecutor(1)  # One, since a model is not for two threads at once.

    @property
    def waiting(self) -> int:
        return sum(not ticket.is_gone for ticket in list(self._new)) + bool(self._rows)

    def submit(self, body: Any) -> Ticket:
        if self.waiting >= self._most_waiting:
            raise QueueFull
        self._new.append(ticket := Ticket(body))
        self._thread.submit(self._work)
        return ticket

    def _work(self) -> None:
        try:
            self._routes.run(self._waiting_rows)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
            for ticket in self._started:
                if not ticket.is_answered:
                    ticket.send(error)
        self._started.clear()
        self._rows.clear()

    def _waiting_rows(self) -> deque[Any]:
        if self._rows and self._started[-1].is_gone:
            self._rows.clear()
        while self._new and not self._rows:
            ticket = self._new.popleft()
            try:
                self._rows.extend([] if ticket.is_gone else self._routes.start(ticket))
                self._started = [*(own for own in self._started if not (own.is_gone or own.is_answered)), ticket]
            except Exception as error:  # So that one bad request fails alone.
                ticket.send(error)
        return self._rows
