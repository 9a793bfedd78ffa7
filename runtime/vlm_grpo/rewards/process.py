"""The trainer's end of a worker that runs rewards or environments."""

import contextlib
import json
import os
import selectors
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import psutil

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
            # A signal to the job's process group then misses it, and what it starts can be killed with it.
            start_new_session=True,
        )
        os.close(child_reads)
        os.close(child_writes)
        os.set_blocking(parent_reads, False)
        self._requests, self._responses = os.fdopen(parent_writes, "wb", 0), os.fdopen(parent_reads, "rb", 0)
        self._lines: deque[bytes] = deque()
        self._unfinished = b""
        self._has_ended = False

    def ask(self, limit: float, **request: Any) -> Any:
        self.send(limit, **request)
        return self.receive(limit)

    def send(self, limit: float, **request: Any) -> None:
        self._stop.check()
        message = memoryview(json.dumps({**request, "limit": limit}, default=str).encode() + b"\n")
        try:
            while message:
                message = message[self._requests.write(message) :]
        except BrokenPipeError as error:
            raise WorkerDied(f"exit status {self._process.wait()}") from error

    def receive(self, limit: float) -> Any:
        """The next response. After TimeoutError or WorkerDied this process is of no more use."""
        deadline = time.monotonic() + limit
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError
            wait_for_any([self], self._stop, limit)
        if not self._lines:
            raise WorkerDied(f"exit status {self._process.wait()}")
        response = json.loads(self._lines.popleft())
        if failure := response.get("failure"):
            raise RunError(*(failure[key] for key in ("code", "message", "fix", "file", "line")))
        return response["result"]

    def fileno(self) -> int:
        return self._responses.fileno()

    def is_ready(self) -> bool:
        """Whether `receive` would return or raise at once."""
        while not self._lines and not self._has_ended:
            is_dead = self._process.poll() is not None  # a child that it forked may keep the pipe open
            if (data := self._responses.read(2**16)) is None and not is_dead:
                return False
            *lines, self._unfinished = (self._unfinished + (data or b"")).split(b"\n")
            self._lines.extend(lines)
            self._has_ended = not data
        return True

    def memory_bytes(self) -> int:
        """Its resident memory, and that of its descendants less the pages that they share."""
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(self._process.pid)
            total = worker.memory_info().rss
            for child in worker.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    total += child.memory_full_info().uss
        return total

    def close(self, grace: float = 0.0) -> None:
        """It gets `grace` seconds to end by itself. Then it is killed, with every process that it started."""
        if grace:
            self._requests.close()
            self._responses.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        with contextlib.suppress(ProcessLookupError, PermissionError):  # all have ended; macOS raises the second
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._requests.close()
        self._responses.close()


def wait_for_any(processes: Iterable[RewardProcess], stop: StopRequest, limit: float) -> None:
    """Returns when one has written something, or after a moment. None of them may be ready already."""
    stop.check()
    with selectors.PollSelector() as selector:
        for process in processes:
            selector.register(process, selectors.EVENT_READ)
        selector.select(min(limit, _POLL_SECONDS))
