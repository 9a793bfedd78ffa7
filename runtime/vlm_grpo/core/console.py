"""Progress and findings on stderr: a live display on a terminal, plain lines anywhere else."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from vlm_grpo.core.findings import Failure, Finding, printable
from vlm_grpo.core.interrupts import Interrupted

_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}
_PLAIN_PROGRESS_SECONDS = 30


def is_secondary_rank() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


class _Terminal(rich.console.Console):
    """Stops printing when the terminal or pipe is closed, so that the run can still save.

    The findings are still written to findings.jsonl.
    """

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError as error:
            if error.errno not in (errno.EIO, errno.EPIPE):
                raise
            self.on_broken_pipe()


class Console:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.on_finding: Callable[[Finding], None] = lambda _: None
        self.on_progress: Callable[[], None] = lambda: None
        self.report_exit: Callable[[Failure | Interrupted], int] = self._print_cause  # returns the exit status
        self.before_abandoning: Callable[[], None] = lambda: None
        self._bar: Progress | None = None
        self._rich = _Terminal(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

    def say(self, text: str, style: str = "") -> None:
        if not is_secondary_rank():
            self._rich.print(Text(printable(text), style))

    def report(self, finding: Finding) -> None:
        if finding not in self.findings:
            self.findings.append(finding)
            self.on_finding(finding)
            # Local rank 0 prints errors, so that each node's log shows why the run ended. Any rank prints the
            # errors about a lost or stalled rank, because the affected rank may be local rank 0.
            prints_errors = os.environ.get("LOCAL_RANK") == "0" or finding.code in ("rank-lost", "rank-stalled")
            if not is_secondary_rank() or (finding.level == "error" and prints_errors):
                self._rich.print(Text(str(finding), _COLOURS[finding.level]))

    def abandon(self, cause: Failure | Interrupted) -> None:
        """End the process from another thread, when the main thread is stuck."""
        self.before_abandoning()
        os._exit(self.report_exit(cause))

    def _print_cause(self, cause: Failure | Interrupted) -> int:
        self._rich.print(Text(printable(str(cause)), _COLOURS["error"]))
        return 1

    @contextmanager
    def counting(self, activity: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields a function to call after each item, with an optional status to show beside the bar."""
        if not self._rich.is_terminal or is_secondary_rank():
            yield self._plain_counter(activity, total, done)
            return
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[status]}", markup=False),
        )
        # The time estimate ignores progress older than speed_estimate_period, and one step can take minutes.
        progress = Progress(*columns, console=self._rich, transient=True, speed_estimate_period=3600)
        task = progress.add_task(printable(activity), total=total, completed=done, status="")

        def advance(status: str = "", by: int = 1) -> None:
            self.on_progress()
            progress.update(task, advance=by, status=printable(status))

        with self._showing(progress):
            yield advance

    @contextmanager
    def _showing(self, progress: Progress) -> Iterator[None]:
        """Show one bar at a time. An inner bar, such as evaluation's, replaces the outer bar until it ends."""
        outer, self._bar = self._bar, progress
        if outer:
            outer.stop()
        try:
            with progress:
                yield
        finally:
            self._bar = outer
            if outer:
                outer.start()

    def _plain_counter(self, activity: str, total: int, done: int) -> Callable[..., None]:
        last_line = time.monotonic()

        def advance(status: str = "", by: int = 1) -> None:
            nonlocal done, last_line
            self.on_progress()
            done += by
            # Callers that have a status print their own lines.
            if not status and time.monotonic() - last_line > _PLAIN_PROGRESS_SECONDS:
                last_line = time.monotonic()
                self.say(f"{activity}: {done:,}/{total:,}")

        return advance
