"""The supervisor process. It runs each episode in a separate host process, which can be killed on its own.

The supervisor imports each environment once and then forks the hosts. It reuses the hosts of finished episodes.
It answers each call when that call has finished, so a slow episode holds up no other.
"""

import contextlib
import gc
import json
import math
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.connection import Connection, Pipe, wait
from typing import IO, Any

from PIL import Image

from vlm_grpo.core.findings import Failure
from vlm_grpo.core.workers import seed_libraries
from vlm_grpo.envs.host import INTERRUPT, Host, environment_class

GRACE_SECONDS = 5.0  # for an interrupted call to return, and again for `close`


@dataclass(frozen=True)
class _Child:
    pid: int
    connection: Connection


@dataclass
class _Call:
    method: str
    deadline: float = math.inf
    is_late: bool = False  # if so, it was interrupted, and the deadline is that of the grace period


class Supervisor:
    def __init__(self, requests: IO[bytes], responses: IO[str]) -> None:
        self._requests, self._responses = requests, responses
        self._unread = bytearray()
        self._busy: dict[int, _Child] = {}  # by episode, like the calls
        self._calls: dict[int, _Call] = {}
        self._idle: list[_Child] = []

    def serve(self) -> None:
        try:
            while True:
                self._serve_what_is_ready()
        except (EOFError, BrokenPipeError):  # the trainer has exited
            self._interrupt(self._calls.keys() & self._busy.keys())
        finally:
            _stop_hosts([*self._busy.values(), *self._idle])

    def _serve_what_is_ready(self) -> None:
        waiting: dict[Any, int] = {self._busy[episode].connection: episode for episode in self._calls}
        deadline = min((call.deadline for call in self._calls.values()), default=None)
        ready: list[Any] = wait(
            [*waiting, self._requests.fileno()], deadline and max(0.0, deadline - time.monotonic())
        )
        results = {waiting[one]: self._result_of(waiting[one]) for one in ready if one in waiting}
        for episode, call in self._calls.items():
            if episode in results or time.monotonic() < call.deadline:
                continue
            if call.is_late:
                results[episode] = _fault(f"{call.method} did not return in time, and was killed", hung=True)
            else:
                self._interrupt([episode])
                call.deadline, call.is_late = time.monotonic() + GRACE_SECONDS, True
        self._finish(results)
        for request in self._read_requests() if self._requests.fileno() in ready else ():
            if "load" in request:
                self._respond(request["load"], _load(request["load"], request["limit"]))
            else:
                self._start(request["calls"], request["limit"])

    def _read_requests(self) -> list[dict[str, Any]]:
        if not (data := self._requests.read(2**20)):
            raise EOFError
        self._unread += data
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return list(map(json.loads, lines))

    def _respond(self, key: int | str, result: dict[str, Any]) -> None:
        print(json.dumps({"result": [key, result]}), file=self._responses, flush=True)

    def _start(self, calls: Sequence[tuple[list[int], dict[str, Any]]], limit: float) -> None:
        """Send each call to all of its episodes. The episodes run in parallel."""
        unreachable = {}
        for episodes, call in calls:
            message = json.dumps(call).encode()
            for episode in episodes:
                self._calls[episode] = _Call(call["method"])
                try:
                    if call["method"] == "init":
                        self._busy[episode] = self._idle.pop() if self._idle else self._fork()
                    self._busy[episode].connection.send_bytes(message)
                except (OSError, KeyError) as error:
                    unreachable[episode] = _fault(f"its process cannot be reached ({error})")
        deadline = time.monotonic() + limit
        for episode in (episode for episodes, _ in calls for episode in episodes):
            self._calls[episode].deadline = deadline
        self._finish(unreachable)

    def _result_of(self, episode: int) -> dict[str, Any]:
        try:
            result = json.loads(self._busy[episode].connection.recv_bytes())
        except (EOFError, OSError):
            return _fault("its process crashed or was killed")
        # A late call caught the interruption, or was already returning when the interruption arrived.
        if (call := self._calls[episode]).is_late and "fault" not in result:
            return _fault(f"{call.method} did not return in time", hung=True)
        return result

    def _finish(self, results: dict[int, dict[str, Any]]) -> None:
        _stop_hosts([self._busy.pop(one) for one in results if "fault" in results[one] and one in self._busy])
        for episode, result in results.items():
            if self._calls.pop(episode).method == "end" and episode in self._busy:
                self._idle.append(self._busy.pop(episode))
            self._respond(episode, result)

    def _interrupt(self, episodes: Iterable[int]) -> None:
        for episode in episodes:
            os.kill(self._busy[episode].pid, INTERRUPT)

    def _fork(self) -> _Child:
        ours, theirs = Pipe()
        gc.freeze()  # otherwise each child's garbage collector would cause every page to be copied
        if pid := os.fork():
            theirs.close()
            return _Child(pid, ours)
        try:
            os.setpgid(0, 0)  # so that the environment's subprocesses are killed with the host
            # Otherwise the environment's subprocesses would inherit SIG_IGN and could not be terminated.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            others = [child.connection for child in (*self._busy.values(), *self._idle)]
            inherited: list[Any] = [ours, self._requests, self._responses, *others]
            for end in inherited:
                end.close()
            Host().serve(theirs)
        except (EOFError, ConnectionError):
            pass  # the supervisor closed the connection
        except Exception:  # noqa: BLE001 - `close` failed, and the trainer no longer listens
            traceback.print_exc()
        finally:
            os._exit(0)


def _load(source: str, limit: float) -> dict[str, Any]:
    signal.alarm(int(limit) + 10)  # ends a hung import even if the trainer was killed and cannot stop this process
    try:
        environment_class(source)
    except Failure as failure:
        return {"failure": asdict(failure.findings[0])}
    finally:
        signal.alarm(0)
    return {}


def _stop_hosts(children: Sequence[_Child]) -> None:
    """Stop the hosts. Each host gets time to close its environment before it is killed."""
    for child in children:
        child.connection.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        while not (reaped := bool(os.waitpid(child.pid, os.WNOHANG)[0])) and time.monotonic() < deadline:
            time.sleep(0.005)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        if not reaped:
            os.kill(child.pid, signal.SIGKILL)
            os.waitpid(child.pid, 0)


def _fault(problem: str, hung: bool = False) -> dict[str, Any]:
    return {"fault": {"problem": problem, "hung": hung}}


def main() -> None:
    # The trainer decides when to stop. A signal sent to all processes of the job must not make the last step fail.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)  # each episode needs one file descriptor
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16) if hard > 0 else 10_000), hard))
    # Both calls import modules. Otherwise each host would import those modules separately.
    Image.preinit()
    seed_libraries(0)
    Supervisor(os.fdopen(int(sys.argv[1]), "rb", 0), os.fdopen(int(sys.argv[2]), "w")).serve()
    os._exit(0)  # do not wait for threads that an environment's file has started
