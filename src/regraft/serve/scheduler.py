"""The server's client of the sampler: it submits requests as they arrive, in the model's thread."""

import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from regraft.generation.local import LocalSampler
from regraft.generation.policy import Policy
from regraft.generation.sampler import Until
from regraft.generation.sampling import SampleRequest
from regraft.serve.routes.completion_responses import Ticket
from regraft.serve.routes.policy import Completions
from regraft.serve.routes.weights import ControlBody

MAX_QUEUED_ROWS = 256  # With this many rows in the sampler's queue, further requests wait before they are tokenized.


class Scheduler:
    def __init__(self, routes: Completions) -> None:
        self._routes = routes
        self._arrived: deque[Ticket] = deque()
        self._submitted: list[Ticket] = []
        self._sampler: LocalSampler | None = None
        self._thread = ThreadPoolExecutor(1)  # A model is not thread-safe.

    @property
    def waiting(self) -> int:
        """The requests that have not wholly joined the running batch."""
        queued_rows = set(sampler.queue) if (sampler := self._sampler) else set()
        queued = [ticket for ticket in self._submitted if ticket.rows[-1] in queued_rows]
        return sum(not ticket.is_cancelled for ticket in [*self._arrived, *queued])

    def submit(self, body: Any) -> Ticket:
        self._arrived.append(ticket := Ticket(body))
        self._thread.submit(self._work)
        return ticket

    def _work(self) -> None:
        while ticket := self._next_ticket():
            with ticket.model.new_sampler() as self._sampler:
                try:
                    self._run_batch(self._sampler, ticket.model)
                except Exception as error:
                    self._fail_batch(error, queued_rows=set(self._sampler.queue))
            self._submitted, self._sampler = [], None

    def _run_batch(self, sampler: LocalSampler, model: Policy) -> None:
        """Run one model's batch. Requests keep their order, so one for another adapter waits until it ends."""
        while True:
            queued_rows = len(sampler.queue)
            while queued_rows < MAX_QUEUED_ROWS and (ticket := self._next_ticket()) and ticket.model is model:
                self._submitted.append(self._arrived.popleft())
                for row in ticket.rows:
                    sampler.submit(row)
                queued_rows += len(ticket.rows)
            if sampler.is_idle:
                return
            for row in (row for ticket in self._submitted if ticket.is_cancelled for row in ticket.rows):
                row.cancelled = True
            self._submitted = [ticket for ticket in self._submitted if not (ticket.is_cancelled or ticket.is_answered)]
            sampler.step(Until.NEXT_TOKEN)

    def _fail_batch(self, error: Exception, queued_rows: set[SampleRequest]) -> None:
        """Send the error to the running requests, and put those that were only queued back in line."""
        traceback.clear_frames(error.__traceback__)  # They hold the batch's memory.
        for ticket in reversed(self._submitted):
            if queued_rows.issuperset(ticket.rows):
                self._arrived.appendleft(ticket)
            elif not ticket.is_answered:
                ticket.send(error)

    def _next_ticket(self) -> Ticket | None:
        """The first request that has rows to sample. It stays in line, and those before it are answered or dropped."""
        while self._arrived:
            ticket = self._arrived[0]
            if isinstance(ticket.body, ControlBody) and self._sampler:  # It waits for the running batch to end.
                return None
            try:
                if not (ticket.rows or ticket.is_cancelled):
                    self._routes.start(ticket)
                if ticket.rows and not ticket.is_cancelled:
                    return ticket
            except Exception as error:  # One bad request fails alone.
                ticket.send(error)
            self._arrived.popleft()
        return None
