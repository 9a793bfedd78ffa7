"""HTTP calls to a vLLM server or a router. Does not import torch."""

import os
import socket
from typing import Any

import httpx

from vlm_grpo.config.vllm_settings import base_url
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.retries import HttpFailure

_CONNECT_SECONDS, _HEALTH_SECONDS = 10, 30
# A machine that loses power closes no connection. Keep-alive probes detect that within a minute,
# however long a reply may take.
_KEEP_ALIVE = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in (("TCP_KEEPIDLE", 30), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3))
    if hasattr(socket, name)
]


class RemoteError(HttpFailure):
    """The message never contains an API key."""

    def __init__(self, url: str, problem: str, status: int | None = None) -> None:
        super().__init__(f"{url} {problem}", status)


class Remote:
    def __init__(self, url: str, key_variable: str, timeout: float) -> None:
        self.url, self.key_variable = base_url(url), key_variable
        self._key = key_from(key_variable)
        self.client = httpx.Client(
            base_url=self.url,
            timeout=httpx.Timeout(timeout, connect=_CONNECT_SECONDS),
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            # With a transport of our own, no proxy from the environment comes between the machines of a cluster.
            transport=httpx.HTTPTransport(
                limits=httpx.Limits(max_connections=None, keepalive_expiry=2), socket_options=_KEEP_ALIVE
            ),
        )

    def close(self) -> None:
        self.client.close()

    def is_healthy(self, tries: int = 2) -> bool:
        try:
            self.send("GET", "/health", timeout=httpx.Timeout(_HEALTH_SECONDS, connect=_CONNECT_SECONDS))
        except RemoteError as error:
            # A server closes a connection after it has answered with an error, and the client may still reuse it.
            was_closed = isinstance(error.__cause__, (httpx.RemoteProtocolError, httpx.ReadError))
            return was_closed and tries > 1 and self.is_healthy(tries - 1)
        return True

    def get(self, path: str) -> Any:
        return self._json(self.send("GET", path))

    def post(self, path: str, body: Any = None, **options: Any) -> Any:
        return self._json(self.send("POST", path, json=body, **options))

    def send(self, method: str, path: str, **options: Any) -> httpx.Response:
        try:
            response = self.client.request(method, path, **options)
        except httpx.HTTPError as error:
            raise RemoteError(self.url, f"did not answer {path} ({type(error).__name__})") from error
        if not response.is_success:
            words = " ".join((response.text.replace(self._key, "***") if self._key else response.text).split())
            problem = f"answered {path} with status {response.status_code}: {words[:400]}"
            raise RemoteError(self.url, problem, response.status_code)
        return response

    def _json(self, response: httpx.Response) -> Any:
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise RemoteError(self.url, f"answered {response.url.path} with something other than JSON") from error


def key_from(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise InputError(
            "bad-value", f"{variable} contains characters that are not valid in an API key.", "Set it again."
        )
    return key
