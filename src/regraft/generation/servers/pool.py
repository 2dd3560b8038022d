"""Several rollout servers. Requests survive one that stalls, dies or restarts."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from regraft.core.calling import spawn_thread
from regraft.core.errors import ServerError, summarize
from regraft.core.progress import log
from regraft.generation.http_client import RequestFailed, with_retries
from regraft.generation.servers.server import RolloutServer

T = TypeVar("T")
REQUESTS_PER_SERVER = 128  # The most concurrent requests to one server.


class ServerPool:
    def __init__(self, servers: Sequence[RolloutServer], retries: int) -> None:
        self.servers, self._retries = list(servers), retries
        self.running: set[Future[Any]] = set()
        self._request_slots = threading.Semaphore(REQUESTS_PER_SERVER * len(servers))
        self._closed = threading.Event()

    def submit(self, action: Callable[[RolloutServer], T], preferred: int) -> Future[T]:
        """In a thread, try server `preferred % len(servers)`, and then the others. Servers that are down go last."""
        self.running.add(future := spawn_thread(partial(self._run, action, preferred)))
        future.add_done_callback(self.running.discard)
        return future

    def close(self) -> None:
        self._closed.set()
        for server in self.servers:
            server.close()

    def _run(self, action: Callable[[RolloutServer], T], preferred: int) -> T:
        with self._request_slots:
            first = preferred % len(self.servers)
            servers = sorted(self.servers[first:] + self.servers[:first], key=lambda server: server.is_down)
            try:
                return with_retries(partial(self._try_each, servers, action), self._retries, self._closed)
            except RequestFailed as error:
                hint = f"It was tried {self._retries + 1} times; see rollout.server_retries."
                raise ServerError(f"{error} {hint}") from None

    def _try_each(self, servers: list[RolloutServer], action: Callable[[RolloutServer], T]) -> T:
        failure = "The run has ended."
        for server in servers:
            try:
                if not self._closed.is_set():
                    return action(server)
            except RequestFailed as error:
                failure = f"The rollout server {server.url} does not answer ({summarize(error)})."
                if not server.is_down:
                    server.is_down = True
                    log.warning("%s Trying again.", failure)
        raise RequestFailed(failure)
