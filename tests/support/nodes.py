"""Machines made of network namespaces. None has a route to anywhere but the other."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.network import QUIET, isolated
from tests.support.running import Result

PATIENCE = 400
_READY = "echo ready; exec sleep infinity"


def wait_until(condition, *processes):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        for process in processes:
            assert process.poll() is None or condition(), process.printed()
        assert time.monotonic() < deadline, [process.printed() for process in processes]
        time.sleep(0.2)


class Started(subprocess.Popen):
    def __init__(self, command, folder, **options):
        self._paths = [Path(tempfile.mkdtemp(dir=folder), name) for name in ("out", "err")]
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            super().__init__(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err, **options)

    def printed(self):
        return "".join(path.read_text() for path in self._paths)

    def result(self):
        """Of a command that was given --json."""
        status = self.wait(PATIENCE)
        out, err = (path.read_text() for path in self._paths)
        assert out.startswith("{"), out + err
        return Result(status, json.loads(out), err)


class Machine:
    def __init__(self, holder, home, address):
        assert holder.stdout.readline() == b"ready\n"
        self.pid, self.home, self.address = holder.pid, home, address
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        assert self._namespace != os.readlink("/proc/self/ns/net")
        self._enter = ["nsenter", f"--target={self.pid}", "--net"]
        self._enter += [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        if os.readlink(f"/proc/{self.pid}/ns/mnt") != os.readlink("/proc/self/ns/mnt"):
            self._enter += ["--mount", f"--wdns={home}"]

    def entered(self, *command):
        return [*self._enter, *map(str, command)]

    def start(self, *command, **variables):
        quiet = {name: value for name, value in QUIET.items() if name != "GLOO_SOCKET_IFNAME"}
        own = {
            "HOME": self.home,
            "TMPDIR": self.home,
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        }
        environment = os.environ | {name: str(value) for name, value in (quiet | own | variables).items()}
        return Started(self.entered(*command), self.home, env=environment, cwd=self.home)

    def processes(self):
        """Those that were started in this machine, and their offspring."""
        found = []
        for link in Path("/proc").glob("[0-9]*/ns/net"):
            with suppress(OSError):
                found += [int(link.parts[2])] if os.readlink(link) == self._namespace else []
        return [pid for pid in found if pid != self.pid]

    def listening(self):
        """The addresses on which something takes TCP connections."""
        table = subprocess.check_output(self.entered("ss", "-Hltn"), text=True)
        return {
            line.split()[3].rpartition(":")[0].strip("[]").removeprefix("::ffff:") for line in table.splitlines()
        }

    def kill(self, *words):
        """This machine's processes that have one of the words in their command line."""
        for pid in self.processes():
            with suppress(ProcessLookupError, FileNotFoundError):
                if any(word in Path(f"/proc/{pid}/cmdline").read_bytes() for word in words):
                    os.kill(pid, signal.SIGKILL)

    def power_off(self):
        while self.processes():
            self.kill(b"")


@contextmanager
def _machine(command, home, address):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder, ExitStack() as stack:
        stack.callback(holder.kill)
        machine = Machine(holder, home, address)
        stack.callback(machine.power_off)
        yield machine


@contextmanager
def one_machine():
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home,
        _machine(isolated(["sh", "-c", _READY]), Path(home), "127.0.0.1") as machine,
    ):
        yield machine


@contextmanager
def two_machines():
    """Joined by a veth pair. They share their home, but for its folder `private`, which only the first sees."""
    with one_machine() as first:
        first.address = "10.77.0.1"
        (private := first.home / "private").mkdir()
        boot = f'mount -t tmpfs none "$0" && ip link set lo up && {_READY}'
        command = first.entered("unshare", "--net", "--mount", "sh", "-c", boot, private)
        with _machine(command, first.home, "10.77.0.2") as second:
            pair = f"ip link add wire type veth peer name wire netns {second.pid}"
            subprocess.run(first.entered(*pair.split()), check=True)
            for machine in (first, second):
                up = f"ip address add {machine.address}/24 dev wire && ip link set wire up"
                subprocess.run(machine.entered("sh", "-c", up), check=True)
            yield first, second
