"""Brings the learner's weights to all servers at the same time, and checks that they arrived.

The weights are gathered once. Every rank then has them, so the servers are divided among the ranks.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.pool import ThreadPool

import torch

from vlm_grpo.config.components import VllmServerConfig
from vlm_grpo.core.findings import Finding, InputError, RunError, describe
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.vllm.pool import Pool
from vlm_grpo.generation.vllm.remote import Remote, RemoteError
from vlm_grpo.generation.vllm.server_setup import allows_partial_updates, checked_dtype
from vlm_grpo.generation.vllm.transfer import SYNC_ERRORS, Transfer, layout_of, send_to_all
from vlm_grpo.generation.vllm.weights import PROBE_SAMPLING, PROBE_TEXT, Audit, Digests, Weights


@dataclass(eq=False)
class _Link:
    """What the sending rank knows about one server."""

    server: Remote
    transfer: Transfer | None = None
    audit: Audit | None = None
    label: str | None = None  # of the last complete sync
    takes_trained_only: bool = False
    checksums: Digests = field(default_factory=dict)
    is_lost: bool = False
    is_suspect: bool = False

    def close(self) -> None:
        if self.transfer:
            self.transfer.close()
        self.transfer = self.audit = self.label = None

    def read_checksums(self) -> None:
        self.checksums = self.server.post("/weight_checker", {"action": "checksum"})["checksums"]


class ServerSync:
    """All ranks construct this, and call `run`, together."""

    def __init__(
        self,
        config: VllmServerConfig,
        command: str,
        pool: Pool,
        weights: Weights,
        dtype: torch.dtype,
        world: World,
        report: Callable[[Finding], None],
    ) -> None:
        self._config, self._command, self._pool, self._weights = config, command, pool, weights
        self._dtype, self._world, self._report = dtype, world, report
        self._links = [_Link(server) for server in pool.servers[world.rank :: world.size]]
        self._complete = self._trained = layout_of(weights.stream(dtype))
        if config.use_peft and weights.are_checked:
            self._trained = layout_of(weights.stream(dtype, trained_only=True))

    def run(self, held: Mapping[str, str | None]) -> list[str]:
        """`held` has the label of each server that answers. Returns the servers that hold the current weights."""
        if set(held.values()) <= {self._weights.label}:
            return list(held)
        label = self._weights.label
        links = [link for link in self._links if held.get(link.server.url, label) != label]
        for link in links:
            link.is_lost = False
        # If the sync fails, the servers stay paused, because their weights may be half written.
        self._on_each(links, lambda link: self._begin(link, held[link.server.url]))
        new = [link for link in links if link.label is None]
        self._send(links, trained_only=not self._any(links, lambda link: not link.takes_trained_only))
        self._try_trained_only([link for link in new if link.takes_trained_only])
        self._on_each(links, _reset_caches_and_resume)
        if self._weights.are_checked:
            self._check(links)
        lost = self._world.gather([link.server.url for link in links if link.is_lost])
        for server in self._pool.servers:
            if any(server.url in urls for urls in lost):
                self._pool.report_lost(server)
        return [url for url in held if not any(url in urls for urls in lost)]

    def close(self) -> None:
        for link in self._links:
            link.close()

    def _begin(self, link: _Link, held_label: str | None) -> None:
        server = link.server
        if is_new := link.label is None or link.label != held_label:  # the server may have been restarted
            link.close()
            if getattr(torch, dtype := checked_dtype(server, self._config, self._command)) != self._dtype:
                message = f"The server at {server.url} runs in {dtype}, unlike the first server."
                raise InputError("vllm-server-unfit", message, "Start all servers with the same --dtype.")
            link.transfer = Transfer(server, self._weights.device)
            link.takes_trained_only = self._trained != self._complete and allows_partial_updates(server)
        server.post("/pause?mode=keep&clear_cache=false")  # requests wait until /resume
        if is_new and self._weights.are_checked:
            server.post("/weight_checker", {"action": "reset"})
            link.read_checksums()
            link.audit = Audit(link.checksums)

    def _send(self, links: Sequence[_Link], trained_only: bool) -> None:
        trained_only = trained_only and not self._any(links, lambda link: link.label is None)
        layout, label = self._trained if trained_only else self._complete, self._weights.label

        def send() -> None:
            live = {link: link.transfer for link in links if link.transfer}
            stream = self._weights.stream(self._dtype, trained_only)
            for link, error in zip(live, send_to_all(list(live.values()), stream, layout, label), strict=True):
                link.label = label
                if error:
                    self._fail(link, error)

        self._world.run_and_gather(send)

    def _try_trained_only(self, links: Sequence[_Link]) -> None:
        """Sends the trained weights once more, alone. That must leave every checksum of the server as it is.

        After an update, vLLM rearranges the weights of some kernels, even of those that it did not receive.
        """
        if not self._any(links, lambda _: True):
            return
        self._on_each(links, _Link.read_checksums)
        before = {link: link.checksums for link in links}
        self._send(links, trained_only=True)
        self._on_each(links, _Link.read_checksums)
        for link in links:
            link.takes_trained_only = link.checksums == before[link]
        if self._any(links, lambda link: not link.takes_trained_only):
            message = "vLLM changes other weights when it gets only the trained ones, so every sync sends all."
            self._report(Finding("note", "vllm-full-sync", message, "None needed."))
            self._send(links, trained_only=False)

    def _check(self, links: Sequence[_Link]) -> None:
        weights = self._weights

        def probe(link: _Link) -> None:
            assert link.audit
            is_probed = not weights.is_asynchronous
            is_unchanged = is_probed and link.audit.probe_is_unchanged(_probe(link.server)) and weights.has_changed
            link.is_suspect = is_unchanged or weights.checksums_are_due or not link.audit.has_verified

        def verify(link: _Link, sent: Digests) -> None:
            assert link.audit
            link.read_checksums()
            link.audit.verify(sent, link.checksums, link.server.url)

        self._on_each(links, probe)
        suspects = [link for link in links if link.is_suspect]
        if self._any(suspects, lambda _: True):
            self._on_each(suspects, partial(verify, sent=weights.digests(self._dtype, wanted=bool(suspects))))

    def _any(self, links: Sequence[_Link], condition: Callable[[_Link], bool]) -> bool:
        """Whether a live server of any rank meets the condition."""
        return any(self._world.gather(any(condition(link) for link in links if not link.is_lost)))

    def _on_each(self, links: Sequence[_Link], work: Callable[[_Link], None]) -> None:
        live = [link for link in links if not link.is_lost]

        def work_on_own() -> None:
            with ThreadPool(max(1, len(live))) as threads:
                threads.map(partial(self._attempt, work), live, chunksize=1)

        self._world.run_and_gather(work_on_own)

    def _attempt(self, work: Callable[[_Link], None], link: _Link) -> None:
        try:
            work(link)
        except SYNC_ERRORS as error:
            self._fail(link, error)

    def _fail(self, link: _Link, error: Exception) -> None:
        """The run goes on without a server that has died. Any other failure stops it."""
        if link.server.is_healthy():
            fix = (
                "Read the server's log. The server must run the same model, on GPUs that the trainer does "
                f"not use: {self._command}"
            )
            message = f"The weights did not reach {link.server.url} ({describe(error)})."
            raise RunError("vllm-sync-failed", message, fix) from error
        link.is_lost = True
        link.close()


def _reset_caches_and_resume(link: _Link) -> None:
    if not link.server.post("/reset_prefix_cache?reset_running_requests=true")["success"]:
        raise RemoteError(link.server.url, "would not reset its prefix cache")
    link.server.post("/reset_encoder_cache")
    link.server.post("/resume")


def _probe(server: Remote) -> float:
    (choice,) = server.post("/v1/completions", {"prompt": PROBE_TEXT, **PROBE_SAMPLING})["choices"]
    return float(choice["logprobs"]["token_logprobs"][0])
