"""What a run logged, under our names for the metrics, whichever trainer wrote it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.task_reward import TaskRule

Row = dict[str, float]

OURS = "vlm-grpo"
HELD_OUT = "val/"
WINDOW = 10  # the steps that count as recent
_OUR_NAMES = {
    # TRL
    "completions/mean_length": "completion_length",
    "completions/clipped_ratio": "truncated_share",
    "sampling/sampling_logp_difference/mean": "sampler_gap",
    "step_time": "time/step",
    # ms-swift, and Megatron under it
    "response_clip_ratio": "truncated_share",
    "entropy/mean": "entropy",
    "grad norm": "grad_norm",
    "learning rate": "learning_rate",
    # EasyR1 and verl
    "reward/overall": "reward",
    "reward_score": "reward",
    "actor/pg_loss": "loss",
    "actor/entropy": "entropy",
    "actor/grad_norm": "grad_norm",
    "actor/kl_loss": "kl",
    "actor/kl_penalty": "kl",
    "actor/reward_kl_penalty": "kl",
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
    (re.compile(r"timing(?:_s)?/(.+)"), r"time/\1"),
)
_HELD_OUT_NAME = re.compile(r"(?:val|eval)[/_](.+)")
_EASYR1_HELD_OUT_REWARD = re.compile(r"val/(\w+)_reward")
# verl's scores for one data source. If a reward returns only a number, `acc` is the total score.
_VERL_HELD_OUT = re.compile(r"(?:val/)?test_score/.+|val-core/.+/(?:reward|(acc))/mean@\d+")
_HUGE = 1e100
# Other trainers' supervised logs, and their GRPO steps that reuse a rollout, each lack one of these.
_SUPERVISED_METRICS = {"loss", "entropy", "completion_length", "time/step"}
UNUSED_TASK_REWARD = Finding(
    "warning",
    "setting-no-effect",
    "task_reward has no effect: the log has no named rewards.",
    "Remove the setting.",
)


@dataclass
class History:
    path: Path
    trainer: str = "an unknown trainer"
    steps: list[Row] = field(default_factory=list)
    held_out: list[Row] = field(default_factory=list)
    # The errors that ended the run, the likeliest root cause first, followed by the run's warnings.
    events: list[Finding] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)  # only for vlm-grpo runs
    rule: TaskRule = field(default_factory=TaskRule)
    finished: bool = False
    is_running: bool | None = None  # None if the log does not show it
    is_numbered: bool = True  # False if the log has no step numbers; one row may then cover many steps

    def add(self, step: int, logged: Mapping[str, float]) -> bool:
        """Add one logged row, which uses its trainer's metric names. Returns whether it was a training step."""
        row = {our_name(name): value for name, value in logged.items()}
        if "critic/score/mean" in row:
            row.setdefault("reward", row["critic/score/mean"])
        if "actor/entropy_loss" in row:  # the only entropy that EasyR1 and early versions of verl log
            row.setdefault("entropy", row["actor/entropy_loss"])
        scores = {name.removeprefix(HELD_OUT): row.pop(name) for name in list(row) if name.startswith(HELD_OUT)}
        if scores := _verl_scores(logged) | scores:
            _place(self.held_out, scores | {"step": step})
        parts = [value for name, value in row.items() if name.startswith("rewards/")]
        if "reward" not in row and parts and "rewards/chosen" not in row:  # DPO's are log-probability ratios
            row["reward"] = sum(parts)
        # ms-swift logs no reward at a step that reuses a rollout. Keep such a step only if it is not finite.
        is_broken = bool(self.steps) and not math.isfinite(row.get("loss", 0) + row.get("grad_norm", 0))
        if is_step := "reward" in row or is_broken or is_supervised_step(logged):
            _place(self.steps, row | {"step": step})
        return is_step

    @property
    def reading_problems(self) -> list[Finding]:
        return [one for one in self.events if one.code == "log-format-unknown" or one == UNUSED_TASK_REWARD]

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


def is_supervised_step(row: Mapping[str, float]) -> bool:
    """Whether the row is a step of a cold start, which has a loss and no reward."""
    return "reward" not in row and row.keys() >= _SUPERVISED_METRICS


def column(rows: Sequence[Row], name: str) -> list[float]:
    """The finite values of a metric."""
    return [row[name] for row in rows if math.isfinite(row.get(name, math.nan))]


def names_in(rows: Sequence[Row], prefix: str) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name.startswith(prefix)))


def table(rows: Sequence[Row], names: Sequence[str]) -> NDArray[np.float64]:
    """An array with one column per name. It holds only the rows in which all those values are finite."""
    values = np.array([[row.get(name, math.nan) for name in names] for row in rows], dtype=np.float64)
    values = values.reshape(len(rows), len(names))
    return values[np.isfinite(values).all(axis=1)].clip(-_HUGE, _HUGE)


def steps_covered(rows: Sequence[Row]) -> int:
    """The number of steps that the rows cover. The first row counts as one logging interval."""
    if len(rows) < 2:
        return len(rows)
    interval = min(later["step"] - earlier["step"] for earlier, later in (rows[:2], rows[-2:]))
    return max(len(rows), int(rows[-1]["step"] - rows[0]["step"] + interval))


def latest(rows: Sequence[Row], steps: int, fewest_rows: int = 1) -> Sequence[Row]:
    """The last rows that cover that many steps, or none if the run is shorter."""
    if fewest_rows == 1 and len(rows) > 1 and rows[-1]["step"] - rows[-2]["step"] >= steps:
        return rows[-1:]
    counts = range(fewest_rows, min(max(steps, fewest_rows), len(rows)) + 1)
    return next((rows[-count:] for count in counts if steps_covered(rows[-count:]) >= steps), [])


def _verl_scores(logged: Mapping[str, float]) -> Row:
    """The mean over the data sources."""
    found = [(match, value) for name, value in logged.items() if (match := _VERL_HELD_OUT.fullmatch(name))]
    if not found:
        return {}
    name = "rewards/acc" if all(match[1] for match, _ in found) else "reward"
    return {name: sum(value for _, value in found) / len(found)}


def _place(rows: list[Row], row: Row) -> None:
    """Add a row. If the step number goes back, the run was restarted, and the rows of later steps are dropped."""
    while rows and rows[-1]["step"] > row["step"]:
        rows.pop()
    if rows and rows[-1]["step"] == row["step"]:
        rows[-1] |= row
    else:
        rows.append(row)
