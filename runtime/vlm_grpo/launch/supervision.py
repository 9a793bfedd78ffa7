"""Watches a job's nodes until all have ended, and combines the outcomes of the ranks. Does not import torch."""

import signal
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, Outcome
from vlm_grpo.core.interrupts import Interrupted, StopRequest
from vlm_grpo.launch.job import NodeState, RankState

LOSSES, CRASH = ("rank-lost", "rank-stalled"), "rank-crashed"
_POLL_SECONDS = 0.2
# Seconds after a failure at which the remaining ranks are asked to stop, and at which they are killed.
_STOP_SECONDS, _KILL_SECONDS = 10, 40


class Supervised(Protocol):
    def state(self) -> NodeState: ...
    def stop(self) -> None: ...
    def kill(self) -> None: ...


@dataclass(frozen=True)
class Ending:
    outcome: Outcome
    errors: list[Finding]
    signal_number: int | None = None

    def report(self, console: Console) -> Outcome:
        for finding in self.errors:
            console.report(finding)
        if self.signal_number:
            raise Interrupted(self.signal_number)
        return self.outcome


def supervise(nodes: Sequence[Supervised], stop: StopRequest, console: Console) -> Ending:
    signal_number, failed_at = None, None
    while True:
        states = [node.state() for node in nodes]
        try:
            stop.check()
        except Interrupted as request:
            if signal_number is None:
                console.say("Waiting for the ranks to save and stop.")
            signal_number = request.signal_number
        if all(state.has_ended for state in states):
            break
        if failed_at is None and any(state.has_failed for state in states):
            failed_at = time.monotonic()
        waited = time.monotonic() - failed_at if failed_at else 0
        for node in nodes:
            if signal_number or waited > _STOP_SECONDS:
                node.stop()
            if waited > _KILL_SECONDS:
                node.kill()
        time.sleep(_POLL_SECONDS)
    _pass_on_warnings([rank for state in states for rank in state.ranks], console)
    return _ending(states, signal_number)


def _pass_on_warnings(ranks: list[RankState], console: Console) -> None:
    for rank in ranks:
        for finding in rank.findings:
            if finding.level != "error" and finding not in console.findings:
                (console.report if rank.rank else console.findings.append)(finding)  # rank 0 has printed its own


def _ending(states: list[NodeState], signal_number: int | None) -> Ending:
    """One failure makes the other ranks fail too, so this looks for the likeliest cause first."""
    ranks = [rank for state in states for rank in state.ranks]
    failures = [state.failure for state in states if state.failure]
    if lost_nodes := [finding for finding in failures if finding.code in LOSSES]:
        return _failed(lost_nodes)
    if ranks and not failures and all(rank.result and not rank.result["status"] for rank in ranks):
        return _ending_of(ranks[0])
    # Ranks get SIGTERM when another rank has died. A rank that is still loading is killed by that signal.
    dead = [rank for rank in ranks if not rank.result and rank.exit_code != -signal.SIGTERM]
    killed = [rank for rank in dead if (rank.exit_code or 0) < 0 and not rank.errors]
    for rank in ranks:
        is_side_effect = any(
            finding.code in LOSSES or (killed and finding.code == CRASH) for finding in rank.errors
        )
        if rank.has_failed and not is_side_effect:
            return _ending_of(rank)
    if signal_number and not dead:
        return Ending(Outcome(), [], signal_number)
    losses = [finding for rank in ranks for finding in rank.errors if finding.code in LOSSES]
    if causes := losses or [_died(rank) for rank in killed] or failures or [_died(rank) for rank in dead]:
        return _failed(causes[:1])
    return Ending(Outcome(), [], signal.SIGTERM)  # someone sent SIGTERM directly to the ranks


def _ending_of(rank: RankState) -> Ending:
    return Ending(Outcome(**rank.result or {}), rank.errors)


def _failed(errors: list[Finding]) -> Ending:
    return Ending(Outcome(status=1), errors)


def _died(rank: RankState) -> Finding:
    code = rank.exit_code or 0
    how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}" if code else "ended"
    cause = " The kernel sends this signal when memory runs out." if code == -signal.SIGKILL else ""
    fix = "Run the same command again to resume from the last checkpoint."
    return Finding("error", "rank-lost", f"Rank {rank.rank} {how}.{cause}", fix)
