"""Running a command on several ranks."""

import json
import subprocess
import sys
from dataclasses import dataclass

from tests.pretend_cuda.record import Record
from tests.support.network import isolated
from tests.support.running import ROOT, Result, flags


@dataclass
class RanksResult(Result):
    statuses: list
    logs: list
    devices: list  # on the pretend device, the Record of each rank


class Ranks:
    def __init__(self, tmp_path_factory):
        self._folders = tmp_path_factory
        command = isolated([sys.executable, "-m", "tests.support.rank_server"])
        self._server = subprocess.Popen(
            command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def command(self, *words, ranks=2, fault=None, stuck=0, own_words=None, pretend_cuda=False, **values):
        """`fault` is the name of a function in faults.py and its arguments. `stuck` ranks are not waited for.

        With `pretend_cuda`, each rank has a pretend device, as in tests.pretend_cuda.on_pretend_cuda.
        """
        values |= {"use_cpu": None} if pretend_cuda else {}
        folder = self._folders.mktemp("logs")
        job = {"words": [*map(str, words), *flags(**values), "--json"], "own_words": own_words or {}}
        job |= {"ranks": ranks, "logs": str(folder), "fault": fault, "stuck": stuck, "timeout": 240}
        job |= {"pretend_cuda": pretend_cuda}
        print(json.dumps(job), file=self._server.stdin, flush=True)
        statuses = json.loads(self._server.stdout.readline())
        outputs, logs = ([(folder / f"{r}.{kind}").read_text() for r in range(ranks)] for kind in ("out", "err"))
        assert not any(outputs[1:])
        devices = [Record.from_json(json.loads(one.read_text())) for one in sorted(folder.glob("*.device.json"))]
        for device in devices:
            device.require_no_violations()
        return RanksResult(statuses[0], json.loads(outputs[0] or "{}"), "\n".join(logs), statuses, logs, devices)

    def succeed(self, *words, **values):
        result = self.command(*words, **values)
        assert set(result.statuses) == {0}, result.stderr
        return result

    def close(self):
        self._server.communicate()
