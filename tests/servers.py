"""A real server on loopback."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from functools import partial
from http.client import HTTPConnection
from types import MethodType
from unittest import mock

import openai
import uvicorn

from regraft.commands.serve import open_routes, serve_request
from regraft.generation.decoders import decoder
from regraft.generation.local import LocalSampler
from regraft.generation.sampling import sample_tokens
from regraft.serve.app import make_app
from regraft.serve.routes.policy import Completions


@contextmanager
def serving(folder, *settings, gate=None):
    """In a thread, which spares importing torch. Gives the port, the model, and the size of each batch."""
    request, sizes = serve_request(folder, settings), []
    routes = open_routes(request, "tiny")
    model = routes.model

    def record(size):
        sizes.append(size)
        if gate:
            gate.acquire(timeout=30) if isinstance(gate, threading.Semaphore) else gate.wait(30)

    if isinstance(routes, Completions):  # A policy's batch is its rows at one token.
        watch = partial(watched_samplers, before_step=lambda decoder: record(len(decoder.rows)))
        model.new_sampler = MethodType(lambda policy: watch(policy)(), model)  # An adapter's copy gets its own.
    else:
        compute = routes.compute
        routes.compute = lambda options, inputs: record(len(inputs)) or compute(options, inputs)
    server = uvicorn.Server(uvicorn.Config(make_app(routes, request.options.serve, None), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1], model, sizes
        finally:
            server.should_exit = True
            thread.join()


def watched_samplers(policy, before_step):
    """A stand-in for `policy.new_sampler`, which shows the decoder to `before_step` at each token."""

    def new_sampler():
        sampler = LocalSampler(policy.head)
        step = sampler.decoder.step
        sampler.decoder.step = lambda: before_step(sampler.decoder) or step()
        return sampler

    return new_sampler


def client(port, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=direct)


def call(port, route, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(
        "GET" if body is None else "POST", route, json.dumps(body) if isinstance(body, dict) else body, headers
    )
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def scripted(policy, text):
    """Makes the model write `text` in each reply, as far as a request's grammar allows that."""
    ids = policy.backbone.tokenizer.encode(text, add_special_tokens=False)

    def sample(rows, logits):
        logits = logits.clone()
        for row_logits, row in zip(logits, rows, strict=True):
            row_logits[ids[min(len(row.sample.ids), len(ids) - 1)]] += 100
        return sample_tokens(rows, logits)

    with mock.patch.object(decoder, "sample_tokens", sample):
        yield
