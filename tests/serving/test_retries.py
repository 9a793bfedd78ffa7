import threading

import pytest
from vlm_grpo.core import retries
from vlm_grpo.core.retries import HttpFailure, retrying


@pytest.mark.parametrize(
    ("status", "is_cancelled", "attempts"), [(None, False, 3), (429, False, 3), (404, False, 1), (503, True, 1)]
)
def test_only_transient_failures_are_retried_and_not_after_a_cancellation(
    status, is_cancelled, attempts, monkeypatch
):
    monkeypatch.setattr(retries, "FIRST_PAUSE_SECONDS", 0)
    cancelled, calls = threading.Event(), []

    def request():
        calls.append(status)
        if is_cancelled:
            cancelled.set()
        raise HttpFailure("failed", status)

    with pytest.raises(HttpFailure, match="failed"):
        retrying(2, cancelled)(request)
    assert len(calls) == attempts
