"""Worker processes that run rewards or environments: the trainer's handle, and helpers for the worker."""

import contextlib
import json
import os
import random
import select
import selectors
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable
from typing import Any

import psutil

from vlm_grpo.core.findings import RunError
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.processes import python_command

_POLL_SECONDS = 0.2


class WorkerDied(Exception):
    pass


class WorkerProcess:
    def __init__(self, stop: StopRequest, module: str = "vlm_grpo.rewards.worker") -> None:
        self._stop = stop
        child_reads, parent_writes = os.pipe()
        parent_reads, child_writes = os.pipe()
        self._process = subprocess.Popen(
            python_command(module, child_reads, child_writes),
            pass_fds=(child_reads, child_writes),
            stdin=subprocess.DEVNULL,
            stdout=2,  # keeps a reward's prints out of the --json output
            # In its own session, the worker does not get signals sent to the job's process group. The worker can
            # also be killed together with the processes that it starts.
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
        """The next response. After TimeoutError or WorkerDied, the worker cannot be used again."""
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
            is_dead = self._process.poll() is not None  # a forked child of the worker may keep the pipe open
            if (data := self._responses.read(2**16)) is None and not is_dead:
                return False
            *lines, self._unfinished = (self._unfinished + (data or b"")).split(b"\n")
            self._lines.extend(lines)
            self._has_ended = not data
        return True

    def memory_bytes(self) -> int:
        """The worker's resident memory, plus the unshared memory of its descendants."""
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(self._process.pid)
            total = worker.memory_info().rss
            for child in worker.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                    total += child.memory_full_info().uss
        return total

    def close(self, grace: float = 0.0) -> None:
        """Wait up to `grace` seconds for the worker to exit. Then kill it and every process that it started."""
        if grace:
            self._requests.close()
            self._responses.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(grace)
        # The processes may all have exited already. In that case macOS raises PermissionError.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._requests.close()
        self._responses.close()


def wait_for_any(processes: Iterable[WorkerProcess], stop: StopRequest, limit: float) -> None:
    """Wait until a worker has written something, or for a short timeout.

    Call this only if `is_ready()` is false for all of the workers.
    """
    stop.check()
    with selectors.PollSelector() as selector:
        for process in processes:
            selector.register(process, selectors.EVENT_READ)
        selector.select(min(limit, _POLL_SECONDS))


# A reward worker exits when the trainer exits. It ignores signals that only ask the trainer to stop.

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def survive_stop_signals() -> None:
    """Ignore stop signals in this worker, but not in the processes that a reward starts.

    Slurm signals every process of a job, and that must not make the last step fail. This function installs an
    empty handler, because child processes would inherit SIG_IGN. A handler is reset by exec, and by the hook below
    after a fork.
    """
    worker = os.getpid()

    def block() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    def restore_defaults() -> None:
        if os.getppid() == worker:
            for number in _STOP_SIGNALS:
                signal.signal(number, signal.SIG_DFL)
        unblock()

    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)
    # Block the signals during the fork. Otherwise a child that is terminated immediately would miss the signal.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore_defaults)


def end_with_trainer(requests: int) -> None:
    """Kill this worker's process group when the trainer's end of the request pipe closes.

    The pipe closes even if the trainer is killed in the middle of a request.
    """

    def watch() -> None:
        poller = select.poll()
        poller.register(requests, select.POLLHUP)
        poller.poll()
        kill_own_group()

    threading.Thread(target=watch, name="trainer watch", daemon=True).start()


def kill_own_group() -> None:
    os.killpg(os.getpid(), signal.SIGKILL)


def seed_libraries(seed: int) -> None:
    """Seed the global random generators, so that user code gets the same random numbers in a resumed run."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
