"""findings.jsonl: the findings that a run reported and why it ended, for `vlm-grpo diagnose`."""

import json
import traceback
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.core.interrupts import as_failure

_TRACEBACK_CHARACTERS = 4000


class FindingsLog:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._path: Path | None = None
        self._step: Callable[[], int] = lambda: 0

    def start(self, path: Path, step: Callable[[], int]) -> None:
        """Start writing findings, including earlier ones. Call this only after the run has claimed its folder."""
        self._path, self._step = path, step
        for finding in list(self._console.findings):
            self._write(finding)
        self._console.on_finding = self._write

    def __enter__(self) -> "FindingsLog":
        return self

    def __exit__(self, _kind: object, cause: BaseException | None, _trace: TracebackType | None) -> None:
        if cause and (failure := as_failure(cause)):
            for finding in failure.findings:
                self._write(finding)
        elif cause:
            trace = "".join(traceback.format_exception(cause))[-_TRACEBACK_CHARACTERS:]
            self._write(Finding("error", "crash", trace, "`vlm-grpo diagnose` may know the cause."))
        self._path = None

    def _write(self, finding: Finding) -> None:
        if self._path is None:
            return
        try:
            with self._path.open("a", encoding="utf-8") as stream:
                stream.write(json.dumps({**finding.to_json(), "step": self._step()}) + "\n")
        except OSError as error:  # on a full disk, raising here would hide the finding that reports it
            self._console.say(f"Cannot write {self._path} ({describe(error)}).")
            self._path = None
