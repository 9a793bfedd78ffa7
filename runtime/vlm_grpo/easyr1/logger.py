"""Replaces EasyR1's `verl.utils.logger`."""

import json
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import printable
from vlm_grpo.training.tracking.trackers import TRACKERS, Trackers


class Tracker:
    """The `file` logger appends to its files, so a resumed run keeps the earlier entries."""

    def __init__(self, loggers: str | Sequence[str] = "console", config: Mapping[str, Any] | None = None) -> None:
        self._names = [loggers] if isinstance(loggers, str) else list(loggers)
        for name in set(self._names) - {"console", "file", *TRACKERS}:
            raise ValueError(f"Unknown logger {name!r}: use console, file or one of {', '.join(TRACKERS)}.")
        trainer = (config or {}).get("trainer", {})
        project, name = trainer.get("project_name", "easy_r1"), trainer.get("experiment_name", "demo")
        self._folder = Path(trainer.get("save_checkpoint_path") or Path("checkpoints", project, name))
        if self._names != ["console"]:
            self._folder.mkdir(parents=True, exist_ok=True)
        if "file" in self._names:
            (self._folder / "experiment_config.json").write_text(json.dumps(config, indent=1, default=str))
        external = [name for name in self._names if name in TRACKERS]
        self._trackers = Trackers(external, self._folder, project, name, config or {}, Console().report)
        self.finish = weakref.finalize(self, self._trackers.close)

    def log(self, data: Mapping[str, Any], step: int) -> None:
        numbers = {name: float(value) for name, value in data.items()}
        self._trackers.log(numbers, step)
        self._write("experiment_log.jsonl", json.dumps({"step": step, **_nested(numbers)}))

    def log_generation(self, samples: Sequence[tuple[str, str, str, float]], step: int) -> None:
        """Only the `console` and `file` loggers receive the samples."""
        for sample in samples:
            fields = dict(zip(("prompt", "output", "ground_truth", "score"), sample, strict=True))
            self._write("generations.log", json.dumps({"step": step, **fields}, ensure_ascii=False, default=float))

    def _write(self, file: str, line: str) -> None:
        if "console" in self._names:
            print(printable(line))
        if "file" in self._names:
            with (self._folder / file).open("a", encoding="utf-8") as stream:
                stream.write(line + "\n")


def _nested(flat: Mapping[str, float]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, value in sorted(flat.items()):
        node, parts = tree, name.split("/")
        # If a prefix of the name is itself a metric, the rest of the name is not nested.
        while len(parts) > 1 and isinstance(node.setdefault(parts[0], {}), dict):
            node = node[parts.pop(0)]
        node["/".join(parts)] = value
    return tree
