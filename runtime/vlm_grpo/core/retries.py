"""The retry policy that all HTTP clients share."""

import threading

from tenacity import (
    Retrying,
    retry_if_exception,
    sleep_using_event,
    stop_after_attempt,
    stop_when_event_set,
    wait_exponential,
)

FIRST_PAUSE_SECONDS = 0.5


class HttpFailure(Exception):
    """`status` is None when the server sent no usable response."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_transient(self) -> bool:
        """Whether the same request could succeed later, or on another server."""
        return self.status is None or self.status >= 500 or self.status in (408, 429)


def retrying(retries: int, cancelled: threading.Event | None = None) -> Retrying:
    """Calls a function again after each transient `HttpFailure`, with doubling pauses. Raises the last failure.

    Setting `cancelled` ends the current pause, and makes the next attempt the last.
    """
    cancelled = cancelled or threading.Event()
    return Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, HttpFailure) and error.is_transient),
        stop=stop_after_attempt(retries + 1) | stop_when_event_set(cancelled),
        wait=wait_exponential(multiplier=FIRST_PAUSE_SECONDS),
        sleep=sleep_using_event(cancelled),
        reraise=True,
    )
