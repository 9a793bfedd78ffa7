"""TensorBoard, W&B, MLflow and SwanLab, each in a process of its own that reads the metrics from a file.

Training never waits for a tracker, so a login prompt, an unreachable server or a crash only causes a warning.
"""

import contextlib
import importlib.util
import json
import math
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.core.processes import python_command

TRACKERS = ("tensorboard", "wandb", "mlflow", "swanlab")
CLOSING_SECONDS = 60.0


class Trackers:
    def __init__(
        self,
        names: Sequence[str],
        folder: Path,
        project: str,
        run_name: str,
        config: Mapping[str, Any],
        report: Callable[[Finding], None],
    ) -> None:
        self._report = report
        self._run = {"folder": str(folder.resolve()), "project": project, "name": run_name, "config": config}
        self._waiting = []
        for name in dict.fromkeys(names):
            if importlib.util.find_spec(name):
                self._waiting.append(name)
            else:
                self._warn(name, "is not installed", f"pip install {name}")
        self._spool: tempfile.TemporaryDirectory[str] | None = None
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        if self._waiting:
            self._start()
        if self._processes:
            self._send({"step": step, "metrics": {name: v for name, v in metrics.items() if math.isfinite(v)}})
            for name in [name for name, process in self._processes.items() if process.poll() is not None]:
                self._finish(name, time.monotonic())

    def close(self) -> None:
        if self._spool:
            self._send({"end": True})
            deadline = time.monotonic() + CLOSING_SECONDS
            for name in list(self._processes):
                self._finish(name, deadline)
            self._spool.cleanup()
            self._spool = None

    def _start(self) -> None:
        self._spool = tempfile.TemporaryDirectory()
        self._send(self._run)
        for name in self._waiting:
            with self._file(f"{name}.log").open("wb") as output:
                self._processes[name] = subprocess.Popen(
                    python_command(
                        "vlm_grpo.training.tracking.tracker_process", name, self._file("events"), os.getpid()
                    ),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # so that its child processes can be killed with it
                )
            if name == "wandb" and not has_wandb_login():
                message = "W&B has no login, so it logs offline, under the run folder."
                self._report(
                    Finding("note", "tracker-offline", message, "Run `wandb login`, or `wandb sync` later.")
                )
        self._waiting = []

    def _finish(self, name: str, deadline: float) -> None:
        process = self._processes.pop(name)
        try:
            if process.wait(max(0.0, deadline - time.monotonic())):
                last_line = self._file(f"{name}.log").read_text(errors="replace").strip().rpartition("\n")[2]
                self._warn(name, f"stopped: {_without_secrets(last_line)[:300]}", "Check its login and address.")
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):  # it may have ended just now
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._warn(name, f"did not finish within {CLOSING_SECONDS:g} s", "Check its network connection.")

    def _send(self, event: Mapping[str, Any]) -> None:
        with self._file("events").open("a", encoding="utf-8") as stream:
            stream.write(json.dumps(event, default=str) + "\n")

    def _file(self, name: str) -> Path:
        assert self._spool is not None
        return Path(self._spool.name, name)

    def _warn(self, name: str, problem: str, fix: str) -> None:
        self._report(
            Finding("warning", "tracker-failed", f"The tracker {name} {problem}. The run is not affected.", fix)
        )


def has_wandb_login() -> bool:
    """An explicit WANDB_MODE counts as a login, because the user has then already chosen the mode."""
    if any(os.environ.get(name) for name in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")):
        return True
    netrc = Path(os.environ.get("NETRC", "~/.netrc")).expanduser()
    host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").rpartition("//")[2].strip("/")
    return os.access(netrc, os.R_OK) and host in netrc.read_text(errors="replace")


def _without_secrets(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) > 5 and name.endswith(("_KEY", "_TOKEN", "_PASSWORD", "_URI")):
            text = text.replace(value, f"${name}")
    return text
