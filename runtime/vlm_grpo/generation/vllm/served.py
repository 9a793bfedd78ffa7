"""`vllm serve` servers as one backend. Every rank samples on them, and the main rank syncs them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, RunError, describe
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.vllm.backend import VllmOutput, VllmPrompt
from vlm_grpo.generation.vllm.gateway import opened_gateway
from vlm_grpo.generation.vllm.pool import Dispatcher, Pool
from vlm_grpo.generation.vllm.remote import Remote, RemoteError
from vlm_grpo.generation.vllm.router import Registrar
from vlm_grpo.generation.vllm.server_setup import checked_dtype
from vlm_grpo.generation.vllm.transfer import Stream, Transfer, layout_of
from vlm_grpo.generation.vllm.weights import Audit, Digests, Weights, digesting


@dataclass
class _Link:
    transfer: Transfer
    audit: Audit | None
    label: str | None = None  # of the last sync


class Servers:
    length_fix = "Start the servers with a larger --max-model-len."

    def __init__(
        self,
        config: VllmServerConfig,
        command: str,
        weights: Weights,
        world: World,
        stop: StopRequest,
        console: Console,
    ) -> None:
        self._config, self._command, self._weights, self._world = config, command, weights, world
        self._stop, self._console = stop, console
        self.prompt_fix = f"Start the servers with the learner's image settings: {command}"
        self._links: dict[Remote, _Link] = {}
        self._sent: Digests = {}
        self._registrar: Registrar | None = None

    @contextmanager
    def opened(self) -> Iterator["Servers"]:
        config, timeout = self._config, self._config.vllm_request_timeout
        with ExitStack() as stack:
            servers = [Remote(url, "VLLM_API_KEY", timeout) for url in config.vllm_server_urls]
            router = Remote(url, "VLM_GRPO_ROUTER_KEY", timeout) if (url := config.vllm_router_url) else None
            for remote in filter(None, [*servers, router]):
                stack.callback(remote.close)
            self._pool = Pool(servers, self._console.report, first=self._world.rank)
            self._dispatcher = Dispatcher(self._pool, router, config.vllm_retries, self._stop)
            for server in servers:
                stack.callback(self._disconnect, server)
            dtype = self._on_main(lambda: self._open_on_main(stack, router))
            self.dtype: torch.dtype = getattr(torch, dtype)
            self._layout = layout_of(self._weights.stream(self.dtype))
            yield self

    @contextmanager
    def ready(self, version: int) -> Iterator[None]:
        self._weights.version, self._sent = version, {}
        held = self._on_main(self._labels)
        live = []
        for server in [server for server in self._pool.servers if server.url in held]:
            is_current = held[server.url] == self._weights.label
            if is_current or self._world.run_and_gather(partial(self._sync_together, server, held[server.url]))[0]:
                live.append(server.url)
        if not live:
            raise self._unreachable(RunError)
        self._pool.admit(live)
        self._on_main(lambda: self._registrar.announce() if self._registrar else None)
        yield

    @contextmanager
    def sampling_batch(self) -> Iterator[None]:
        yield

    def run(self, queries: Sequence[VllmPrompt]) -> list[VllmOutput]:
        return self._dispatcher.run(queries)

    def _on_main(self, work: Callable[[], Any]) -> Any:
        """The main rank's result, or its failure, on every rank."""
        return self._world.run_and_gather(lambda: work() if self._world.is_main else None)[0]

    def _open_on_main(self, stack: ExitStack, router: Remote | None) -> str:
        """Returns the servers' precision."""
        if self._config.vllm_gateway_port is not None:
            url = stack.enter_context(opened_gateway(self._config, self._pool))
            self._console.say(f"Gateway: {url}/v1")
        self._console.say(f"Waiting for vLLM at {self._urls()}")
        if not (up := self._healthy(needed=len(self._pool.servers))):
            raise self._unreachable(InputError)
        try:
            dtype = checked_dtype(up[0], self._config, self._command)
        except RemoteError as error:
            raise self._unreachable(InputError) from error
        if router:
            self._registrar = stack.enter_context(closing(Registrar(router, self._pool, self._config)))
        return dtype

    def _healthy(self, needed: int) -> list[Remote]:
        """Wait until `needed` servers are healthy, or until the timeout. The others may join at a later sync."""
        deadline = time.monotonic() + self._config.vllm_server_timeout
        while (
            len(up := [s for s in self._pool.servers if s.is_healthy()]) < needed and time.monotonic() < deadline
        ):
            self._stop.check()
            time.sleep(1)
        return up

    def _labels(self) -> dict[str, str | None]:
        """The version of the weights on each server that answers. None if a server does not report it."""
        labels: dict[str, str | None] = {}
        up = self._healthy(needed=1)
        for server in self._pool.servers:
            if server in up:
                labels[server.url] = None
                with suppress(RemoteError, LookupError, TypeError):  # the sync that follows says what is wrong
                    labels[server.url] = server.get("/weight_info")["weight_version"]
            elif up:
                self._lose(server)
        return labels

    def _sync_together(self, server: Remote, held_label: str | None) -> bool:
        """False if the server died meanwhile. The other ranks only help to gather the weights."""
        stream = self._weights.stream(self.dtype)
        try:
            if self._world.is_main:
                self._sync(server, held_label, stream)
        except (RemoteError, RuntimeError, OSError) as error:
            if server.is_healthy():
                fix = (
                    "Read the server's log. The server must run the same model, on GPUs that the trainer does "
                    f"not use: {self._command}"
                )
                message = f"The weights did not reach {server.url} ({describe(error)})."
                raise RunError("vllm-sync-failed", message, fix) from error
            self._lose(server)
            return False
        finally:
            deque(stream, maxlen=0)
        return True

    def _sync(self, server: Remote, held_label: str | None, stream: Stream) -> None:
        link = self._links.get(server)
        if link is None or link.label != held_label:  # the server is new, or was restarted
            link = self._connect(server)
        server.post("/pause?mode=keep&clear_cache=false")  # the gateway's requests wait until /resume
        try:
            checked = self._weights.wants_checksums(is_first_sync=link.label is None)
            if checked and link.audit is None:
                server.post("/weight_checker", {"action": "reset"})
                link.audit = Audit(_checksums(server))
            sent = self._sent or {}  # one pass of hashing serves all servers
            link.transfer.send(
                digesting(stream, self.dtype, sent) if checked and not sent else stream, self._weights.label
            )
            link.label, self._sent = self._weights.label, sent
            self._reset_caches(server)
            if checked and link.audit:
                link.audit.verify(sent, _checksums(server), server.url)
        finally:
            server.post("/resume")

    def _connect(self, server: Remote) -> _Link:
        self._disconnect(server)
        if getattr(torch, dtype := checked_dtype(server, self._config, self._command)) != self.dtype:
            message = f"The server at {server.url} runs in {dtype}, unlike the first server."
            raise InputError("vllm-server-unfit", message, "Start all servers with the same --dtype.")
        self._links[server] = _Link(Transfer(server, self._layout), None)
        return self._links[server]

    def _reset_caches(self, server: Remote) -> None:
        if not server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
            raise RemoteError(server.url, "would not reset its prefix cache")
        server.post("/reset_encoder_cache")

    def _lose(self, server: Remote) -> None:
        self._disconnect(server)
        self._pool.report_lost(server)

    def _disconnect(self, server: Remote) -> None:
        if link := self._links.pop(server, None):
            link.transfer.close()

    def _unreachable(self, kind: type[InputError | RunError]) -> Exception:
        return kind(
            "vllm-unreachable", f"No vLLM server answers at {self._urls()}.", f"Start one: {self._command}"
        )

    def _urls(self) -> str:
        return ", ".join(server.url for server in self._pool.servers)


def _checksums(server: Remote) -> Digests:
    return server.post("/weight_checker", {"action": "checksum"})["checksums"]
