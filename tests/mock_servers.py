"""Stand-ins for vLLM 0.36 and SGLang 1.0, written from their source. Each has a real `regraft serve` behind it."""

import json
import threading
from contextlib import contextmanager, nullcontext
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from servers import call


class Proxy:
    """Passes requests on. `meddle(route, body)` may change the body, or give a status and an answer of its own."""

    def __init__(self, port, meddle=None):
        self.port, self.meddle, self.requests = port, meddle, []
        # A mock's label is apart from its weights, so neither may change within a request.
        self._lock = nullcontext() if type(self) is Proxy else threading.Lock()

    def handle(self, route, body):
        self.requests.append((route, body))
        with self._lock:
            return (self.meddle and self.meddle(route, body)) or self.answer(route, body)

    def answer(self, route, body):
        return call(self.port, route, body)

    def bodies(self, route):
        return [body for asked, body in self.requests if asked == route]

    def reload(self, folder):
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        return call(self.port, "/collective_rpc", body)


class Vllm(Proxy):
    """With its default flags, but for LoRA and the routes of VLLM_SERVER_DEV_MODE."""

    is_paused, version, context, max_rank = False, "default", 64, 16

    def answer(self, route, body):
        if route == "/v1/models":
            base, *adapters = call(self.port, route)[1]["data"]
            cards = [{"id": base["id"], "max_model_len": self.context}, *({"id": card["id"]} for card in adapters)]
            return 200, {"data": [card | {"owned_by": "vllm"} for card in cards]}
        if route in ("/pause?mode=wait", "/resume"):
            self.is_paused = route != "/resume"
        elif route == "/update_weight_version":  # A reload alone leaves the label as it was.
            self.version = body["new_version"]
        elif route == "/collective_rpc":
            status, answer = super().answer(route, body)
            return (200, {"results": [None]}) if status == 200 else (500, answer)
        elif route == "/v1/load_lora_adapter":
            rank = json.loads(Path(body["lora_path"], "adapter_config.json").read_text())["r"]
            if rank > self.max_rank:
                return 500, {"error": {"message": f"LoRA rank {rank} is greater than max_lora_rank {self.max_rank}."}}
        elif route == "/v1/completions":
            return self.complete(body)
        return super().answer(route, body)

    def complete(self, body):
        if self.is_paused:
            return 503, {}
        if len(body.get("stop", ())) > 4:
            return 400, {"error": {"message": "List should have at most 4 items"}}
        status, answer = call(self.port, "/v1/completions", body)
        for span in (span for choice in answer.get("choices", ()) for span in choice.get("weight_versions", ())):
            span["version"] = self.version
        return status, answer


class Sglang(Proxy):
    name, version, context = "tiny", "default", 64

    def answer(self, route, body):
        if route == "/v1/models":
            adapters = [{"id": card["id"], "parent": self.name} for card in call(self.port, route)[1]["data"][1:]]
            cards = [{"id": self.name, "root": self.name, "max_model_len": self.context}, *adapters]
            return 200, {"data": [card | {"owned_by": "sglang"} for card in cards]}
        if route in ("/load_lora_adapter", "/unload_lora_adapter"):
            status, _ = call(self.port, f"/v1{route}", body)
            return 200 if status == 200 else 400, {"success": status == 200}
        if route == "/update_weights_from_disk":
            if self.reload(body["model_path"])[0] != 200:
                return 400, {"success": False}
            self.name, self.version = body["model_path"], body.get("weight_version", self.version)
            return 200, {"success": True}
        return self.complete(body) if route == "/v1/completions" else (404, {"detail": "Not Found"})

    def complete(self, body):
        if body.get("top_k") == 0:
            return 400, {"message": "top_k must be -1 (disable) or at least 1, got 0."}
        if len(body["prompt"]) + body["max_tokens"] > self.context:
            return 400, {"message": "Requested token count exceeds the model's maximum context length."}
        body = {key: value for key, value in body.items() if key != "structured_outputs"}  # It ignores unknown fields.
        if "ebnf" in body:
            body["structured_outputs"] = {"grammar": body.pop("ebnf")}
        adapter = body["model"].partition(":")[2]  # Any other name runs the base.
        status, answer = call(self.port, "/v1/completions", body | {"model": adapter or "tiny"})
        if status == 404:
            return 400, {"message": f"Got LoRA adapter that has never been loaded: {adapter}"}
        return status, answer | {"model": body["model"], "metadata": {"weight_version": self.version}}


@contextmanager
def listening(proxy):
    """Gives its port."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, answer = proxy.handle(self.path, json.loads(content) if content else None)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_GET = do_POST

        def log_message(self, *arguments): ...

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

        def handle_error(self, *arguments): ...

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
