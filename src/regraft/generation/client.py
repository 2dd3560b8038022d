"""A client for inference servers that speak vLLM's routes. It outlasts one that stalls, dies or starts again."""

import json
import os
import threading
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.error import HTTPError
from urllib.request import OpenerDirector, ProxyHandler, Request, build_opener, getproxies

from regraft.core.errors import ServerError, summarize
from regraft.core.progress import log
from regraft.core.redaction import hide

KEY_VARIABLE = "REGRAFT_API_KEY"
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
REQUESTS_AT_ONCE = 128  # For each server.
TO_LOAD = (
    "Start vLLM with --enable-lora, a --max-lora-rank of at least adapter.rank, and "
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True; or `regraft serve` with serve.adapters. It must see the run's folder."
)


class Adapter(NamedTuple):
    name: str  # Follows from its weights, so a server never has other weights under it.
    folder: Path


class Refused(Exception):
    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"{status}: {said}")
        self.status, self.may_pass = status, status >= 500 or status in (408, 429)


class Servers:
    def __init__(self, urls: Sequence[str], timeout: float, retries: int) -> None:
        self.urls, self._timeout, self._retries = (
            [url.rstrip("/").removesuffix("/v1") for url in urls],
            timeout,
            retries,
        )
        self._running = threading.Semaphore(REQUESTS_AT_ONCE * len(urls))
        self._loading = {url: threading.Lock() for url in self.urls}
        self._loads: dict[tuple[str, str], int] = defaultdict(int)  # How often each server was given each adapter.
        self._failures: dict[str, Exception] = {}  # Each server's latest, at loading.
        self._down: set[str] = set()
        self.closed = threading.Event()

    def complete(self, body: dict[str, Any], adapter: Adapter, first: int) -> dict[str, Any]:
        """The one choice, from the server at `first`, or else from the others in turn."""
        with self._running:
            turn = first % len(self.urls)
            urls = sorted(self.urls[turn:] + self.urls[:turn], key=lambda url: url in self._down)
            for attempt in range(self._retries + 1):
                for url in urls:
                    try:
                        return self.complete_at(url, body, adapter)
                    except (Refused, OSError, HTTPException) as error:
                        failure = f"The rollout server {url} does not answer ({summarize(error)})."
                        if url not in self._down:
                            self._down.add(url)
                            log.warning("%s Trying again.", failure)
                if attempt == self._retries or self.closed.wait(min(FIRST_PAUSE * 2**attempt, LONGEST_PAUSE)):
                    break
            raise ServerError(f"{failure} It was tried {attempt + 1} times; see rollout.server_retries.")

    def complete_at(self, url: str, body: dict[str, Any], adapter: Adapter) -> dict[str, Any]:
        for is_last in (False, True):
            loads = self._loads[url, adapter.name] or self._load(url, adapter, 0)
            try:
                answer = self._post(url, "/v1/completions", body | {"model": adapter.name})
            except Refused as refusal:
                if refusal.status == 404 and not is_last:  # It has started again.
                    self._load(url, adapter, loads)
                    continue
                if refusal.may_pass or refusal.status == 404:
                    raise
                raise ServerError(f"The rollout server {url} refuses a request: {refusal}") from None
            break
        self._down.discard(url)
        with suppress(KeyError, IndexError, TypeError, ValueError):
            found = json.loads(answer)
            [choice], served = found["choices"], found["model"]
            if served != adapter.name:
                raise ServerError(f"The rollout server {url} answers as {served!r:.80}, without our adapter. {TO_LOAD}")
            if len(choice["token_ids"]) == len(list(map(float, choice["logprobs"]["token_logprobs"]))) > 0:
                return dict(choice)
        raise ServerError(f"The rollout server {url} gives no token ids with their log-probabilities: {answer!r:.200}")

    def unload(self, adapter: Adapter) -> None:
        for url in self.urls:
            if self._loads.pop((url, adapter.name), 0):
                with suppress(Refused, OSError, HTTPException):  # One that is down has forgotten it anyway.
                    self._post(url, "/v1/unload_lora_adapter", {"lora_name": adapter.name}, min(self._timeout, 5))

    def _load(self, url: str, adapter: Adapter, known: int) -> int:
        """Unless another thread has done so since it was loaded for the `known`th time."""
        earlier = self._failures.get(url)
        with self._loading[url]:
            if self._failures.get(url) is not earlier:  # Or each that waited here would wait out a timeout of its own.
                raise self._failures[url]
            if self._loads[url, adapter.name] == known:
                try:
                    self._ask_to_load(url, adapter)
                except Exception as error:
                    self._failures[url] = error
                    raise
                self._loads[url, adapter.name] += 1
            return self._loads[url, adapter.name]

    def _ask_to_load(self, url: str, adapter: Adapter) -> None:
        try:
            self._post(url, "/v1/load_lora_adapter", {"lora_name": adapter.name, "lora_path": str(adapter.folder)})
        except Refused as refusal:
            if refusal.may_pass and refusal.status != 500:  # vLLM says 500 of an adapter that it cannot use.
                raise
            if "already been loaded" not in str(refusal):
                raise ServerError(f"The rollout server {url} cannot load our adapter: {refusal} {TO_LOAD}") from None

    def _post(self, url: str, route: str, body: dict[str, Any], timeout: float | None = None) -> bytes:
        return call(url + route, body, timeout or self._timeout, KEY_VARIABLE)


def call(url: str, body: dict[str, Any] | None, timeout: float, key_variable: str) -> bytes:
    """With no body, a GET. The key is sent to that URL alone, and not where it redirects."""
    request = Request(url, None if body is None else json.dumps(body).encode(), {"content-type": "application/json"})
    if key := os.environ.get(key_variable, "").strip():
        request.add_unredirected_header("authorization", f"Bearer {key}")
    try:
        with _opener().open(request, timeout=timeout) as response:
            return bytes(response.read())
    except HTTPError as error:
        with error:
            hint = f"Set {key_variable} to the server's key. " if error.code in (401, 403) else ""
            raise Refused(error.code, hint + hide(error.read(4096).decode(errors="replace"))[:600]) from None


@cache
def _opener() -> OpenerDirector:
    """Plain HTTP is to the user's own machines, which no proxy should stand before."""
    return build_opener(ProxyHandler({scheme: own for scheme, own in getproxies().items() if scheme == "https"}))
