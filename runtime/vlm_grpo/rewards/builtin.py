"""Runs the built-in graders on a pool of worker processes, with a time limit for each reply."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from vlm_grpo.core.findings import RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.workers import WorkerDied, WorkerProcess, wait_for_any
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.reply import Grade, Reply

Unscored = Literal["timeout", "error"]

_START_UP_SECONDS = 120.0
# A worker takes seconds to start and uses 100 MB, so the pool doubles only after replies have waited this long.
_GROW_AFTER_SECONDS = 0.5
_MAX_CHUNK_SIZE = 64


@dataclass
class _Worker:
    process: WorkerProcess
    loaded: set[str] = field(default_factory=set)  # the graders whose libraries the worker was told to import
    is_loading: bool = False
    pending: deque[int] = field(default_factory=deque)  # the indices of the jobs that have no response yet
    deadline: float = 0.0  # when the worker's next response is due

    @property
    def is_busy(self) -> bool:
        return self.is_loading or bool(self.pending)


class _Batch:
    def __init__(self, jobs: Sequence[tuple[str, Reply]]) -> None:
        self.jobs = jobs
        self.graders = {name for name, _ in jobs}
        self.waiting = deque(range(len(jobs)))
        self.results: dict[int, Grade | Unscored] = {}


class BuiltinGraders:
    def __init__(self, limit: float, stop: StopRequest, max_workers: int) -> None:
        self._limit, self._stop, self._max_workers = limit, stop, max_workers
        self._workers: list[_Worker] = []
        self._target_size = 1

    @property
    def processes(self) -> list[WorkerProcess]:
        return [worker.process for worker in self._workers]

    def grade(self, jobs: Sequence[tuple[str, Reply]]) -> list[Grade | Unscored]:
        batch = _Batch(jobs)
        try:
            self._run(batch)
        except BaseException:
            self.close()  # otherwise the next batch would receive this batch's responses
            raise
        return [batch.results[index] for index in range(len(jobs))]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().process.close()

    def _run(self, batch: _Batch) -> None:
        all_ready_since = time.monotonic()
        while len(batch.results) < len(batch.jobs):
            if any(worker.is_loading for worker in self._workers):
                all_ready_since = time.monotonic()
            elif batch.waiting and time.monotonic() - all_ready_since > _GROW_AFTER_SECONDS:
                self._target_size = min(
                    self._max_workers, self._target_size + min(self._target_size, len(batch.waiting))
                )
            while batch.waiting and len(self._workers) < self._target_size:
                self._workers.append(_Worker(WorkerProcess(self._stop)))
            for worker in list(self._workers):
                if batch.waiting and not worker.is_busy:
                    self._assign(worker, batch)
            busy = [worker for worker in self._workers if worker.is_busy]
            if busy and not any(worker.process.is_ready() for worker in busy):
                wait_for_any([worker.process for worker in busy], self._stop, self._limit)
            for worker in busy:
                self._collect(worker, batch)

    def _assign(self, worker: _Worker, batch: _Batch) -> None:
        """Sends the worker its next request.

        Importing a grader's libraries can take longer than a reply's time limit, so the import is a separate
        request.
        """
        try:
            if new := batch.graders - worker.loaded:
                symbolic = any(GRADERS[name].symbolic for name in new)
                boxes = any(GRADERS[name].boxes == "many" for name in new)
                worker.is_loading, worker.deadline = True, time.monotonic() + _START_UP_SECONDS
                worker.process.send(_START_UP_SECONDS, job="warm_up", symbolic=symbolic, boxes=boxes)
                worker.loaded |= new
                return
            # Chunks shrink towards the end, so that no worker is left with several slow replies.
            count = min(_MAX_CHUNK_SIZE, max(1, len(batch.waiting) // (4 * self._max_workers)))
            worker.pending.extend(batch.waiting.popleft() for _ in range(count))
            jobs = [batch.jobs[index] for index in worker.pending]
            worker.process.send(
                self._limit, job="grade", jobs=[(n, {**vars(r), "view": vars(r.view)}) for n, r in jobs]
            )
            worker.deadline = time.monotonic() + self._limit
        except WorkerDied as cause:
            if not worker.loaded:
                raise _start_failure(cause) from cause
            self._remove(worker, batch)  # the worker died while idle, so no reply is marked as failed

    def _collect(self, worker: _Worker, batch: _Batch) -> None:
        try:
            while worker.is_busy and worker.process.is_ready():
                response = worker.process.receive(self._limit)
                if not worker.is_loading:
                    batch.results[worker.pending.popleft()] = Grade(**response)
                worker.is_loading, worker.deadline = False, time.monotonic() + self._limit
            if worker.is_busy and time.monotonic() > worker.deadline:
                raise TimeoutError
        except (TimeoutError, WorkerDied) as cause:
            if worker.is_loading:
                raise _start_failure(cause) from cause
            batch.results[worker.pending.popleft()] = "timeout" if isinstance(cause, TimeoutError) else "error"
            self._remove(worker, batch)

    def _remove(self, worker: _Worker, batch: _Batch) -> None:
        batch.waiting.extendleft(reversed(worker.pending))
        self._workers.remove(worker)
        worker.process.close()


def _start_failure(cause: TimeoutError | WorkerDied) -> RunError:
    what = f"ended with {cause}" if isinstance(cause, WorkerDied) else f"took over {_START_UP_SECONDS:g} s"
    fix = "Run `vlm-grpo env` to check the packages. If the host is low on memory, lower --reward_workers."
    return RunError("reward-raised", f"A worker for the built-in rewards {what} while starting.", fix)
