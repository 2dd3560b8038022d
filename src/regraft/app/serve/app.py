"""The HTTP side: the key, the limits, and errors in OpenAI's shape."""

import asyncio
import hmac
import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from regraft.app.serve.batcher import Batcher, QueueFull
from regraft.app.serve.settings import ServeSettings
from regraft.errors import DataError, RegraftError, SettingsError
from regraft.tasks.routes import Endpoint

SECONDS_FOR_A_BODY = 30  # Or a stalled upload would hold up the shutdown for ever.


class Refusal(Exception):
    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        self.status, self.message, self.field = status, message, field


def make_app(endpoint: Endpoint, limits: ServeSettings, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None, exception_handlers={Refusal: _refuse, HTTPException: _no_route})
    app.state.routes = ", ".join(endpoint.routes)
    batcher, started = Batcher(endpoint.compute, limits.max_inputs, limits.max_queue), int(time.time())

    def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if key and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())):
            raise Refusal(401, "This server needs its API key, as `Authorization: Bearer KEY`.")

    @app.get("/health")
    async def health() -> dict[str, Any]:
        return {"status": "ok", "waiting": batcher.waiting}

    @app.get("/v1/models")
    async def models(request: Request) -> dict[str, Any]:
        authorize(request)
        return {
            "object": "list",
            "data": [{"id": endpoint.name, "object": "model", "created": started, "owned_by": "regraft"}],
        }

    async def respond(request: Request) -> Response:
        authorize(request)
        body = _parse(endpoint, await _read(request, limits.max_body_bytes))
        if (count := endpoint.count(body)) > limits.max_inputs:
            raise Refusal(413, f"{count} inputs are over the limit of {limits.max_inputs}.", endpoint.field)
        try:
            results = await batcher.submit(*endpoint.ask(body))
        except QueueFull:
            raise Refusal(429, f"{limits.max_queue} requests are waiting already. Try again shortly.") from None
        except SettingsError as error:
            raise Refusal(400, str(error), str(error).partition(" ")[0]) from None
        except DataError as error:
            raise Refusal(400, f"{endpoint.field}: {error}", endpoint.field) from None
        except RegraftError as error:
            raise Refusal(500, str(error)) from None
        answer, cut = endpoint.answer(body, results), sum(result.cut for result in results)
        headers = {"x-regraft-inputs-cut": str(cut)} if cut else {}
        if isinstance(answer, str):
            return Response(answer, 200, headers, "text/event-stream")
        return JSONResponse(answer, 200, headers)

    for route in endpoint.routes:
        app.post(route)(respond)
    return app


async def _read(request: Request, limit: int) -> bytearray:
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


def _parse(endpoint: Endpoint, body: bytearray) -> Any:
    try:
        return endpoint.body.model_validate_json(body)
    except ValidationError as error:
        problem = max(error.errors(include_input=False)[:8], key=lambda found: len(found["loc"]))
        place = ".".join(str(part) for part in problem["loc"] if "[" not in str(part) and part != "str")[:200]
        reason = "This server does not take that field" if problem["type"] == "extra_forbidden" else problem["msg"]
        raise Refusal(400, f"{place or 'The body'}: {reason}.", place.partition(".")[0] or None) from None


async def _refuse(request: Request, refusal: Any) -> Response:
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    error = {"message": refusal.message, "type": kind, "param": refusal.field, "code": None}
    headers = {429: {"retry-after": "1"}, 401: {"www-authenticate": "Bearer"}}.get(refusal.status)
    return JSONResponse({"error": error}, refusal.status, headers)


async def _no_route(request: Request, error: Any) -> Response:
    return await _refuse(request, Refusal(error.status_code, f"This model answers POST {request.app.state.routes}."))
