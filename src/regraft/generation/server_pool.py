"""Rollout servers with vLLM's routes. Requests survive a server that stalls, dies or restarts.

An adapter is passed as its folder. The servers know it by the folder's name.
"""

import json
import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from regraft.core.errors import ServerError, summarize
from regraft.core.progress import log
from regraft.generation.http_client import KEY_VARIABLE, RequestFailed, request, with_retries
from regraft.generation.sampling import Sample

REQUESTS_PER_SERVER = 128  # The most concurrent requests to one server.
LOADING_HINT = (
    "Start vLLM with --enable-lora, a --max-lora-rank of at least adapter.rank, and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True; or `regraft serve` with serve.adapters. It must see the run's folder."
)


class RolloutServer:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self._timeout, self.is_down = url.rstrip("/").removesuffix("/v1"), timeout, False
        self._load_lock = threading.Lock()
        self._times_loaded = Counter[str]()  # By the adapter's name.
        self._load_error: Exception | None = None  # The error of the latest failed load.

    def complete(self, body: dict[str, Any], adapter: Path) -> Sample:
        for is_retry in (False, True):
            times_loaded = self._times_loaded[adapter.name] or self._load(adapter, 0)
            try:
                content = self._post("/v1/completions", body | {"model": adapter.name})
                break
            except RequestFailed as error:
                if error.status == 404 and not is_retry:  # It has restarted, and lost the adapter.
                    self._load(adapter, times_loaded)
                elif error.can_retry or error.status == 404:
                    raise
                else:
                    raise self._error(f"refuses a request: {error}") from None
        self.is_down = False
        with suppress(KeyError, IndexError, TypeError, ValueError):
            response = json.loads(content)
            [choice], model = response["choices"], response["model"]
            if model != adapter.name:
                raise self._error(f"answers as {model!r:.80}, without our adapter. {LOADING_HINT}")
            ids, logprobs = choice["token_ids"], list(map(float, choice["logprobs"]["token_logprobs"]))
            if len(ids) == len(logprobs) > 0:
                return Sample(ids, logprobs, ended=choice.get("finish_reason") == "stop")
        raise self._error(f"gives no token ids with their log-probabilities: {content!r:.200}")

    def unload(self, adapter: Path) -> None:
        if self._times_loaded.pop(adapter.name, 0):
            with suppress(RequestFailed):  # A server that is down has forgotten it anyway.
                self._post("/v1/unload_lora_adapter", {"lora_name": adapter.name}, min(self._timeout, 5))

    def _load(self, adapter: Path, times_loaded: int) -> int:
        """Load the adapter, unless another thread did so after the caller read `times_loaded`. Return the new count."""
        earlier_error = self._load_error
        with self._load_lock:
            # Threads that waited for the lock share a failure, or each would sit through a timeout in turn.
            if self._load_error and self._load_error is not earlier_error:
                raise self._load_error
            if self._times_loaded[adapter.name] == times_loaded:
                try:
                    self._request_load(adapter)
                except Exception as error:
                    self._load_error = error
                    raise
                self._times_loaded[adapter.name] += 1
            return self._times_loaded[adapter.name]

    def _request_load(self, adapter: Path) -> None:
        try:
            self._post("/v1/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter)})
        except RequestFailed as error:
            if error.can_retry and error.status != 500:  # vLLM answers 500 for an adapter that it cannot use.
                raise
            if "already been loaded" not in str(error):
                raise self._error(f"cannot load our adapter: {error} {LOADING_HINT}") from None

    def _post(self, route: str, body: dict[str, Any], timeout: float | None = None) -> bytes:
        return request(self.url + route, body, timeout or self._timeout, KEY_VARIABLE)

    def _error(self, problem: str) -> ServerError:
        return ServerError(f"The rollout server {self.url} {problem}")


class ServerPool:
    def __init__(self, urls: Sequence[str], timeout: float, retries: int) -> None:
        self.servers, self._retries = [RolloutServer(url, timeout) for url in urls], retries
        self._request_slots = threading.Semaphore(REQUESTS_PER_SERVER * len(urls))
        self.closed = threading.Event()

    def complete(self, body: dict[str, Any], adapter: Path, preferred: int) -> Sample:
        """Try server `preferred % len(servers)` first, and then the others. Servers that are down go last."""
        with self._request_slots:
            first = preferred % len(self.servers)
            servers = sorted(self.servers[first:] + self.servers[:first], key=lambda server: server.is_down)
            try:
                return with_retries(partial(_try_each_server, servers, body, adapter), self._retries, self.closed)
            except RequestFailed as error:
                hint = f"It was tried {self._retries + 1} times; see rollout.server_retries."
                raise ServerError(f"{error} {hint}") from None

    def unload(self, adapter: Path) -> None:
        for server in self.servers:
            server.unload(adapter)


def _try_each_server(servers: list[RolloutServer], body: dict[str, Any], adapter: Path) -> Sample:
    for server in servers:
        try:
            return server.complete(body, adapter)
        except RequestFailed as error:
            failure = f"The rollout server {server.url} does not answer ({summarize(error)})."
            if not server.is_down:
                server.is_down = True
                log.warning("%s Trying again.", failure)
    raise RequestFailed(failure)
