"""The retry policy that all HTTP clients share."""

import threading

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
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

    Setting `cancelled` ends the current pause, and no further attempt is made.
    """
    event = cancelled or threading.Event()

    def pause(state: RetryCallState) -> None:
        if event.wait(state.upcoming_sleep) and state.outcome:
            state.outcome.result()  # raises the failure

    return Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, HttpFailure) and error.is_transient),
        stop=stop_after_attempt(retries + 1),
        wait=wait_exponential(multiplier=FIRST_PAUSE_SECONDS),
        before_sleep=pause,
        sleep=lambda _: None,
        reraise=True,
    )
