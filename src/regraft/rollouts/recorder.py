"""The server that users' agents call. Each rollout has a URL and a key, and its calls are queued for the run."""

import hmac
import secrets
import socket
import threading
from collections.abc import Callable
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from regraft.generation.policy import Policy
from regraft.generation.settings import Decoding
from regraft.serve.app import make_app
from regraft.serve.routes.base import Refusal
from regraft.serve.routes.completion_requests import SamplingBody
from regraft.serve.routes.completion_responses import Ticket
from regraft.serve.routes.policy import Completions
from regraft.serve.settings import ServeSettings

OnCall = Callable[[Ticket], None]
_on_call: ContextVar[OnCall] = ContextVar("on_call")  # That of the rollout whose request is being read.


class RolloutRoutes(Completions):
    def decoding(self, body: SamplingBody) -> Decoding:
        """The run's distribution. An agent may only end a reply sooner."""
        asked, run = super().decoding(body), self.options.rollout
        limits = filter(None, (asked.max_new_tokens, run.max_new_tokens))
        stops = list(dict.fromkeys([*run.stop, *asked.stop]))
        decoding: Decoding = run.updated({"max_new_tokens": min(limits, default=None), "stop": stops})
        return decoding


class Recorder:
    waiting = 0  # No call is refused for a full queue, since the run limits how many there are.

    def __init__(self, policy: Policy, decoding: Decoding) -> None:
        limits, decoding = (
            ServeSettings(),
            Decoding.parse({key: getattr(decoding, key) for key in Decoding.model_fields}),
        )
        self.routes = RolloutRoutes(policy, "policy", SimpleNamespace(serve=limits, rollout=decoding))
        self._app = make_app(self.routes, limits, None, self)
        self._rollouts: dict[str, tuple[str, OnCall]] = {}  # By the first part of its URL's path: its key and callback.
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        options: dict[str, Any] = {"lifespan": "off", "interface": "asgi3", "timeout_graceful_shutdown": 1}
        config = uvicorn.Config(self._route, log_config=None, log_level="critical", timeout_keep_alive=3600, **options)
        self._server = uvicorn.Server(config)
        threading.Thread(target=self._server.run, args=([listener],), daemon=True).start()

    def open(self, on_call: OnCall) -> tuple[str, str]:
        """A new rollout's URL and key. `on_call` is called in the server's thread."""
        name, key = secrets.token_hex(8), secrets.token_urlsafe(24)
        self._rollouts[name] = key, on_call
        return f"http://127.0.0.1:{self._port}/{name}/v1", key

    def revoke(self, url: str) -> None:
        self._rollouts.pop(url.split("/")[-2], None)

    def submit(self, body: Any) -> Ticket:
        _on_call.get()(ticket := Ticket(body))
        return ticket

    def close(self) -> None:
        self._server.should_exit = True

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, _, path = scope["path"][1:].partition("/")
        key, on_call = self._rollouts.get(name, ("", None))
        token = Headers(scope=scope).get("authorization", "").partition(" ")[2]
        if not (on_call and hmac.compare_digest(token.encode("latin-1"), key.encode())):
            refusal = Refusal(401, "Call the `base_url` of a running rollout, with its `api_key`.")
            await JSONResponse(refusal.as_json(), refusal.status)(scope, receive, send)
            return
        _on_call.set(on_call)
        await self._app({**scope, "path": f"/{path}"}, receive, send)
