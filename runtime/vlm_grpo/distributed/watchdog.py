"""Detects that a rank has failed, died or stalled, and reports the rank, its host and its phase.

Every rank writes a heartbeat to the rendezvous store and reads the heartbeats of the other ranks. A verdict is the
exception that ends the run. The first verdict in the store applies to all ranks.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vlm_grpo.core import interrupts as outcomes
from vlm_grpo.core.findings import Failure, RunError
from vlm_grpo.core.interrupts import Interrupted

Verdict = Failure | Interrupted

_HEARTBEAT_SECONDS = 0.5
_MAX_SILENCE_SECONDS = 120.0
_SUSPECT_SILENCE_SECONDS = 4.0  # the shorter limit after a collective has lost its connection
# Time for the main thread to raise a verdict, which it cannot do while stuck in a collective.
_GRACE_SECONDS = 10.0
_RESUME = "Then run the same command again: it resumes from the last checkpoint."


def silence_limit(timeout: float) -> float:
    return min(timeout, _MAX_SILENCE_SECONDS)


class Watchdog:
    def __init__(
        self, connect: Callable[[], Any], rank: int, size: int, timeout: float, abandon: Callable[[Verdict], None]
    ) -> None:
        self._rank, self._size, self._timeout, self._abandon = rank, size, timeout, abandon
        self._silence = silence_limit(timeout)
        self._store, self._thread_store = connect(), connect()  # a client serves one request at a time
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._suspects_loss = False
        self.ticks = 0
        self.is_waiting = False
        self.verdict: Verdict | None = None
        self.announce("start")
        self._store.set(f"heartbeat/{rank}", json.dumps([0, 0, False]))  # [heartbeat count, ticks, is_waiting]
        self._store.set("disk", "null")

    def start(self) -> None:
        """Call this after every rank has created its watchdog."""
        self._thread.start()

    def stop(self) -> None:
        self._leaving.set()
        self._thread.join(self._silence)

    def announce(self, phase: str) -> None:
        self._store.set(f"phase/{self._rank}", json.dumps([socket.gethostname(), phase]))

    def set_disk_user(self, rank: int | None) -> None:
        """Records which rank is using the disk.

        The calling thread writes this itself, because a library that writes files may block the heartbeat thread.
        """
        with suppress(RuntimeError):  # if the store is gone, the watchdog thread reports that
            self._store.set("disk", json.dumps(rank))

    def await_verdict(self) -> Verdict | None:
        """Waits briefly for a verdict. Call this after an error that a dead rank could have caused."""
        self._silence, self._suspects_loss = min(self._silence, _SUSPECT_SILENCE_SECONDS), True
        deadline = time.monotonic() + 2 * self._silence
        while self.verdict is None and time.monotonic() < deadline:
            time.sleep(_HEARTBEAT_SECONDS / 5)
        return self.verdict

    def leave(self, cause: Verdict) -> None:
        """Publishes `cause` and waits until the other ranks have read it.

        The wait is needed because torchrun kills all ranks as soon as one exits.
        """
        self.stop()
        if isinstance(cause, Failure) and cause.findings[0].code in ("rank-lost", "rank-stalled"):
            return
        deadline = time.monotonic() + _GRACE_SECONDS + 4 * _HEARTBEAT_SECONDS
        try:
            self._store.compare_set("verdict", "", json.dumps(outcomes.to_json(cause)))
            self._store.add("left", 1)
            while self._store.add("left", 0) < self._size and time.monotonic() < deadline:
                time.sleep(_HEARTBEAT_SECONDS / 5)
            if self._rank == 0:  # it may host the store, and torch prints a stack trace if another rank loses that
                time.sleep(_HEARTBEAT_SECONDS)
        except RuntimeError:
            return  # the store's host has exited, so it already knows that the run has ended

    def _watch(self) -> None:
        try:
            self.verdict = self._first_verdict()
        except RuntimeError:
            message = f"Rank {self._rank} lost contact with the master node, where rank 0 runs."
            self.verdict = RunError("rank-lost", message, f"Read that node's log. {_RESUME}")
        if self.verdict and not self._leaving.wait(_GRACE_SECONDS):
            self._abandon(self.verdict)

    def _first_verdict(self) -> Verdict | None:
        store, keys = self._thread_store, [f"heartbeat/{rank}" for rank in range(self._size)]
        last_progress, beat = time.monotonic(), 0
        last_heard, before = [last_progress] * self._size, [[0, 0, False]] * self._size
        while not self._leaving.wait(_HEARTBEAT_SECONDS):
            beat += 1
            store.set(keys[self._rank], json.dumps([beat, self.ticks, self.is_waiting]))
            if store.check(["verdict"]):
                return outcomes.from_json(json.loads(store.get("verdict")))
            heartbeats, now = [json.loads(heartbeat) for heartbeat in store.multi_get(keys)], time.monotonic()
            last_heard = [
                now if new[0] != old[0] else at
                for new, old, at in zip(heartbeats, before, last_heard, strict=True)
            ]
            if any(new[1] != old[1] for new, old in zip(heartbeats, before, strict=True)):
                last_progress = now
            if (disk_user := json.loads(store.get("disk"))) is not None and not self._suspects_loss:
                last_progress = last_heard[disk_user] = now
            before, verdict = heartbeats, None
            if silent := [rank for rank, at in enumerate(last_heard) if now - at > self._silence]:
                verdict = self._lost(silent)
            elif now - last_progress > self._timeout + 2 * _HEARTBEAT_SECONDS:
                verdict = self._stalled([rank for rank, heartbeat in enumerate(heartbeats) if not heartbeat[2]])
            if verdict:
                first = store.compare_set("verdict", "", json.dumps(outcomes.to_json(verdict)))
                return outcomes.from_json(json.loads(first))
        return None

    def _lost(self, ranks: list[int]) -> RunError:
        fix = f"Check that host's log to see if the kernel killed the process for lack of memory. {_RESUME}"
        return RunError("rank-lost", f"No heartbeat from {self._describe_ranks(ranks)}.", fix)

    def _stalled(self, ranks: list[int]) -> RunError:
        who = self._describe_ranks(ranks or list(range(self._size)))
        message = f"No rank has made progress for {self._timeout:g} s. The run is waiting for {who}."
        return RunError("rank-stalled", message, f"If that phase is only slow, raise --ddp_timeout. {_RESUME}")

    def _describe_ranks(self, ranks: list[int], limit: int = 16) -> str:
        places = [json.loads(self._thread_store.get(f"phase/{rank}")) for rank in ranks[:limit]]
        named = [f"rank {r} on {host} (phase: {phase})" for r, (host, phase) in zip(ranks, places, strict=False)]
        return ", ".join(named) + (f" and {len(ranks) - limit} more" if len(ranks) > limit else "")
