"""A mock of the hub on loopback, which serves folders and fails on demand."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

COMMIT = "c" * 40


@contextmanager
def serving(folder, faults):
    """Yields its address. `faults` maps a file's name to a status and an error code, and may be changed meanwhile."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, name = self.path.partition("/resolve/")[2].partition("/")
            path = Path(folder, name)
            status, code = (200, None) if name and path.is_file() else (404, "EntryNotFound")
            status, code = faults.get(
                name, (status, code) if revision in ("main", COMMIT, "") else (404, "RevisionNotFound")
            )
            body = path.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}
            headers |= {"X-Repo-Commit": COMMIT if status == 200 or code else None, "X-Error-Code": code}
            for key, value in headers.items():
                if value is not None:
                    self.send_header(key, str(value))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
