"""One OpenAI-compatible URL for all servers, to query the policy while it trains. Does not import torch."""

import hmac
import json
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import httpx

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.core.network import bracketed, family_of, ip_of
from vlm_grpo.generation.vllm.pool import GENERATE, Pool
from vlm_grpo.generation.vllm.remote import key_from

_KEY_VARIABLE = "VLM_GRPO_GATEWAY_KEY"
# Routes that change weights or pause a server are never forwarded.
_FORWARDED_ROUTES = {
    ("GET", "/v1/models"),
    *(("POST", path) for path in ("/v1/chat/completions", "/v1/completions", GENERATE)),
}
_SESSION_HEADERS = ("x-session-uid", "x-session-id", "x-request-id")
_MAX_BODY_BYTES = 256 << 20


class _Gateway(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, host: str, port: int, pool: Pool, key: str) -> None:
        self.address_family, self.pool, self.key = family_of(host), pool, key
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Gateway
    timeout = 600

    def do_GET(self) -> None:
        with suppress(ConnectionError, TimeoutError):  # the client has left
            self._handle()

    do_POST = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """The trainer's console is not a request log."""

    def _handle(self) -> None:
        length, key = self.headers.get("Content-Length", "0"), self.server.key
        if self.path == "/livez" or (self.path == "/readyz" and self.server.pool.live):
            self._answer(200, {"status": "ok"})
        elif self.path == "/readyz":
            self._refuse(503, "No server holds the policy's weights yet.")
        elif key and not hmac.compare_digest(
            self.headers.get("Authorization", "").encode(), f"Bearer {key}".encode()
        ):
            self._refuse(401, "The key is missing or wrong.")
        elif (self.command, self.path) not in _FORWARDED_ROUTES:
            self._refuse(404, "The gateway has no such route.")
        elif not length.isdecimal() or len(length) > 20 or "Transfer-Encoding" in self.headers:
            self._refuse(411, "The request needs a Content-Length.")
        elif int(length) > _MAX_BODY_BYTES:
            self._refuse(413, f"The request is over {_MAX_BODY_BYTES >> 20} MiB.")
        else:
            self._forward(self.rfile.read(int(length)))

    def _forward(self, body: bytes) -> None:
        pool = self.server.pool
        session = next(filter(None, map(self.headers.get, _SESSION_HEADERS)), None)
        while server := pool.server_for(session and session[:200]):
            headers = {"Content-Type": "application/json"}
            request = server.client.build_request(self.command, self.path, content=body, headers=headers)
            try:
                response = server.client.send(request, stream=True)
            except httpx.HTTPError:
                if pool.drop_if_dead(server):
                    continue
                return self._refuse(502, "The server did not answer.")
            with closing(response):
                if response.status_code < 500 or not pool.drop_if_dead(server):
                    return self._relay(response)
        return self._refuse(503, "No server holds the policy's weights yet.")

    def _relay(self, response: httpx.Response) -> None:
        self._begin(response.status_code, response.headers.get("Content-Type", "application/json"))
        with suppress(httpx.HTTPError):  # the client sees its reply break off
            for chunk in response.iter_bytes():
                self.wfile.write(chunk)

    def _refuse(self, status: int, message: str) -> None:
        self._answer(status, {"error": {"message": message, "code": status}})

    def _answer(self, status: int, value: Any) -> None:
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(value).encode())

    def _begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()


@contextmanager
def opened_gateway(config: VllmServerConfig, pool: Pool) -> Iterator[str]:
    """Yields the gateway's URL."""
    host, key = config.vllm_gateway_host, key_from(_KEY_VARIABLE)
    if not (key or host == "localhost" or getattr(ip_of(host), "is_loopback", False)):
        message = f"On {host!r} the gateway would let anyone on the network use the servers."
        raise InputError("vllm-gateway-failed", message, f"Set {_KEY_VARIABLE}, or remove --vllm_gateway_host.")
    try:
        gateway = _Gateway(host, config.vllm_gateway_port or 0, pool, key)
    except (OSError, UnicodeError, TypeError) as error:
        message = f"The gateway cannot listen on {host}, port {config.vllm_gateway_port} ({describe(error)})."
        raise InputError("vllm-gateway-failed", message, "Choose another port, or 0 for a free one.") from error
    with gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{bracketed(host)}:{gateway.server_port}"
        finally:
            gateway.shutdown()
