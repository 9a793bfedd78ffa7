"""What a run logged, under our names for the metrics, whichever trainer wrote it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from vlm_grpo.findings import Finding

Row = dict[str, float]

OURS = "vlm-grpo"
HELD_OUT = "val/"
_OUR_NAMES = {
    # TRL
    "completions/mean_length": "completion_length",
    "completions/clipped_ratio": "truncated_share",
    "sampling/sampling_logp_difference/mean": "sampler_gap",
    "step_time": "time/step",
    # EasyR1
    "reward/overall": "reward",
    "reward_score": "reward",
    "actor/pg_loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/kl_loss": "kl",
    "actor/kl_penalty": "kl",
    "actor/lr": "learning_rate",
    "critic/advantages/max": "advantage_max",
    "response_length/mean": "completion_length",
    "response_length/clip_ratio": "truncated_share",
    "perf/cpu_memory_used_gb": "memory/host_peak_gb",
    # XTuner
    "response/rewards/mean": "reward",
    "response/advantages/max": "advantage_max",
    "response/response_len/mean": "completion_length",
    "mismatch/mismatch_logprob_abs_diff": "sampler_gap",
    "mismatch/mismatch_kl": "sampler_kl",
    "mismatch/mismatch_k3_kl": "sampler_k3_kl",
    "train_metrics/worker_0/step_avg_grad_norm": "grad_norm",
}
_RENAMINGS = (
    (re.compile(r"rewards/(.+)/mean"), r"rewards/\1"),
    (re.compile(r"rewards/(.+)/std"), r"spread/\1"),
    (re.compile(r"reward/(.+)"), r"rewards/\1"),
    (re.compile(r"timing_s/(.+)"), r"time/\1"),
)
_HELD_OUT_NAME = re.compile(r"(?:val|eval)[/_](.+)")
_EASYR1_HELD_OUT_REWARD = re.compile(r"val/(\w+)_reward")
_SHAPE = re.compile(
    r"(?i)(?<![a-z])(?:format|length|len_|repetition|overlong|penalty|tag_count|xmlcount|reasoning_steps"
    r"|cosine_(?:scaled|reward))"
)
_TASK = re.compile(r"(?i:accuracy|(?<!in)correct|(?<![a-z])[cdgm]?iou(?![a-z]))|IoU")
_RIGHT_FORMAT = re.compile(r"(?i)correct_?format|format_?(?:correct|accuracy)")


@dataclass
class History:
    path: Path
    trainer: str = "an unknown trainer"
    steps: list[Row] = field(default_factory=list)
    held_out: list[Row] = field(default_factory=list)
    # What ended the run, the likeliest root cause first, and then the warnings that it gave.
    events: list[Finding] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # of our own runs
    finished: bool = False

    def add(self, step: int, logged: Mapping[str, float]) -> bool:
        """Takes one logged row under its trainer's names. Returns whether it was a training step."""
        row = {our_name(name): value for name, value in logged.items()}
        if "critic/score/mean" in row:
            row.setdefault("reward", row["critic/score/mean"])
        scores = {name.removeprefix(HELD_OUT): row.pop(name) for name in list(row) if name.startswith(HELD_OUT)}
        if scores:
            _place(self.held_out, scores | {"step": step})
        if "reward" not in row and (parts := [v for name, v in row.items() if name.startswith("rewards/")]):
            row["reward"] = sum(parts)
        if "reward" in row:
            _place(self.steps, row | {"step": step})
        return "reward" in row

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]["step"]) if self.steps else 0


@lru_cache(maxsize=4096)
def our_name(name: str) -> str:
    if reward := _EASYR1_HELD_OUT_REWARD.fullmatch(name):
        return HELD_OUT + our_name(f"reward/{reward[1]}")
    if held_out := _HELD_OUT_NAME.fullmatch(name):
        return HELD_OUT + our_name(held_out[1])
    if name in _OUR_NAMES:
        return _OUR_NAMES[name]
    return next((match.expand(new) for old, new in _RENAMINGS if (match := old.fullmatch(name))), name)


def column(rows: Sequence[Row], name: str) -> list[float]:
    """The finite values of a metric."""
    return [row[name] for row in rows if math.isfinite(row.get(name, math.nan))]


def names_in(rows: Sequence[Row], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name.startswith(prefix)))


def reward_names(rows: Sequence[Row]) -> tuple[list[str], list[str]]:
    """The rewards for doing the task, and those for a reply's shape. A blend of both counts by its parts."""
    names = names_in(rows, "rewards/")
    blends = {name.rpartition("/")[0] for name in names if name.count("/") > 1 and _is_shape(name)}
    kept = [name for name in names if name not in blends and name.rpartition("/")[0] not in set(names) - blends]
    shapes = [name for name in kept if _is_shape(name)]
    return [name for name in kept if name not in shapes] if names else ["reward"], shapes


def _is_shape(name: str) -> bool:
    own = name.rpartition("/")[2]
    return bool(_SHAPE.search(own)) and not _TASK.search(_RIGHT_FORMAT.sub("", own))


def _place(rows: list[Row], row: Row) -> None:
    """A step that comes again belongs to a restart, which replaces what it went back over."""
    while rows and rows[-1]["step"] > row["step"]:
        rows.pop()
    if rows and rows[-1]["step"] == row["step"]:
        rows[-1] |= row
    else:
        rows.append(row)
