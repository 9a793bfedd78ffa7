"""The supervisor process. It runs each episode in a separate host process, which can be killed on its own.

The supervisor imports each environment once and then forks the hosts. It reuses the hosts of finished episodes.
"""

import contextlib
import gc
import json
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


class Supervisor:
    def __init__(self, requests: IO[str], responses: IO[str]) -> None:
        self._requests, self._responses = requests, responses
        self._busy: dict[int, _Child] = {}  # by episode
        self._idle: list[_Child] = []

    def serve(self) -> None:
        try:
            for line in self._requests:
                request = json.loads(line)
                if "load" in request:
                    self._respond(_load(request["load"], request["limit"]))
                else:
                    for result in self._call(request["calls"], request["limit"]):
                        self._respond({"result": result})
        except (EOFError, BrokenPipeError):
            pass  # the trainer has exited
        finally:
            _stop_hosts([*self._busy.values(), *self._idle])

    def _respond(self, response: dict[str, Any]) -> None:
        print(json.dumps(response), file=self._responses, flush=True)

    def _call(self, calls: Sequence[tuple[list[int], dict[str, Any]]], limit: float) -> list[dict[str, Any]]:
        """Send each call to all of its episodes. The episodes run in parallel."""
        results: dict[int, dict[str, Any]] = {}
        methods = {episode: call["method"] for episodes, call in calls for episode in episodes}
        for episodes, call in calls:
            message = json.dumps(call).encode()
            for episode in episodes:
                try:
                    if call["method"] == "init":
                        self._busy[episode] = self._idle.pop() if self._idle else self._fork()
                    self._busy[episode].connection.send_bytes(message)
                except (OSError, KeyError) as error:
                    results[episode] = _fault(f"its process cannot be reached ({error})")
        late = self._collect([episode for episode in methods if episode not in results], limit, results)
        self._interrupt(late)
        for episode in self._collect(late, GRACE_SECONDS, results):
            results[episode] = _fault(f"{methods[episode]} did not return in time, and was killed", hung=True)
        for episode in late:
            # The call caught the interruption, or was already returning when the interruption arrived.
            if "fault" not in results[episode]:
                results[episode] = _fault(f"{methods[episode]} did not return in time", hung=True)
        _stop_hosts([self._busy.pop(e) for e in methods if "fault" in results[e] and e in self._busy])
        self._idle += [self._busy.pop(e) for e, method in methods.items() if method == "end" and e in self._busy]
        return [results[episode] for episode in methods]

    def _collect(self, episodes: Sequence[int], limit: float, results: dict[int, dict[str, Any]]) -> list[int]:
        """Returns the episodes that have not answered."""
        waiting: dict[Any, int] = {self._busy[episode].connection: episode for episode in episodes}
        deadline = time.monotonic() + limit
        while waiting:
            ready: list[Any] = wait([*waiting, self._requests.fileno()], max(0.0, deadline - time.monotonic()))
            if not ready:
                break
            for connection in ready:
                if connection not in waiting:
                    self._interrupt(waiting.values())
                    raise EOFError  # the trainer sends nothing while it waits, so it has closed its end
                episode = waiting.pop(connection)
                try:
                    results[episode] = json.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    results[episode] = _fault("its process crashed or was killed")
        return list(waiting.values())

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
    return {"result": None}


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
    Supervisor(os.fdopen(int(sys.argv[1])), os.fdopen(int(sys.argv[2]), "w")).serve()
    os._exit(0)  # do not wait for threads that an environment's file has started
