"""One rank that vlm-grpo started: it runs the command, and reports to the launcher through a file."""

import fcntl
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

from vlm_grpo.cli.command import Outcome
from vlm_grpo.cli.main import _run_command
from vlm_grpo.config.resolve import resolve
from vlm_grpo.findings import Finding, InputError, describe
from vlm_grpo.launch.node import JOB_FILE, SETTINGS_FILE, report_file
from vlm_grpo.tracking.console import Console


class _ReportingConsole(Console):
    """The launcher prints the errors, since only it knows which of them ended the job."""

    def __init__(self, report: TextIO, rank: int) -> None:
        super().__init__()
        self._report, self._rank = report, rank

    def report(self, finding: Finding) -> None:
        if finding in self.findings:
            return
        self.tell(finding=finding.to_json())
        if self._rank == 0 and finding.level != "error":
            super().report(finding)
        else:
            self.findings.append(finding)

    def tell(self, **entry: Any) -> None:
        print(json.dumps(entry), file=self._report, flush=True)


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    job = json.loads((folder / JOB_FILE).read_bytes())
    # Never closed: the lock says that this process lives.
    report = os.fdopen(os.open(report_file(folder, rank), os.O_WRONLY | os.O_CREAT, 0o600), "w", closefd=False)
    fcntl.flock(report, fcntl.LOCK_EX)
    console = _ReportingConsole(report, rank)
    console.tell(pid=os.getpid())
    _stop_with_the_launcher()
    settings = ["--config", str(folder / SETTINGS_FILE)]
    console.findings += [Finding(**finding) for finding in job["shown"]] + _notes_on(settings)
    try:
        status, outcome = _run_command(job["command"], [*job["flags"], *settings], console)
    except Exception as error:  # noqa: BLE001 - shown in full, and reported as the job's failure
        traceback.print_exc()
        fix = "Its traceback is above; `vlm-grpo diagnose` reads a log."
        console.report(Finding("error", "rank-crashed", f"Rank {rank} raised {describe(error)}", fix))
        status, outcome = 1, Outcome()
    # The process itself exits with 0, or torchrun would cut short the ranks that are still saving or reporting.
    console.tell(result=asdict(outcome) | {"status": status})


def _notes_on(settings: Sequence[str]) -> list[Finding]:
    """Resolved settings spell out values that nobody chose, so notes on them would only mislead."""
    try:
        return resolve(settings).findings
    except InputError:  # the command meets it again, and reports it
        return []


def _stop_with_the_launcher() -> None:
    """The launcher holds the other end of stdin. It closes it to ask for a stop, and so does its death."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)

    def wait() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=wait, daemon=True).start()
