"""Progress and findings on stderr: a live display on a terminal, plain lines anywhere else."""

import errno
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from vlm_grpo.findings import Failure, Finding, printable
from vlm_grpo.interrupts import Interrupted

_COLOURS = {"error": "red", "warning": "yellow", "note": "dim"}
_PLAIN_PROGRESS_SECONDS = 30


def is_secondary_rank() -> bool:
    return "LOCAL_RANK" in os.environ and os.environ.get("RANK", "0") != "0"


class _Terminal(rich.console.Console):
    """When the terminal or the pipe has gone, the run must still save. findings.jsonl has what it would say."""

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
        self.last_words: Callable[[Failure | Interrupted], int] = self._say_why  # returns the exit status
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
            # Each node's log says why it ended. When a rank is lost, that may be the one that would have said it.
            speaks = os.environ.get("LOCAL_RANK") == "0" or finding.code in ("rank-lost", "rank-stalled")
            if not is_secondary_rank() or (finding.level == "error" and speaks):
                self._rich.print(Text(str(finding), _COLOURS[finding.level]))

    def abandon(self, cause: Failure | Interrupted) -> None:
        """End the process from another thread, because the main one is stuck."""
        self.before_abandoning()
        os._exit(self.last_words(cause))

    def _say_why(self, cause: Failure | Interrupted) -> int:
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
        # A step can take minutes, and the estimate forgets whatever is older than its period.
        progress = Progress(*columns, console=self._rich, transient=True, speed_estimate_period=3600)
        task = progress.add_task(printable(activity), total=total, completed=done, status="")

        def advance(status: str = "", by: int = 1) -> None:
            self.on_progress()
            progress.update(task, advance=by, status=printable(status))

        with self._showing(progress):
            yield advance

    @contextmanager
    def _showing(self, progress: Progress) -> Iterator[None]:
        """One bar at a time: an inner one, as for evaluation, replaces the outer until it ends."""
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
