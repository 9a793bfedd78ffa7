"""Queries sent to the servers or their router, and sent again where one fails."""

import base64
import io
import threading
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np
from PIL import Image

from vlm_grpo.findings import RunError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rollout.vllm.backend import Answer, Choice, Query
from vlm_grpo.rollout.vllm.pool import Pool
from vlm_grpo.rollout.vllm.remote import Remote, RemoteError, pause_after

GENERATE = "/inference/v1/generate"
_REQUESTS_AT_ONCE = 256  # of one rank


class Dispatcher:
    def __init__(self, pool: Pool, router: Remote | None, retries: int, stop: StopRequest) -> None:
        self._pool, self._router, self._retries, self._stop = pool, router, retries, stop

    def run(self, queries: Sequence[Query]) -> list[Answer]:
        if not queries:
            return []
        abandoned = threading.Event()
        # Unlike an executor's, these threads do not hold up the exit while a server is still writing.
        with ThreadPool(min(len(queries), _REQUESTS_AT_ONCE)) as threads:
            images = {id(image): image for query in queries for image in query.images}
            urls = dict(zip(images, threads.map(_data_url, images.values()), strict=True))
            pending = threads.map_async(lambda query: self._ask(query, urls, abandoned), queries, chunksize=1)
            try:
                while not pending.ready():
                    self._stop.check()
                    pending.wait(0.2)
                return pending.get()
            finally:
                abandoned.set()

    def _ask(self, query: Query, urls: dict[int, str], abandoned: threading.Event) -> Answer:
        body = {
            "token_ids": query.token_ids,
            "content_parts": [{"type": "image_url", "url": urls[id(image)]} for image in query.images] or None,
            "sampling_params": query.sampling,
            "return_token_ids": True,
        }
        failures = 0
        while True:
            target = self._router or self._pool.server_for(query.session)
            assert target  # the pool keeps its last server
            try:
                return _answer(
                    target, target.post(GENERATE, body, headers={"x-session-uid": query.session}), query
                )
            except RemoteError as error:
                if not error.may_pass:
                    raise _refused(error, target, query) from error
                if not self._router and self._pool.drop_if_dead(target):
                    continue
                if failures == self._retries or abandoned.wait(pause_after(failures)):
                    abandoned.set()
                    fix = "Read its log, restart it and resume. If it is slow, raise --vllm_request_timeout."
                    raise RunError("vllm-unreachable", f"{error}, on try {failures + 1}.", fix) from error
                failures += 1


def _data_url(image: Image.Image) -> str:
    stream = io.BytesIO()
    image.save(stream, "PNG", compress_level=1, transparency=None)
    return f"data:image/png;base64,{base64.b64encode(stream.getvalue()).decode()}"


def _answer(source: Remote, reply: Any, query: Query) -> Answer:
    try:
        choices = sorted(reply["choices"], key=lambda choice: choice["index"])
        whole = [choice for choice in choices if choice["finish_reason"] in ("stop", "length")]
        if len(whole) != query.sampling.get("n", 1):
            raise RemoteError(source.url, "broke off a reply")
        return Answer(list(reply["prompt_token_ids"]), list(map(_choice, whole)))
    except (LookupError, TypeError, ValueError) as error:
        raise RemoteError(source.url, "answered with something other than vLLM's tokens", 200) from error


def _choice(choice: Any) -> Choice:
    experts = choice.get("routed_experts")
    return Choice(
        choice["token_ids"],
        [entry["logprob"] for entry in choice["logprobs"]["content"]],
        {span["version"] for span in choice["weight_versions"] or ()},
        np.load(io.BytesIO(base64.b64decode(experts)), allow_pickle=False) if experts else None,
    )


def _refused(error: RemoteError, target: Remote, query: Query) -> RunError:
    fixes = {
        401: f"Set {target.key_variable} to its key.",
        403: "Start the servers with --enable-scale-out.",
        404: f"A router must pass {GENERATE} on to the servers.",
    }
    otherwise = "Check the servers' --max-model-len, --max-num-seqs and --limit-mm-per-prompt."
    return RunError(
        "vllm-refused", str(error), fixes.get(error.status or 0, otherwise), query.origin.file, query.origin.line
    )
