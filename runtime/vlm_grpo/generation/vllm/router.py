"""Tells an external router which servers it may use, in XTuner's protocol. Does not import torch."""

import threading
from contextlib import suppress

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.findings import RunError
from vlm_grpo.core.retries import retrying
from vlm_grpo.generation.vllm.pool import Pool
from vlm_grpo.generation.vllm.remote import Remote, RemoteError

_POLL_SECONDS = 1
_CALL_SECONDS = 10


class Registrar:
    def __init__(self, router: Remote, pool: Pool, config: VllmServerConfig) -> None:
        self._router, self._pool, self._config = router, pool, config
        self._registered: set[Remote] = set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()

    def announce(self) -> None:
        """Call after a sync. Every server is registered again, because the router may have been restarted."""
        try:
            retrying(self._config.vllm_retries)(self._register_all)
        except RemoteError as error:
            fix = f"Check --vllm_router_url, --vllm_router_register_path and {self._router.key_variable}."
            raise RunError("vllm-router-failed", f"The router at {error}", fix) from error

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        for server in list(self._registered):
            with suppress(RemoteError):  # a router that is gone sends nothing to them
                self._remove(server)

    def _register_all(self) -> None:
        with self._lock:
            for server in self._registered - set(self._pool.live):
                self._remove(server)
            for server in self._pool.live:
                self._tell(self._config.vllm_router_register_path, server, is_active=True)
                self._registered.add(server)

    def _watch(self) -> None:
        """A server that fails is removed. It may come back with old weights, so only a sync registers it again."""
        while not self._closed.wait(_POLL_SECONDS):
            with self._lock, suppress(RemoteError):  # the next poll tries again
                for server in [server for server in self._registered if not server.is_healthy()]:
                    self._pool.report_lost(server)
                    self._remove(server)

    def _remove(self, server: Remote) -> None:
        self._tell(self._config.vllm_router_remove_path, server)
        self._registered.discard(server)

    def _tell(self, path: str, server: Remote, **more: bool) -> None:
        body = {"rank": self._pool.servers.index(server), "url": server.url, **more}
        self._router.send("POST", path, json=body, timeout=_CALL_SECONDS)
