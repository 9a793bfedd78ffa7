"""The ranks of one machine, as their launcher sees them. Does not import torch."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import yaml

from vlm_grpo.core.findings import Finding
from vlm_grpo.core.processes import python_command
from vlm_grpo.launch.job import SHUTDOWN_SECONDS, Job, NodeState, RankState, Slot

JOB_FILE, SETTINGS_FILE, AGENT_FILE = "job.json", "settings.yaml", "agent.json"
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def report_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.jsonl"


def kill_ranks(folder: Path) -> None:
    """Kill each rank's process group, because its reward workers and samplers may outlive the rank."""
    for path in folder.glob("rank-*.jsonl"):
        first, is_complete, _ = path.read_bytes().partition(b"\n")
        if is_complete:
            with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter for a dead group
                os.killpg(json.loads(first)["pid"], signal.SIGKILL)


class Node:
    """Starts torchrun. Everything that the ranks print goes to `output`, so stdout holds only the result."""

    def __init__(self, job: Job, slot: Slot, output: IO[bytes] | int = 2) -> None:
        self._ranks = range(slot.node_rank * slot.ranks, (slot.node_rank + 1) * slot.ranks)
        self._folder = folder = Path(tempfile.mkdtemp(prefix="vlm-grpo-ranks-"))
        shown = [finding.to_json() for finding in job.shown]
        described = {"command": job.command, "flags": job.flags, "shown": shown, "slot": asdict(slot)}
        (folder / JOB_FILE).write_text(json.dumps(described))
        (folder / SETTINGS_FILE).write_text(yaml.safe_dump(job.settings))
        self._agent = subprocess.Popen(
            python_command("vlm_grpo.launch.agent", folder, os.getpid()),
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=_defaults(job, slot) | os.environ | job.environment,
            start_new_session=True,  # only the launcher gets Ctrl-C, and it then stops the ranks
        )

    def state(self) -> NodeState:
        is_running = self._agent.poll() is None
        path = self._folder / AGENT_FILE
        ending = json.loads(path.read_bytes()) if path.exists() else {}
        ranks = []
        for rank in self._ranks:
            is_alive, entries = self._report_of(rank)
            exit_code = ending.get("exit_codes", {}).get(str(rank), -ending.get("signal", 0) or None)
            if entries or exit_code:
                findings = [Finding(**entry["finding"]) for entry in entries if "finding" in entry]
                result = next((entry["result"] for entry in entries if "result" in entry), None)
                ranks.append(RankState(rank, is_alive, findings, result, exit_code))
        # On several nodes torchrun outlives its ranks, because it waits for the other nodes.
        is_done = not is_running or sum(rank.result is not None for rank in ranks) == len(self._ranks)
        failure = None
        if not is_running and (problem := ending.get("error") or self._agent.returncode):
            problem = ending.get("error") or f"exit status {problem}"
            fix = "Check the node's memory and network with `vlm-grpo env`, then run the command again."
            failure = Finding("error", "launch-failed", f"torchrun failed ({problem}).", fix)
        return NodeState(ranks, is_done and not any(rank.is_alive for rank in ranks), failure)

    def stop(self) -> None:
        """Close the ranks' stdin. Each rank treats that as SIGTERM, even if it starts later.

        A signal to torchrun would leave the ranks only 30 s to save.
        """
        assert self._agent.stdin
        self._agent.stdin.close()

    def kill(self) -> None:
        self._agent.kill()
        kill_ranks(self._folder)

    def close(self) -> None:
        self.stop()
        self.kill()
        self._agent.wait()
        shutil.rmtree(self._folder)

    def _report_of(self, rank: int) -> tuple[bool, list[dict[str, Any]]]:
        """Whether the rank is alive, and the complete lines that it has written."""
        path = report_file(self._folder, rank)
        if not path.exists():
            return False, []
        with path.open("rb") as report:
            try:
                fcntl.flock(report, fcntl.LOCK_SH | fcntl.LOCK_NB)
                is_alive = False
            except BlockingIOError:
                is_alive = True
            return is_alive, [json.loads(line) for line in report.read().split(b"\n")[:-1]]


def _defaults(job: Job, slot: Slot) -> dict[str, str]:
    variables = {"OMP_NUM_THREADS": str(slot.threads), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_SECONDS)}
    # A single node uses only loopback, unless it may send weights to a vLLM server on another machine.
    if slot.nodes == 1 and job.settings.get("rollout") != "vllm_server":
        variables |= {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}
    return variables
