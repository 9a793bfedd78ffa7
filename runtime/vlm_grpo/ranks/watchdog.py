"""Noticing that a rank has failed, died or stalled, and saying which and where.

Every rank writes a pulse to the rendezvous store and reads the others'. The first verdict stored holds for all.
"""

import json
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vlm_grpo.findings import Failure, RunError
from vlm_grpo.interrupts import Interrupted
from vlm_grpo.ranks import outcomes

Verdict = Failure | Interrupted

_BEAT_SECONDS = 0.5
_MAX_SILENCE_SECONDS = 120.0
_SUSPECT_SILENCE_SECONDS = 4.0  # enough, once a collective has lost its connection
_GRACE_SECONDS = 10.0  # for the main thread to take up a verdict; it cannot when it is stuck in a collective
_RESUME = "Then run the same command again: it resumes from the last checkpoint."


def silence_limit(timeout: float) -> float:
    return min(timeout, _MAX_SILENCE_SECONDS)


class Watchdog:
    def __init__(
        self, connect: Callable[[], Any], rank: int, size: int, timeout: float, abandon: Callable[[Verdict], None]
    ) -> None:
        self._rank, self._size, self._timeout, self._abandon = rank, size, timeout, abandon
        self._silence = silence_limit(timeout)
        self._store, self._threads_store = connect(), connect()  # a client serves one request at a time
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._suspects_loss = False
        self.ticks = 0
        self.is_waiting = False
        self.verdict: Verdict | None = None
        self.announce("start")
        self._store.set(f"pulse/{rank}", json.dumps([0, 0, False]))
        self._store.set("disk", "null")

    def start(self) -> None:
        """Once every rank has made its watchdog."""
        self._thread.start()

    def stop(self) -> None:
        self._leaving.set()
        self._thread.join(self._silence)

    def announce(self, phase: str) -> None:
        self._store.set(f"phase/{self._rank}", json.dumps([socket.gethostname(), phase]))

    def set_disk_user(self, rank: int | None) -> None:
        """A library that writes may keep this rank's heartbeat thread from running, so the caller says it."""
        with suppress(RuntimeError):  # the store is gone, which the thread reports
            self._store.set("disk", json.dumps(rank))

    def await_verdict(self) -> Verdict | None:
        """After an error that a dead peer would explain."""
        self._silence, self._suspects_loss = min(self._silence, _SUSPECT_SILENCE_SECONDS), True
        deadline = time.monotonic() + 2 * self._silence
        while self.verdict is None and time.monotonic() < deadline:
            time.sleep(_BEAT_SECONDS / 5)
        return self.verdict

    def leave(self, cause: Verdict) -> None:
        """Tell the others, and stay until they have heard: torchrun kills them as soon as one rank exits."""
        self.stop()
        if isinstance(cause, Failure) and cause.findings[0].code in ("rank-lost", "rank-stalled"):
            return
        deadline = time.monotonic() + _GRACE_SECONDS + 4 * _BEAT_SECONDS
        try:
            self._store.compare_set("verdict", "", json.dumps(outcomes.to_json(cause)))
            self._store.add("left", 1)
            while self._store.add("left", 0) < self._size and time.monotonic() < deadline:
                time.sleep(_BEAT_SECONDS / 5)
        except RuntimeError:
            return  # the store's host has left, so it has heard

    def _watch(self) -> None:
        try:
            self.verdict = self._first_verdict()
        except RuntimeError:
            message = f"Rank {self._rank} lost contact with the master node, where rank 0 runs."
            self.verdict = RunError("rank-lost", message, f"Read that node's log. {_RESUME}")
        if self.verdict and not self._leaving.wait(_GRACE_SECONDS):
            self._abandon(self.verdict)

    def _first_verdict(self) -> Verdict | None:
        store, keys = self._threads_store, [f"pulse/{rank}" for rank in range(self._size)]
        progressed, beat = time.monotonic(), 0
        heard, before = [progressed] * self._size, [[0, 0, False]] * self._size
        while not self._leaving.wait(_BEAT_SECONDS):
            beat += 1
            store.set(keys[self._rank], json.dumps([beat, self.ticks, self.is_waiting]))
            if store.check(["verdict"]):
                return outcomes.from_json(json.loads(store.get("verdict")))
            pulses, now = [json.loads(pulse) for pulse in store.multi_get(keys)], time.monotonic()
            heard = [now if new[0] != old[0] else at for new, old, at in zip(pulses, before, heard, strict=True)]
            if any(new[1] != old[1] for new, old in zip(pulses, before, strict=True)):
                progressed = now
            if (disk_user := json.loads(store.get("disk"))) is not None and not self._suspects_loss:
                progressed = heard[disk_user] = now
            before, verdict = pulses, None
            if silent := [rank for rank, at in enumerate(heard) if now - at > self._silence]:
                verdict = self._lost(silent)
            elif now - progressed > self._timeout + 2 * _BEAT_SECONDS:
                verdict = self._stalled([rank for rank, pulse in enumerate(pulses) if not pulse[2]])
            if verdict:
                first = store.compare_set("verdict", "", json.dumps(outcomes.to_json(verdict)))
                return outcomes.from_json(json.loads(first))
        return None

    def _lost(self, ranks: list[int]) -> RunError:
        fix = f"Read that host's log: the kernel kills a process that runs out of memory. {_RESUME}"
        return RunError("rank-lost", f"No sign of life from {self._described(ranks)}.", fix)

    def _stalled(self, ranks: list[int]) -> RunError:
        who = self._described(ranks or list(range(self._size)))
        message = f"Nothing has moved for {self._timeout:g} s. The run waits for {who}."
        return RunError("rank-stalled", message, f"If that is only slow, raise --ddp_timeout. {_RESUME}")

    def _described(self, ranks: list[int], most: int = 16) -> str:
        places = [json.loads(self._threads_store.get(f"phase/{rank}")) for rank in ranks[:most]]
        named = [f"rank {r} on {host} (phase: {phase})" for r, (host, phase) in zip(ranks, places, strict=False)]
        return ", ".join(named) + (f" and {len(ranks) - most} more" if len(ranks) > most else "")
