"""One rank that vlm-grpo started: it runs the command, and reports to the launcher through a file."""

import fcntl
import importlib
import json
import os
import signal
import sys
import threading
import traceback
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, TextIO

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome, RunError, describe
from vlm_grpo.core.interrupts import Interrupted, as_failure
from vlm_grpo.launch.node import JOB_FILE, SETTINGS_FILE, report_file
from vlm_grpo.launch.supervision import CRASH
from vlm_grpo.resolver.resolve import resolve


class _ReportingConsole(Console):
    """Leaves errors for the launcher to print, because only the launcher knows which error ended the job."""

    def __init__(self, report: TextIO, rank: int, muted: list[Finding]) -> None:
        super().__init__()
        self._report, self._rank, self._muted = report, rank, muted
        self.report_exit = self.fail

    def report(self, finding: Finding) -> None:
        if finding in self.findings or finding in self._muted:
            return
        self.tell(finding=finding.to_json())
        if self._rank == 0 and finding.level != "error":
            super().report(finding)
        else:
            self.findings.append(finding)

    def tell(self, **entry: Any) -> None:
        self._report.write(json.dumps(entry) + "\n")
        self._report.flush()

    def fail(self, cause: BaseException) -> int:
        """Returns the exit status. It is always 0, because otherwise torchrun kills ranks that are saving."""
        if not (failure := as_failure(cause)):
            traceback.print_exception(cause)
            fix = "See the traceback above. `vlm-grpo diagnose` can analyse a saved log."
            failure = RunError(CRASH, f"Rank {self._rank} raised {describe(cause)}", fix)
        for finding in failure.findings:
            self.report(finding)
        self.tell(result=asdict(Outcome(status=failure.exit_status)))
        return 0


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    job, settings = json.loads((folder / JOB_FILE).read_bytes()), ["--config", str(folder / SETTINGS_FILE)]
    # The file is never closed, because its lock tells the launcher that this process is alive.
    report = os.fdopen(os.open(report_file(folder, rank), os.O_WRONLY | os.O_CREAT, 0o600), "w", closefd=False)
    fcntl.flock(report, fcntl.LOCK_EX)
    console = _ReportingConsole(report, rank, _notes_on(settings))
    console.findings += [Finding(**finding) for finding in job["shown"]]
    console.tell(pid=os.getpid())
    _stop_with_the_launcher()
    try:
        command = importlib.import_module(f"vlm_grpo.cli.{job['command']}")
        console.tell(result=asdict(command.run([*job["flags"], *settings], console)))
    except (Exception, Interrupted, KeyboardInterrupt) as cause:  # noqa: BLE001 - it becomes the job's failure
        os._exit(console.fail(cause))  # a normal exit would wait for collectives that can never finish


def _notes_on(settings: Sequence[str]) -> list[Finding]:
    """The findings to mute. Resolved settings list values that the user never set, so notes on them mislead."""
    try:
        return resolve(settings).findings
    except InputError:  # the command raises the same error again, and reports it
        return []


def _stop_with_the_launcher() -> None:
    """Stop when stdin closes, which happens when the launcher asks for a stop or dies."""
    launcher_pipe = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(launcher_pipe, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
