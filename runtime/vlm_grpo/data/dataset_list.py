"""The YAML file that VLM-R1's grpo_rec.py takes as --dataset_name.

The file lists data files, and how many rows to take from each.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vlm_grpo.config.yaml_file import YAML_SUFFIXES, read_config
from vlm_grpo.core.findings import Finding, InputError, did_you_mean, excerpt
from vlm_grpo.data.labelled.yolo import is_yolo
from vlm_grpo.data.meta import resolve_listed_path

_KEYS = ("json_path", "sampling_strategy")
_STRATEGY = re.compile(r"all|(first|end|random):\s*([1-9]\d{0,17})(%?)")
_FORMAT_FIX = "Write `datasets:`, and under it a line `- json_path: FILE` for each file of rows."


@dataclass(frozen=True)
class ListedFile:
    path: Path
    strategy: str = "all"
    amount: int = 0
    in_percent: bool = False

    def rows(self, count: int, seed: Sequence[int]) -> Sequence[int]:
        taken = min(count, math.ceil(self.amount * count / 100) if self.in_percent else self.amount)
        if self.strategy == "random":
            return sorted(np.random.RandomState(list(seed)).permutation(count)[:taken].tolist())
        return {"all": range(count), "first": range(taken), "end": range(count - taken, count)}[self.strategy]


def is_dataset_list(path: Path) -> bool:
    return path.suffix.lower() in YAML_SUFFIXES and not path.is_dir() and not is_yolo(path)


def read_dataset_list(path: Path, findings: list[Finding]) -> list[ListedFile]:
    file = read_config(path, "list of data sets", _FORMAT_FIX)
    entries = file.values.get("datasets")
    if not isinstance(entries, list) or not entries:
        fix = f"{_FORMAT_FIX} A YOLO file needs `names`. If this file holds rows, convert it to JSONL."
        raise InputError("bad-meta", "The file lists no `datasets`.", fix, file.path, file.lines.get("datasets"))
    unknown = [(key, ["datasets"], file.lines.get(key)) for key in file.values if key != "datasets"]
    listed = []
    for number, entry in enumerate(entries):
        line = file.lines.get(f"datasets[{number}]")
        listed.append(_listed_file(entry, path, line))
        unknown += [(str(key), list(_KEYS), line) for key in entry if key not in _KEYS]
    for key, known, line in unknown:
        fix = f"{did_you_mean(key, known)}The valid keys are: {', '.join(known)}."
        message = f"The key {excerpt(key)} has no effect."
        findings.append(Finding("warning", "setting-no-effect", message, fix, file.path, line))
    return listed


def _listed_file(entry: Any, path: Path, line: int | None) -> ListedFile:
    name = entry.get("json_path") if isinstance(entry, dict) else None
    if not isinstance(name, str) or not name:
        raise InputError(
            "bad-meta", f"This entry has no json_path: {excerpt(entry)}.", _FORMAT_FIX, str(path), line
        )
    strategy = entry.get("sampling_strategy") or "all"
    if not (match := _STRATEGY.fullmatch(str(strategy))):
        fix = (
            "Write all, first:N, end:N or random:N. N is a number or a percentage, as in first:1000 or random:10%."
        )
        raise InputError("bad-meta", f"sampling_strategy cannot be {excerpt(strategy)}.", fix, str(path), line)
    return ListedFile(resolve_listed_path(name, path), match[1] or "all", int(match[2] or 0), bool(match[3]))
