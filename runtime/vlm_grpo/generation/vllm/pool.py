"""Tracks which servers are alive with current weights, and assigns groups to them. Does not import torch."""

import base64
import io
import itertools
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
from PIL import Image

from vlm_grpo.core.findings import Finding, RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.retries import retrying
from vlm_grpo.generation.vllm.backend import VllmCompletion, VllmOutput, VllmPrompt
from vlm_grpo.generation.vllm.remote import Remote, RemoteError

_MAX_SESSIONS = 100_000  # the gateway's clients can name any number


class Pool:
    """Safe to use from several threads."""

    def __init__(self, servers: Sequence[Remote], report: Callable[[Finding], None], first: int = 0) -> None:
        self.servers = list(servers)
        self.live: list[Remote] = []
        self._report = report
        self._session_turns, self._other_turns = itertools.count(first), itertools.count()
        self._assigned: dict[str, Remote] = {}
        self._lock = threading.Lock()

    def admit(self, urls: Collection[str]) -> None:
        with self._lock:
            self.live = [server for server in self.servers if server.url in urls]
            self._assigned.clear()  # a sync has emptied the prefix caches, so any server will do

    def server_for(self, session: str | None) -> Remote | None:
        """A session keeps its server while that server is alive. Other requests are assigned round-robin."""
        with self._lock:
            if not self.live:
                return None
            assigned = self._assigned.get(session or "")
            if assigned not in self.live:
                turn = next(self._session_turns if session else self._other_turns)
                assigned = self.live[turn % len(self.live)]
                if session and len(self._assigned) < _MAX_SESSIONS:
                    self._assigned[session] = assigned
            return assigned

    def drop_if_dead(self, server: Remote) -> bool:
        """Call after a failed request. The last server is never dropped, so that requests can retry it."""
        if server in self.live and server.is_healthy():
            return False
        with self._lock:
            if self.live == [server]:
                return False
            self.live = [other for other in self.live if other is not server]
            self.report_lost(server)
        return True

    def report_lost(self, server: Remote) -> None:
        message = f"The server at {server.url} does not answer, so the others take its work."
        fix = "Read its log and start it again. It rejoins at the next sync."
        self._report(Finding("warning", "vllm-server-dropped", message, fix))


# Sending queries to the servers or their router, with retries.

GENERATE = "/inference/v1/generate"
_REQUESTS_AT_ONCE = 256  # per rank


class Dispatcher:
    def __init__(self, pool: Pool, router: Remote | None, retries: int, stop: StopRequest) -> None:
        self._pool, self._router, self._retries, self._stop = pool, router, retries, stop
        self._urls: dict[int, str] = {}
        self._places = threading.Semaphore(_REQUESTS_AT_ONCE)  # each request holds a file descriptor

    def run(self, queries: Sequence[VllmPrompt]) -> list[VllmOutput]:
        if not queries:
            return []
        abandoned = threading.Event()
        if len(queries) == 1 and self._stop.is_in_background:  # a turn of an episode, which has its own thread
            return [self._ask(queries[0], abandoned)]
        # Unlike an executor's threads, these do not block the exit while a server is still generating.
        with ThreadPool(min(len(queries), _REQUESTS_AT_ONCE)) as threads:
            images = {id(image): image for query in queries for image in query.images}
            threads.map(self._url_of, images.values())
            pending = threads.map_async(lambda query: self._ask(query, abandoned), queries, chunksize=1)
            try:
                while not pending.ready():
                    self._stop.check()
                    pending.wait(0.2)
                return pending.get()
            finally:
                abandoned.set()

    def _url_of(self, image: Image.Image) -> str:
        """Kept as long as the image is, because every turn of an episode sends the earlier images again."""
        if (url := self._urls.get(id(image))) is None:
            url = self._urls[id(image)] = _data_url(image)
            weakref.finalize(image, self._urls.pop, id(image), None)
        return url

    def _ask(self, query: VllmPrompt, abandoned: threading.Event) -> VllmOutput:
        body = {
            "token_ids": query.token_ids,
            "content_parts": [{"type": "image_url", "url": self._url_of(image)} for image in query.images] or None,
            "sampling_params": query.sampling,
            "return_token_ids": True,
        }
        attempts = retrying(self._retries, abandoned)
        try:
            with self._places:
                if self._stop.is_in_background:  # the wait may have been long
                    self._stop.check()
                return attempts(self._send, body, query)
        except RemoteError as error:
            abandoned.set()
            fix = "Read the server's log, restart it and resume. If it is slow, raise --vllm_request_timeout."
            message = f"{error}, on try {attempts.statistics['attempt_number']}."
            raise RunError("vllm-unreachable", message, fix) from error

    def _send(self, body: dict[str, Any], query: VllmPrompt) -> VllmOutput:
        """If the server is dead and others are alive, the request goes to one of them and no retry is counted."""
        while True:
            target = self._router or self._pool.server_for(query.session)
            assert target  # the pool keeps its last server
            try:
                return _answer(
                    target, target.post(GENERATE, body, headers={"x-session-uid": query.session}), query
                )
            except RemoteError as error:
                if not error.is_transient:
                    raise _refused(error, target, query) from error
                if self._router or not self._pool.drop_if_dead(target):
                    raise


def _data_url(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1, transparency=None)
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _answer(source: Remote, reply: Any, query: VllmPrompt) -> VllmOutput:
    try:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        complete = [choice for choice in choices if choice["finish_reason"] in ("stop", "length")]
        if len(complete) != query.sampling.get("n", 1):
            raise RemoteError(source.url, "returned an incomplete reply")
        return VllmOutput(list(reply["prompt_token_ids"]), list(map(_choice, complete)))
    except (LookupError, TypeError, ValueError) as error:
        raise RemoteError(source.url, "answered with something other than vLLM's tokens", 200) from error


def _choice(choice: Any) -> VllmCompletion:
    experts = choice.get("routed_experts")
    return VllmCompletion(
        choice["token_ids"],
        [entry["logprob"] for entry in choice["logprobs"]["content"]],
        [span["version"] for span in choice["weight_versions"] or () for _ in range(span["start"], span["end"])],
        np.load(io.BytesIO(base64.b64decode(experts)), allow_pickle=False) if experts else None,
    )


def _refused(error: RemoteError, target: Remote, query: VllmPrompt) -> RunError:
    fixes = {
        401: f"Set {target.key_variable} to its key.",
        403: "Start the servers with --enable-scale-out.",
        404: f"A router must pass {GENERATE} on to the servers.",
    }
    otherwise = "Check the servers' --max-model-len, --max-num-seqs and --limit-mm-per-prompt."
    return RunError(
        "vllm-refused", str(error), fixes.get(error.status or 0, otherwise), query.origin.file, query.origin.line
    )
