"""A limit on the CPU time of a grader. Unlike wall-clock time, it does not depend on the machine's load."""

import signal
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class _TooSlow(BaseException):
    """A BaseException, so that the grader's `except Exception` does not catch it."""


def within_cpu_time(seconds: float, function: Callable[[], T], otherwise: T) -> T:
    def give_up(_number: int, _frame: Any) -> None:
        raise _TooSlow

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return function()
    except _TooSlow:
        return otherwise
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
