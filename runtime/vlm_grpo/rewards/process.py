"""The trainer's end of a worker that runs rewards or environments."""

import contextlib
import json
import os
import select
import subprocess
import time
from collections import deque
from typing import Any

from vlm_grpo.children import python_command
from vlm_grpo.findings import RunError
from vlm_grpo.interrupts import StopRequest

_POLL_SECONDS = 0.2


class WorkerDied(Exception):
    pass


class RewardProcess:
    def __init__(self, stop: StopRequest, module: str = "vlm_grpo.rewards.worker") -> None:
        self._stop = stop
        child_reads, parent_writes = os.pipe()
        parent_reads, child_writes = os.pipe()
        self._process = subprocess.Popen(
            python_command(module, child_reads, child_writes),
            pass_fds=(child_reads, child_writes),
            stdin=subprocess.DEVNULL,
            stdout=2,  # what a reward prints must not mix with --json
        )
        os.close(child_reads)
        os.close(child_writes)
        self._requests, self._responses = os.fdopen(parent_writes, "wb", 0), os.fdopen(parent_reads, "rb", 0)
        self._lines: deque[bytes] = deque()
        self._unfinished = b""

    def ask(self, limit: float, **request: Any) -> Any:
        self.send(limit, **request)
        return self.receive(limit)

    def send(self, limit: float, **request: Any) -> None:
        message = memoryview(json.dumps({**request, "limit": limit}, default=str).encode() + b"\n")
        try:
            while message:
                message = message[self._requests.write(message) :]
        except BrokenPipeError as error:
            raise WorkerDied(f"exit status {self._process.wait()}") from error

    def receive(self, limit: float) -> Any:
        """The next response. After TimeoutError or WorkerDied this process is of no more use."""
        deadline = time.monotonic() + limit
        while not self._lines:
            self._stop.check()
            if select.select([self._responses], [], [], min(limit, _POLL_SECONDS))[0]:
                if not (data := self._responses.read(2**16)):
                    raise WorkerDied(f"exit status {self._process.wait()}")
                *lines, self._unfinished = (self._unfinished + data).split(b"\n")
                self._lines.extend(lines)
            elif time.monotonic() > deadline:
                raise TimeoutError
        response = json.loads(self._lines.popleft())
        if failure := response.get("failure"):
            raise RunError(*(failure[key] for key in ("code", "message", "fix", "file", "line")))
        return response["result"]

    def close(self, grace: float = 0.0) -> None:
        """It gets `grace` seconds to end by itself."""
        if grace:
            self._requests.close()
            self._responses.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        self._process.kill()
        self._process.wait()
        self._requests.close()
        self._responses.close()
