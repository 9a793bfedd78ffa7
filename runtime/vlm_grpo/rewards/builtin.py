"""Running built-in graders in the worker, each reply under a time limit."""

from collections.abc import Sequence
from typing import Literal

from vlm_grpo.interrupts import StopRequest
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.process import RewardProcess, WorkerDied
from vlm_grpo.rewards.reply import Grade, Reply

Unscored = Literal["timeout", "error"]

_START_UP_SECONDS = 120.0


class BuiltinGraders:
    def __init__(self, limit: float, stop: StopRequest) -> None:
        self._limit, self._stop = limit, stop
        self._process: RewardProcess | None = None
        self._loaded: set[str] = set()

    def grade(self, jobs: Sequence[tuple[str, Reply]]) -> list[Grade | Unscored]:
        results: list[Grade | Unscored] = []
        while rest := jobs[len(results) :]:
            process = self._ready_for({name for name, _ in rest})
            try:
                process.send(
                    self._limit, job="grade", jobs=[(n, {**vars(r), "view": vars(r.view)}) for n, r in rest]
                )
                for _ in rest:
                    results.append(Grade(**process.receive(self._limit)))
            except (TimeoutError, WorkerDied) as cause:
                results.append("timeout" if isinstance(cause, TimeoutError) else "error")
                self.close()
        return results

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process, self._loaded = None, set()

    def _ready_for(self, names: set[str]) -> RewardProcess:
        """Starting and importing take longer than a reply's limit should, so they are done apart."""
        self._process = self._process or RewardProcess(self._stop)
        if new := names - self._loaded:
            symbolic, boxes = any(GRADERS[n].symbolic for n in new), any(GRADERS[n].boxes == "many" for n in new)
            self._process.ask(_START_UP_SECONDS, job="warm_up", symbolic=symbolic, boxes=boxes)
            self._loaded |= new
        return self._process
