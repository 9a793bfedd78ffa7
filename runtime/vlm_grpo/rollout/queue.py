"""One rank's groups that are being sampled in the background, or that wait for their step."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.models.device import use_in_this_thread
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.worker import RolloutTask, RolloutWorker

_CLOSE_SECONDS = 10


class _IdleTimer:
    """Adds up the time in which no thread is sampling."""

    def __init__(self) -> None:
        self._lock, self._busy = threading.Lock(), 0
        self._seconds, self._since = 0.0, time.perf_counter()

    def add_busy(self, change: int) -> None:
        with self._lock:
            now = time.perf_counter()
            self._seconds += 0.0 if self._busy else now - self._since
            self._busy, self._since = self._busy + change, now

    def take(self) -> float:
        self.add_busy(0)
        with self._lock:
            seconds, self._seconds = self._seconds, 0.0
        return seconds


class _BackgroundClock(Stopwatch):
    def __init__(self, idle: _IdleTimer) -> None:
        super().__init__()
        self._idle = idle

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self._idle.add_busy(name == "sample")
        try:
            yield
        finally:
            self._idle.add_busy(-(name == "sample"))


@dataclass(frozen=True)
class _Entry:
    job: Future[list[Group]]
    index: int

    @property
    def is_finished(self) -> bool:
        return self.job.done() and self.job.exception() is None


class RolloutQueue:
    """A rollout worker whose tasks can be started early. Only the training thread calls its methods.

    `make_worker` must return a worker that shares no encoder with any other.
    """

    def __init__(self, make_worker: Callable[[], RolloutWorker], stop: StopRequest, device: torch.device) -> None:
        self._make_worker, self._stop, self._device = make_worker, stop, device
        stop.make_other_threads_background()
        self._free_workers: list[RolloutWorker] = []
        self._entries: dict[RolloutTask, _Entry] = {}
        self.idle = _IdleTimer()

    def start(self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int) -> None:
        """Samples and scores, on a new thread, those tasks that the queue does not have yet."""
        if not (new := [task for task in tasks if task not in self._entries]):
            return
        job: Future[list[Group]] = Future()
        worker = self._free_workers.pop() if self._free_workers else self._make_worker()

        def work() -> None:
            try:
                use_in_this_thread(self._device)  # a reward function may compute on it
                groups = worker.rollout(new, policy_version, reward_seed, _BackgroundClock(self.idle))
            except BaseException as error:  # noqa: BLE001 - the step that needs these groups raises it
                job.set_exception(error)
            else:
                self._free_workers.append(worker)
                job.set_result(groups)

        self._entries |= {task: _Entry(job, index) for index, task in enumerate(new)}
        threading.Thread(target=work, name="rollouts", daemon=True).start()

    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        """The groups stay in the queue until `keep_only` removes them, so a failed step does not lose them."""
        for _ in range(2):  # the cause of an earlier failure may be gone: a row was skipped, or a server is back
            self._stop.check()
            self.start(tasks, policy_version, reward_seed)
            entries = [self._entries[task] for task in tasks]
            with clock.phase("sample"):
                while wait({entry.job for entry in entries}, 0.2).not_done:
                    self._stop.check()
            for task, entry in zip(tasks, entries, strict=True):
                if not entry.is_finished:
                    del self._entries[task]
        return [entry.job.result()[entry.index] for entry in entries]

    def finished(self) -> dict[RolloutTask, Group]:
        return {task: one.job.result()[one.index] for task, one in self._entries.items() if one.is_finished}

    def add_finished(self, groups: Mapping[RolloutTask, Group]) -> None:
        job: Future[list[Group]] = Future()
        job.set_result(list(groups.values()))
        self._entries |= {task: _Entry(job, index) for index, task in enumerate(groups)}

    @property
    def tasks(self) -> list[RolloutTask]:
        return list(self._entries)

    def keep_only(self, tasks: Collection[RolloutTask]) -> None:
        self._entries = {task: self._entries[task] for task in tasks}

    def close(self) -> None:
        """Ends the threads, before the servers' connections and the reward workers are closed."""
        self._stop.stop_background()
        wait({entry.job for entry in self._entries.values()}, _CLOSE_SECONDS)
