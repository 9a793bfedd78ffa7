"""The trainer's connection to the supervisor process. Several threads may wait for results at the same time."""

import threading
from collections.abc import Sequence
from typing import Any

from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.workers import WorkerDied, WorkerProcess
from vlm_grpo.envs.supervisor import GRACE_SECONDS

Key = int | str  # an episode's number, or the source of an environment


class Channel:
    def __init__(self, stop: StopRequest) -> None:
        self.process = WorkerProcess(stop, "vlm_grpo.envs.supervisor")
        self._results: dict[Key, dict[str, Any]] = {}
        self._sending, self._arrival = threading.Lock(), threading.Condition()
        self._has_reader = self._is_closed = False

    def ask(self, keys: Sequence[Key], limit: float, patience: float, **request: Any) -> list[dict[str, Any]]:
        """`limit` is the time for each call. After `patience` seconds without any result, raises TimeoutError."""
        try:
            with self._sending:
                self._require_open()
                self.process.send(limit, **request)
            return [self._result(key, patience) for key in keys]
        except (ValueError, OSError):
            self._require_open()  # another thread may have closed the pipes
            raise

    def close(self) -> None:
        self._is_closed = True
        self.process.close(grace=2 * GRACE_SECONDS)

    def _result(self, key: Key, patience: float) -> dict[str, Any]:
        """One waiting thread at a time reads the results, for all of them."""
        while True:
            with self._arrival:
                self._arrival.wait_for(lambda: key in self._results or not self._has_reader)
                if key in self._results:
                    return self._results.pop(key)
                self._require_open()
                self._has_reader = True
            try:
                self._results.update([self.process.receive(patience)])
            finally:
                with self._arrival:
                    self._has_reader = False
                    self._arrival.notify_all()

    def _require_open(self) -> None:
        if self._is_closed:
            raise WorkerDied("an earlier failure")
