"""Writing to the run folder from several ranks, while training goes on."""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from vlm_grpo.distributed.world import World

_POLL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 0.5
_GRACE_SECONDS = 10  # after a failure, how long the main rank waits for other ranks' jobs without a heartbeat


class Abandoned(Exception):
    """The main rank has stopped waiting for another rank's job."""


def is_shared(folder: Path, world: World) -> bool:
    """Whether all ranks see the same folder. All ranks call this together."""
    if world.size == 1:
        return True
    probe = folder / world.broadcast(f".shared-{secrets.token_hex(8)}")
    world.run_and_gather(lambda: probe.touch() if world.is_main else None)
    is_seen = all(world.gather(probe.exists()))
    if world.is_main:
        probe.unlink()
    return is_seen


class Background:
    """Runs one job at a time on a thread. A job calls no collective."""

    def __init__(self, name: str, world: World) -> None:
        self._name, self._world, self._started = name, world, 0
        self._thread = ThreadPoolExecutor(1, "writer")
        self._job: Future[Any] | None = None
        self._gives_up, self._is_closing = threading.Event(), False

    def start(self, job: Callable[[], Any]) -> None:
        """All ranks call this together, after `finish`."""
        assert self._job is None
        self._started += 1
        self._job = self._thread.submit(job)
        if not self._world.is_main:
            threading.Thread(target=self._send_heartbeats, args=[self._job], daemon=True).start()

    @property
    def has_job(self) -> bool:
        return self._job is not None

    def _send_heartbeats(self, job: Future[Any]) -> None:
        with suppress(RuntimeError):  # if the store is gone, the watchdog reports that
            while wait([job], _HEARTBEAT_SECONDS).not_done:
                self._world.post(f"{self._name}/heartbeat", True)

    def is_done(self) -> bool:
        """Whether the job has ended on all ranks, or has failed on one. All ranks call this together."""
        if self._job is None:
            return True
        is_done = self._job.done()
        states = self._world.gather([is_done, is_done and self._job.exception() is not None])
        return all(done for done, _ in states) or any(failed for _, failed in states)

    def finish(self) -> list[Any]:
        """Waits, and returns each rank's result. If the job failed on any rank, all ranks raise that failure."""
        if (job := self._job) is None:
            return []
        while not self.is_done():  # each round counts as progress, so a slow disk is not taken for a stall
            if job.done():
                time.sleep(_POLL_SECONDS)
            wait([job], _POLL_SECONDS)
        self._gives_up.set()
        self._job = None
        try:
            return self._world.run_and_gather(
                lambda: None if isinstance(job.exception(), Abandoned) else job.result()
            )
        finally:
            self._gives_up.clear()

    def close(self) -> None:
        """Lets this rank's job end. It needs no other rank, so it also works after one has died."""
        self._is_closing = True
        self._thread.shutdown()

    def results_on_main(self, own: Any) -> list[Any] | None:
        """Each rank's job calls this once. The main rank waits for all the values, and the others get None."""
        world, prefix = self._world, f"{self._name}/{self._started}"
        if not world.is_main:
            world.post(f"{prefix}/{world.rank}", own)
            return None
        seconds_left: float = _GRACE_SECONDS
        while (others := world.take([f"{prefix}/{rank}" for rank in range(1, world.size)])) is None:
            if self._is_closing:
                is_heard = world.take([f"{self._name}/heartbeat"])
                seconds_left = _GRACE_SECONDS if is_heard else seconds_left - _POLL_SECONDS
            if self._gives_up.wait(_POLL_SECONDS) or seconds_left < 0:
                raise Abandoned
        return [own, *others]
