"""Running built-in graders on a pool of workers, each reply under a time limit."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from vlm_grpo.findings import RunError
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.process import RewardProcess, WorkerDied, wait_for_any
from vlm_grpo.rewards.reply import Grade, Reply

Unscored = Literal["timeout", "error"]

_START_UP_SECONDS = 120.0
# A worker costs seconds to start and 100 MB, so the pool doubles only when replies have waited this long.
_GROW_AFTER_SECONDS = 0.5
_LARGEST_CHUNK = 64


@dataclass
class _Worker:
    process: RewardProcess
    loaded: set[str] = field(default_factory=set)  # the graders whose libraries it was told to import
    is_loading: bool = False
    places: deque[int] = field(default_factory=deque)  # of the jobs that it has yet to answer
    deadline: float = 0.0  # of its next response

    @property
    def is_busy(self) -> bool:
        return self.is_loading or bool(self.places)


class _Batch:
    def __init__(self, jobs: Sequence[tuple[str, Reply]]) -> None:
        self.jobs = jobs
        self.graders = {name for name, _ in jobs}
        self.waiting = deque(range(len(jobs)))
        self.results: dict[int, Grade | Unscored] = {}


class BuiltinGraders:
    def __init__(self, limit: float, stop: StopRequest, most_workers: int) -> None:
        self._limit, self._stop, self._most = limit, stop, most_workers
        self._workers: list[_Worker] = []
        self._size = 1

    @property
    def processes(self) -> list[RewardProcess]:
        return [worker.process for worker in self._workers]

    def grade(self, jobs: Sequence[tuple[str, Reply]]) -> list[Grade | Unscored]:
        batch = _Batch(jobs)
        try:
            self._run(batch)
        except BaseException:
            self.close()  # or the next batch would get this one's responses
            raise
        return [batch.results[place] for place in range(len(jobs))]

    def close(self) -> None:
        while self._workers:
            self._workers.pop().process.close()

    def _run(self, batch: _Batch) -> None:
        all_ready_since = time.monotonic()
        while len(batch.results) < len(batch.jobs):
            if any(worker.is_loading for worker in self._workers):
                all_ready_since = time.monotonic()
            elif batch.waiting and time.monotonic() - all_ready_since > _GROW_AFTER_SECONDS:
                self._size = min(self._most, self._size + min(self._size, len(batch.waiting)))
            while batch.waiting and len(self._workers) < self._size:
                self._workers.append(_Worker(RewardProcess(self._stop)))
            for worker in list(self._workers):
                if batch.waiting and not worker.is_busy:
                    self._assign(worker, batch)
            busy = [worker for worker in self._workers if worker.is_busy]
            if busy and not any(worker.process.is_ready() for worker in busy):
                wait_for_any([worker.process for worker in busy], self._stop, self._limit)
            for worker in busy:
                self._collect(worker, batch)

    def _assign(self, worker: _Worker, batch: _Batch) -> None:
        """Importing takes longer than a reply's limit should, so it is a request of its own."""
        try:
            if new := batch.graders - worker.loaded:
                symbolic = any(GRADERS[name].symbolic for name in new)
                boxes = any(GRADERS[name].boxes == "many" for name in new)
                worker.is_loading, worker.deadline = True, time.monotonic() + _START_UP_SECONDS
                worker.process.send(_START_UP_SECONDS, job="warm_up", symbolic=symbolic, boxes=boxes)
                worker.loaded |= new
                return
            # Chunks shrink towards the end, so that no worker is left with several slow replies.
            count = min(_LARGEST_CHUNK, max(1, len(batch.waiting) // (4 * self._most)))
            worker.places.extend(batch.waiting.popleft() for _ in range(count))
            jobs = [batch.jobs[place] for place in worker.places]
            worker.process.send(
                self._limit, job="grade", jobs=[(n, {**vars(r), "view": vars(r.view)}) for n, r in jobs]
            )
            worker.deadline = time.monotonic() + self._limit
        except WorkerDied as cause:
            if not worker.loaded:
                raise _start_failure(cause) from cause
            self._remove(worker, batch)  # it died while idle, which is no reply's fault

    def _collect(self, worker: _Worker, batch: _Batch) -> None:
        try:
            while worker.is_busy and worker.process.is_ready():
                response = worker.process.receive(self._limit)
                if not worker.is_loading:
                    batch.results[worker.places.popleft()] = Grade(**response)
                worker.is_loading, worker.deadline = False, time.monotonic() + self._limit
            if worker.is_busy and time.monotonic() > worker.deadline:
                raise TimeoutError
        except (TimeoutError, WorkerDied) as cause:
            if worker.is_loading:
                raise _start_failure(cause) from cause
            batch.results[worker.places.popleft()] = "timeout" if isinstance(cause, TimeoutError) else "error"
            self._remove(worker, batch)

    def _remove(self, worker: _Worker, batch: _Batch) -> None:
        batch.waiting.extendleft(reversed(worker.places))
        self._workers.remove(worker)
        worker.process.close()


def _start_failure(cause: TimeoutError | WorkerDied) -> RunError:
    what = f"ended with {cause}" if isinstance(cause, WorkerDied) else f"took over {_START_UP_SECONDS:g} s"
    fix = "`vlm-grpo env` checks its packages. If the host is short of memory, lower --reward_workers."
    return RunError("reward-raised", f"A worker for the built-in rewards {what} while starting.", fix)
