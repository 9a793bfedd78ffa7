"""`vllm serve` servers as one backend. Every rank samples on all of them."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any

import torch

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError, RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.vllm.backend import VllmOutput, VllmPrompt
from vlm_grpo.generation.vllm.gateway import opened_gateway
from vlm_grpo.generation.vllm.pool import Dispatcher, Pool
from vlm_grpo.generation.vllm.remote import Remote, RemoteError
from vlm_grpo.generation.vllm.router import Registrar
from vlm_grpo.generation.vllm.server_setup import checked_dtype
from vlm_grpo.generation.vllm.server_sync import ServerSync
from vlm_grpo.generation.vllm.weights import Weights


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
            dtype = self._on_main(lambda: self._open_on_main(stack, router))
            self.dtype: torch.dtype = getattr(torch, dtype)
            sync = ServerSync(
                config, self._command, self._pool, self._weights, self.dtype, self._world, self._console.report
            )
            self._sync = stack.enter_context(closing(sync))
            yield self

    @contextmanager
    def ready(self, version: int) -> Iterator[None]:
        self._weights.version = version
        try:
            live = self._sync.run(self._on_main(self._labels))
            self._world.run_and_gather(lambda: self._require_any(live))
        except RunError as error:
            # A scheduler stops the servers and the ranks together. The stop is then the cause to report.
            if self._world.raised_on_all_ranks(error):
                self._world.run_and_gather(self._stop.check)
            raise
        self._weights.arrived_version = version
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
                self._pool.report_lost(server)
        return labels

    def _require_any(self, live: Sequence[str]) -> None:
        if not live:
            raise self._unreachable(RunError)

    def _unreachable(self, kind: type[InputError | RunError]) -> Exception:
        return kind(
            "vllm-unreachable", f"No vLLM server answers at {self._urls()}.", f"Start one: {self._command}"
        )

    def _urls(self) -> str:
        return ", ".join(server.url for server in self._pool.servers)
