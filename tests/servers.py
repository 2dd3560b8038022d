"""A real server on loopback."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from regraft.app.loading import Request
from regraft.app.serve.app import make_app
from regraft.app.serve.settings import serve_options


@contextmanager
def serving(folder, *settings, gate=None):
    """In a thread, which spares importing torch. Gives the port, the model, and the size of each batch."""
    request, sizes = Request(folder, {}, settings, serve_options), []
    model = request.open()
    endpoint = request.kind.endpoint(model, "tiny", request.options)
    compute = endpoint.compute
    endpoint.compute = lambda options, items: (
        sizes.append(len(items)),
        gate and gate.wait(30),
        compute(options, items),
    )[2]
    server = uvicorn.Server(uvicorn.Config(make_app(endpoint, request.options.serve, None), log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1], model, sizes
        finally:
            server.should_exit = True
            thread.join()
