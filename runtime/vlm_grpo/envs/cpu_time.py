"""A limit on the CPU time of a grader. Unlike wall-clock time, it does not depend on the machine's load."""

import signal
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
# Python discards an exception that is raised in a finalizer or in a callback of the garbage collector.
# So the timer repeats until the function has ended.
_REPEAT_SECONDS = 0.05


class _TooSlow(BaseException):
    """A BaseException, so that the grader's `except Exception` does not catch it."""


def within_cpu_time(seconds: float, function: Callable[[], T], otherwise: T) -> T:
    is_running = True

    def give_up(_number: int, _frame: Any) -> None:
        if is_running:
            raise _TooSlow

    signal.signal(signal.SIGVTALRM, give_up)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _REPEAT_SECONDS)
        return function()
    except _TooSlow:
        return otherwise
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
