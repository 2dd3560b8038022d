"""The HTTP side: the key, the limits, and errors in OpenAI's shape."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from regraft.core.errors import DataError, RegraftError, SettingsError, summarize
from regraft.generation.http_client import KEY_VARIABLE
from regraft.serve.batcher import Batcher
from regraft.serve.media import MediaReader
from regraft.serve.routes.base import BatchedRoutes, Body, Refusal
from regraft.serve.routes.completion_responses import Ticket
from regraft.serve.routes.policy import Completions
from regraft.serve.routes.transcriptions import TranscriptionBody, read_form
from regraft.serve.scheduler import Scheduler
from regraft.serve.settings import ServeSettings

SECONDS_FOR_A_BODY = 30  # Or a stalled upload would hold up the shutdown for ever.
LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def make_app(routes: BatchedRoutes | Completions, limits: ServeSettings, key: str | None, queue: Any = None) -> FastAPI:
    """A `queue` takes the requests in place of the server's own scheduler."""
    body_types = {route: body_type for body_type in routes.bodies for route in body_type.routes}

    async def refuse_web_pages(request: Request) -> None:
        """Refuse requests from web pages, which can reach this machine and read the answer by DNS rebinding."""
        host, origin = request.headers.get("host", ""), request.headers.get("origin")
        if origin is not None and origin.partition("://")[2] != host:
            raise Refusal(403, f"Requests from web pages need a key. Start the server with {KEY_VARIABLE} set.")
        if not (limits.public or LOOPBACK_HOST.fullmatch(host)):
            raise Refusal(403, f"This server answers only as localhost. Start it with {KEY_VARIABLE} set.")

    async def no_route(request: Request, error: Any) -> Response:
        message = f"This model answers POST {', '.join(body_types)}."
        return await _error_response(request, Refusal(error.status_code, message))

    app = FastAPI(
        openapi_url=None,
        exception_handlers={Refusal: _error_response, HTTPException: no_route},
        dependencies=[] if key else [Depends(refuse_web_pages)],
    )
    started = int(time.time())
    if queue is None:
        queue = Scheduler(routes) if isinstance(routes, Completions) else Batcher(routes.compute, limits.max_inputs)
    reader = MediaReader(routes)

    def authorize(request: Request) -> None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(token.encode("latin-1"), key.encode())):
            raise Refusal(401, "This server needs its API key, as `Authorization: Bearer KEY`.")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": reader.waiting + queue.waiting}

    def describe(name: str) -> dict[str, Any]:
        precision = {"precision": routes.model.precision} if isinstance(routes, Completions) else {}
        return {"id": name, "object": "model", "created": started, "owned_by": "regraft", **precision}

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        authorize(request)
        return {"object": "list", "data": list(map(describe, list(routes.models)))}

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> dict[str, Any]:
        authorize(request)
        if limits.adapters and name not in routes.models:  # Otherwise any name means the one model, as in a request.
            raise Refusal(404, f"model {name!r:.80} is not loaded.", "model")
        return describe(name if name in routes.models else routes.name)

    async def submit(body: Body) -> Response:
        if reader.waiting + queue.waiting >= limits.max_queue:
            raise Refusal(429, f"{limits.max_queue} requests are waiting already. Try again shortly.")
        await reader.read(body)
        return await (_generate(queue, body) if isinstance(routes, Completions) else _compute(queue, routes, body))

    async def respond(request: Request) -> Response:
        authorize(request)
        body_type = body_types[request.url.path]
        content = await _read_body(request, routes.max_body_bytes(body_type))
        is_form = body_type is TranscriptionBody
        body = _parse(body_type, await read_form(request.headers, bytes(content)) if is_form else content or {})
        field = body.inputs_field
        if (count := body.count_inputs()) > limits.max_inputs:
            raise Refusal(413, f"{count} inputs are over the limit of {limits.max_inputs}.", field)
        try:
            return await _while_connected(request, submit(body))
        except SettingsError as error:  # Its first word names the field.
            raise Refusal(400, str(error), str(error).partition(" ")[0]) from None
        except DataError as error:
            raise Refusal(400, f"{field}: {error}", field) from None
        except RegraftError as error:
            raise Refusal(500, str(error)) from None

    for route in body_types:
        app.post(route)(respond)
    return app


async def _compute(batcher: Batcher, routes: Any, body: Any) -> Response:
    outputs = await batcher.submit(*routes.read(body))
    truncated = sum(output.truncated for output in outputs)
    headers = {"x-regraft-inputs-cut": str(truncated)} if truncated else {}
    return JSONResponse(routes.response(body, outputs), 200, headers)


async def _generate(scheduler: Scheduler, body: Any) -> Response:
    ticket = scheduler.submit(body)
    try:
        first_event = await ticket.receive()  # Raises if the request is refused, so a stream has not begun.
        if isinstance(first_event, Response):
            return first_event
        return _EventStream(ticket) if body.stream else JSONResponse(first_event)
    except BaseException:
        ticket.is_cancelled = True
        raise


class _EventStream(StreamingResponse):
    def __init__(self, ticket: Ticket) -> None:
        self._ticket = ticket
        super().__init__(self._events(), media_type="text/event-stream")

    async def __call__(self, *arguments: Any) -> None:
        try:
            await super().__call__(*arguments)
        finally:
            self._ticket.is_cancelled = True

    async def _events(self) -> AsyncIterator[str]:
        try:
            while event := await self._ticket.receive():
                yield event
                await asyncio.sleep(0)  # So that a client who has gone is noticed, however many events wait.
        except Exception as error:  # The status has been sent already, so the error must be an event.
            yield f"data: {json.dumps(Refusal(500, summarize(error)).as_json())}\n\n"


async def _while_connected(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Cancel the work if the client goes. Once the body is read, that is all that `receive` can report."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=499)
    finally:
        working.cancel()
        leaving.cancel()


async def _read_body(request: Request, limit: int) -> bytearray:
    too_large, body = Refusal(413, f"The body is over the limit of {limit:,} bytes."), bytearray()
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    try:
        async with asyncio.timeout(SECONDS_FOR_A_BODY):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise Refusal(408, f"The body did not arrive within {SECONDS_FOR_A_BODY} seconds.") from None
    except ClientDisconnect:
        raise Refusal(400, "The body broke off.") from None
    return body


def _parse(body_type: type[Body], body: bytearray | dict[str, Any]) -> Any:
    try:
        return body_type.model_validate(body) if isinstance(body, dict) else body_type.model_validate_json(body)
    except ValidationError as error:
        deepest = max(error.errors(include_input=False)[:8], key=lambda problem: len(problem["loc"]))
        # pydantic's locations also name the members of a union, which mean nothing to a client.
        field = ".".join(str(key) for key in deepest["loc"] if "[" not in str(key) and key != "str")[:200]
        reason = deepest["msg"]
        if deepest["type"] == "extra_forbidden":
            reason = "This server does not take that field"
            reason += " at that value" if field in body_type.neutral_values else ""
        raise Refusal(400, f"{field or 'The body'}: {reason}.", field.partition(".")[0] or None) from None


async def _error_response(request: Request, refusal: Any) -> Response:
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(refusal.status)
    return JSONResponse(refusal.as_json(), refusal.status, headers)
