"""Defers Ctrl-C, SIGTERM and SIGHUP to the next point where the weights are not partly updated."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from vlm_grpo.core.findings import Failure, Finding, InputError, MissingDependency, RunError, describe


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


def as_failure(cause: BaseException) -> Failure | None:
    """The failure to show to the user. Returns None for a bug, so that the bug keeps its traceback."""
    if isinstance(cause, (Interrupted, KeyboardInterrupt)):
        number = cause.signal_number if isinstance(cause, Interrupted) else signal.SIGINT
        fix = "Run the command again, without --overwrite_output_dir and with no checkpoint path."
        stopped = Failure("interrupted", f"Stopped by {signal.Signals(number).name}.", fix)
        stopped.exit_status = 128 + number
        return stopped
    if isinstance(cause, ModuleNotFoundError):
        message = f"The package {cause.name} is not installed."
        return MissingDependency("dependency-missing", message, "Run `vlm-grpo env` to get the install command.")
    if isinstance(cause, OSError):
        return RunError("system-error", describe(cause), "Check the free disk space and file permissions.")
    return cause if isinstance(cause, Failure) else None


class StopRequest:
    """Records a stop signal. Long loops call `check`, which then raises Interrupted.

    An interrupted step is repeated on resume, with the same samples.
    """

    def __init__(self, on_check: Callable[[], None] = lambda: None) -> None:
        self.on_check = on_check
        self._signal_number: int | None = None
        self._foreground: threading.Thread | None = None
        self._stops_background = False
        self.is_held = False

    def hold(self) -> None:
        self.is_held = True

    def release(self) -> None:
        self.is_held = False

    def make_other_threads_background(self) -> None:
        """Their checks are then no sign of progress, so they cannot hide that this thread is stuck."""
        self._foreground = threading.current_thread()

    @property
    def is_in_background(self) -> bool:
        return self._foreground not in (None, threading.current_thread())

    def stop_background(self) -> None:
        self._stops_background = True

    def check(self) -> None:
        if not self.is_in_background:
            self.on_check()
        elif self._stops_background:
            raise Interrupted(signal.SIGTERM)
        if self._signal_number is not None and not self.is_held:
            raise Interrupted(self._signal_number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = [signal.SIGINT, signal.SIGTERM] if in_main_thread else []
        if in_main_thread and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores SIGHUP
            numbers.append(signal.SIGHUP)
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        # Launchers and schedulers often deliver a signal twice, so a repeat must not abort the save.
        self._signal_number = number


# Converting a failure or an interruption to and from JSON, so that other ranks can raise it too.

_BY_STATUS = {kind.exit_status: kind for kind in (RunError, InputError, MissingDependency)}


def to_json(cause: Failure | Interrupted) -> dict[str, Any]:
    if isinstance(cause, Interrupted):
        return {"signal": cause.signal_number}
    return {"status": cause.exit_status, "findings": [finding.to_json() for finding in cause.findings]}


def from_json(record: dict[str, Any]) -> Failure | Interrupted:
    if "signal" in record:
        return Interrupted(record["signal"])
    findings = [Finding(**fields) for fields in record["findings"]]
    first = findings[0]
    failure = _BY_STATUS[record["status"]](first.code, first.message, first.fix, first.file, first.line)
    failure.findings = findings
    return failure
