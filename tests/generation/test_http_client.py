"""Where a request and its key go, and what is tried again."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from regraft.generation import http_client
from regraft.generation.http_client import RequestFailed, with_retries

post = partial(http_client.request, body={}, timeout=30, key_variable="TEST_KEY")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "made-up")
    monkeypatch.setattr(http_client, "FIRST_PAUSE", 0)
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@contextmanager
def server(*responses):
    """Gives its address, and the method and the key of each request. A response is a status and any location."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.append((self.command, self.headers["authorization"]))
            status, *locations = responses[min(len(seen), len(responses)) - 1]
            self.send_response(status)
            for location in locations:
                self.send_header("location", location)
            self.end_headers()
            self.wfile.write(b"text")

        do_GET = do_CONNECT = do_POST

        def log_message(self, *arguments): ...

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{running.server_port}", seen
        finally:
            running.shutdown()


def test_no_redirect_carries_the_key_or_the_body():
    with server([200]) as (other, elsewhere), server([303, "/next"], [302, f"http://{other}"]) as (address, seen):
        assert post(f"http://{address}") == b"text"
        assert (seen, elsewhere) == ([("POST", "Bearer made-up"), ("GET", None)], [("GET", None)])
    with server([200]) as (other, elsewhere), server([307, f"http://{other}"]) as (address, _):
        with pytest.raises(RequestFailed, match="307"):
            post(f"http://{address}")
        assert not elsewhere


def test_only_https_uses_a_proxy_and_the_proxy_never_sees_the_key(monkeypatch):
    with server([502]) as (proxy, proxied), server([200]) as (address, seen):
        for name in ("http_proxy", "https_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy)
        assert post(f"http://{address}") == b"text" and not proxied
        with pytest.raises(RequestFailed, match="502"):
            post(f"https://{address}")
        assert (proxied, len(seen)) == ([("CONNECT", None)], 1)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(RequestFailed):  # The server speaks no TLS.
            post(f"https://{address}", timeout=1)
        assert len(proxied) == 1


@pytest.mark.parametrize(
    ("status", "attempts", "message"),
    [(503, 3, "503: text"), (429, 3, "429: text"), (400, 1, "400: text"), (401, 1, "401: Set TEST_KEY to the")],
)
def test_only_a_failure_that_may_pass_is_tried_again(status, attempts, message):
    with server([status]) as (address, seen), pytest.raises(RequestFailed, match=message):
        with_retries(partial(post, f"http://{address}"), 2)
    assert len(seen) == attempts


@pytest.mark.parametrize("key", ["made-up\nsecond-line", "made-up-\u00e9"])
def test_a_key_that_cannot_be_a_header_is_refused_and_not_shown(monkeypatch, key):
    monkeypatch.setenv("TEST_KEY", key)
    with server([200]) as (address, seen), pytest.raises(RequestFailed, match="TEST_KEY") as failure:
        post(f"http://{address}")
    assert "made-up" not in str(failure.value) and not seen
