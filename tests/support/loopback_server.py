"""A server on loopback whose answers a test writes."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Call:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@contextmanager
def serving(answer):
    """Yields the URL and the calls so far. `answer(call)` gives a status and a JSON value."""
    calls = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            calls.append(
                call := Call(self.command, self.path, {k.lower(): v for k, v in self.headers.items()}, body)
            )
            status, value = answer(call)
            data = json.dumps(value).encode()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", calls
        finally:
            server.shutdown()


def chat(text, models=("tiny",), finish_reason="stop"):
    """The answers of a chat server that always says this, once whatever n asks for."""

    def answer(call):
        if call.path == "/v1/models":
            return 200, {"data": [{"id": name} for name in models]}
        return 200, {"choices": [{"message": {"content": text}, "finish_reason": finish_reason}]}

    return answer
