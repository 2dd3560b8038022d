"""The HTTP client for all inference servers: one request, and its retries."""

import json
import os
import ssl
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar
from urllib.request import getproxies, proxy_bypass

import httpx

from regraft.core.errors import summarize
from regraft.core.redaction import hide

T = TypeVar("T")
KEY_VARIABLE = "REGRAFT_API_KEY"  # The API key of the user's own servers.
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30
MAX_REDIRECTS = 10
_ssl_context = cache(ssl.create_default_context)  # It uses the system's certificates.


class RequestFailed(Exception):
    def __init__(self, message: str, status: int | None = None, can_retry: bool = True) -> None:
        super().__init__(message)
        self.status, self.can_retry = status, can_retry


def request(url: str, body: dict[str, Any] | None, timeout: float, key_variable: str) -> bytes:
    """POST the `body`, or GET if there is none. The key goes to this URL alone, never to where it redirects."""
    key, content = os.environ.get(key_variable, "").strip(), None if body is None else json.dumps(body).encode()
    if not (key.isascii() and key.isprintable()):  # httpx's error would quote it.
        raise RequestFailed(f"{key_variable} has a character that no HTTP header may have", can_retry=False)
    try:
        response = _send(address := httpx.URL(url), content, key, timeout)
        for _ in range(MAX_REDIRECTS):
            would_resend_body = content is not None and response.status_code in (307, 308)
            if would_resend_body or not response.has_redirect_location:
                break
            address, content = address.join(response.headers["location"]), None
            response = _send(address, None, "", timeout)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol, ValueError) as error:
        raise RequestFailed(summarize(error), can_retry=False) from None
    except httpx.RequestError as error:
        raise RequestFailed(summarize(error)) from None
    if response.is_success:
        return response.content
    status, text = response.status_code, hide(response.content[:4096].decode(errors="replace"))[:600]
    hint = f"Set {key_variable} to the server's key. " if status in (401, 403) else ""
    raise RequestFailed(f"{status}: {hint}{text}", status, can_retry=status >= 500 or status in (408, 429))


def with_retries(attempt: Callable[[], T], retries: int, cancelled: threading.Event | None = None) -> T:
    """Retry `attempt`, doubling the pause each time, until it succeeds, retries run out or `cancelled` is set."""
    cancelled = cancelled or threading.Event()
    for retry in range(retries):
        try:
            return attempt()
        except RequestFailed as error:
            if not error.can_retry or cancelled.wait(min(FIRST_PAUSE * 2**retry, LONGEST_PAUSE)):
                raise
    return attempt()


def _send(url: httpx.URL, content: bytes | None, key: str, timeout: float) -> httpx.Response:
    """Send on a bare transport, since an `httpx.Client` would keep cookies, log each URL, and proxy plain HTTP."""
    headers = {"content-type": "application/json", "user-agent": "regraft"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    method, extensions = "GET" if content is None else "POST", {"timeout": httpx.Timeout(timeout).as_dict()}
    outgoing = httpx.Request(method, url, headers=headers, content=content, extensions=extensions)
    with httpx.HTTPTransport(verify=_ssl_context(), proxy=_proxy_for(url)) as transport:
        response = transport.handle_request(outgoing)
        response.read()
    return response


def _proxy_for(url: httpx.URL) -> str | None:
    """The proxy for an HTTPS URL. Plain HTTP gets none: it goes to the user's machines, with a readable key."""
    if url.scheme != "https" or not (proxy := getproxies().get("https")) or proxy_bypass(url.netloc.decode()):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
