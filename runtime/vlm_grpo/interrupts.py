"""Ctrl-C and SIGTERM, deferred to the next point where the weights are whole."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


class Interrupted(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


class StopRequest:
    """Long loops call `check`; a step that it cuts short is redone on resume, with the same samples."""

    def __init__(self) -> None:
        self._signal_number: int | None = None
        self.is_held = False

    def hold(self) -> None:
        self.is_held = True

    def release(self) -> None:
        self.is_held = False

    def check(self) -> None:
        if self._signal_number is not None and not self.is_held:
            raise Interrupted(self._signal_number)

    @contextmanager
    def listening(self) -> Iterator[None]:
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: FrameType | None) -> None:
        # Launchers and schedulers often deliver a signal twice, so a repeat must not abort the save.
        self._signal_number = number
