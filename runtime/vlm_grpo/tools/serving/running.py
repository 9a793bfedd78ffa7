"""Runs a server's command until the server exits or a stop signal arrives."""

import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from vlm_grpo.core.findings import InputError, MissingDependency, RunError
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.tools.serving.commands import ServerCommand, address

_GRACE_SECONDS = 30
_STDERR = 2


def run_server(command: ServerCommand, host: str, port: int) -> int:
    """Return the exit status: 0, or 128 plus the number of the signal that stopped the server."""
    program, stop = _find(command.arguments[0]), StopRequest()
    _require_port(host, port)
    with stop.listening():
        arguments = [program, *command.arguments[1:]]
        server = subprocess.Popen(arguments, env=os.environ | command.environment, stdout=_STDERR)
        try:
            while server.poll() is None:
                time.sleep(0.1)
                stop.check()
        except Interrupted as interruption:
            return 128 + interruption.signal_number
        finally:
            _end(server)
    if server.returncode:
        message = f"The server ended with status {server.returncode}."
        raise RunError("server-failed", message, "Its log is above; `vlm-grpo diagnose` reads a saved copy.")
    return 0


def _find(name: str) -> str:
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if found := shutil.which(os.path.expanduser(name), path=path):
        return found
    fix = "Install it, or pass the server's path in --program. Without --execute, the command is only printed."
    raise MissingDependency("dependency-missing", f"The program {name} is not installed.", fix)


def _require_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        message = f"The server cannot listen on {address(host, port)} ({error.strerror})."
        raise InputError("port-unusable", message, "Choose another --port or --host.") from error


def _end(server: "subprocess.Popen[bytes]") -> None:
    server.terminate()
    try:
        server.wait(_GRACE_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()
