"""Signs of trouble in a run's metrics. The trainer looks for them as it goes, and `diagnose` afterwards."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from vlm_grpo.diagnostics.history import Row, column, reward_names
from vlm_grpo.diagnostics.trends import Trend, collapse_of, fresh_rollouts, rises_in_sum, trend_of
from vlm_grpo.findings import Finding

WINDOW = 10
FEWEST_STEPS = 16
RUINOUS_KL = 50.0
CODES = (
    *("sampler-gap", "reward-unscored", "no-signal", "no-learning", "no-gradient", "weights-unchanged"),
    *("kl-exploding", "replies-truncated", "format-only", "reward-collapsed", "host-memory-grows"),
    "rewards-disagree",
)
# Mean gaps between the sampler's and the learner's log-probs that rounding does not explain.
_GAP_LIMIT_FP32 = 1e-3
_GAP_LIMIT_BF16 = 0.1
_GAP_FIXES = {
    "builtin": "Compare with --share_prompt false and --bf16 false.",
    "saved": "Use the model and temperature that saved the rollouts, or set --rollout_is_threshold.",
    "vllm": "The likely cause is stale weights or caches in the engine: see that each update reaches it and "
    "clears its prefix and encoder cache. If the first step has the gap too, compare temperature and top_p.",
}
_KL_LIMIT = 2.0
_SHORT_REPLY = 32  # tokens: a bare answer, which a limit may be meant to cut


@dataclass(frozen=True)
class Setup:
    """What the metrics do not say of a run. The defaults suit another trainer's log."""

    sampler: str = "vllm"
    exact: bool = False  # it computes in fp32
    has_groups: bool = True

    @classmethod
    def of(cls, rollout: str | None, replays: bool, num_generations: int, exact: bool) -> "Setup":
        sampler = "saved" if replays else "vllm" if rollout in ("vllm", "vllm_server") else "builtin"
        return cls(sampler, exact, num_generations > 1)


@dataclass(frozen=True)
class Gains:
    task: list[Trend]
    shape: list[Trend]  # with the share of replies that parse
    # Whether the task's rewards rose, and by more than readable replies alone would bring.
    is_learning: bool

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Gains":
        rows = fresh_rollouts(rows)
        task_names, shape_names = reward_names(rows)
        task = [trend for name in task_names if (trend := trend_of(rows, name))]
        shape = [trend for name in shape_names if (trend := trend_of(rows, name))]
        parsing = trend_of(rows, "parse_rate")
        risen = [trend for trend in task if trend.direction > 0]
        if parsing and parsing.direction > 0:
            shape.append(parsing)
            risen = [trend for trend in risen if not _is_from_parsing(rows, trend, parsing)]
        fallen = [trend for trend in task if trend.direction < 0]
        return cls(task, shape, bool(risen) and (not fallen or rises_in_sum(risen + fallen)))

    @property
    def format_rose(self) -> bool:
        return any(trend.direction > 0 for trend in self.shape)


def in_step(row: Row, setup: Setup) -> Iterator[Finding]:
    """What one step can show."""
    # After its first step, a run on saved rollouts has left the weights that sampled them.
    limit = _GAP_LIMIT_FP32 if setup.exact else _GAP_LIMIT_BF16
    if row.get("sampler_gap", 0) > limit and not (setup.sampler == "saved" and row["step"] > 1):
        message = f"Sampler and learner differ by {row['sampler_gap']:.2g} in log-probability"
        yield Finding("warning", "sampler-gap", f"{message} at step {row['step']}.", _GAP_FIXES[setup.sampler])
    if row.get("reward_timeouts") or row.get("reward_errors"):
        message = "A reward timed out or failed on a reply. reward_timeouts and reward_errors count these."
        yield Finding("warning", "reward-unscored", message, "If they are many, raise --reward_timeout.")
    if row.get("rollout_is/masked_fraction", 0) > 0.5:
        message = "Importance sampling rejects most tokens, so little is learned."
        yield Finding("warning", "sampler-gap", message, "Widen the bounds, or use --rollout_is_level token.")


def in_last_steps(rows: Sequence[Row], setup: Setup) -> Iterator[Finding]:
    recent = rows[-WINDOW:]
    if len(kl := column(recent[-5:], "kl")) == 5 and median(kl) > _KL_LIMIT and not _explains_kl(rows, median(kl)):
        message = f"The KL to the reference is {median(kl):.3g} a token: the model is far from where it began."
        yield Finding(
            "warning", "kl-exploding", message, "Read the replies. Lower the learning rate, or raise beta."
        )
    if len(recent) < WINDOW:
        return
    if all(is_flat(row, setup) for row in recent):
        yield _no_signal(rows, setup)
    elif stuck := _why_weights_stay(recent):
        yield stuck
    cut, lengths = column(recent, "truncated_share"), column(recent, "completion_length")
    if cut and lengths and fmean(cut) > 0.5 and fmean(lengths) >= _SHORT_REPLY:
        message = f"{fmean(cut):.0%} of the latest replies were cut at the length limit."
        fix = "Raise max_completion_length, unless the replies repeat themselves."
        yield Finding("warning", "replies-truncated", message, fix)


def in_whole_run(rows: Sequence[Row], gains: Gains) -> Iterator[Finding]:
    if len(rows) < FEWEST_STEPS:
        return
    fresh = fresh_rollouts(rows)
    for name in dict.fromkeys(["reward", *(trend.name for trend in gains.task)]):
        if collapse := collapse_of(fresh, name):
            step, peak, end = collapse
            message = f"{name} was {peak:.3g} around step {step}, and is {end:.3g} now."
            fix = f"Read the replies, then resume from before step {step} with a lower learning rate or more beta."
            yield Finding("warning", "reward-collapsed", message, fix)
            break
    if {1, -1} <= {trend.direction for trend in gains.task}:
        moved = "; ".join(str(trend) for trend in gains.task if trend.direction)
        fix = "Read the replies: one reward may be won at the other's cost. Mend it, or change reward_weights."
        yield Finding("warning", "rewards-disagree", f"The task's rewards move apart: {moved}.", fix)
    is_hollow = any("format" in trend.name.lower() and trend.end > 0.9 for trend in gains.shape) and all(
        abs(trend.end) < 0.05 for trend in gains.task
    )
    if not gains.is_learning and (gains.format_rose or (is_hollow and gains.task)):
        yield _format_only(gains)
    memory = column(rows, "memory/host_peak_gb")
    marks = [memory[len(memory) * fifth // 5 - 1] for fifth in range(1, 6)] if len(memory) >= 5 else []
    if marks and marks[-1] - marks[0] > 4 and all(later > 1.03 * earlier for earlier, later in pairwise(marks)):
        message = (
            f"The host's memory keeps growing: {marks[0]:.0f} GB after the first steps, {marks[-1]:.0f} GB now."
        )
        fix = "Look for a cache or a list that grows, in reward code too, and save checkpoints often."
        yield Finding("warning", "host-memory-grows", message, fix)


def is_flat(row: Row, setup: Setup) -> bool:
    """Whether no reply had an advantage. A group of one has no spread to show, so there the advantages tell."""
    if row.get("advantage_abs", row.get("advantage_max")) == 0:
        return True
    if "frac_reward_zero_std" in row:
        return setup.has_groups and row["frac_reward_zero_std"] == 1
    return setup.has_groups and row.get("reward_std", math.inf) < 1e-6


def _explains_kl(rows: Sequence[Row], kl: float) -> bool:
    """Learning a bare answer changes every token of the reply, so there a large KL is the price of the gain."""
    is_short = rows[-1].get("completion_length", math.inf) < _SHORT_REPLY
    reward = trend_of(rows, "reward") if is_short and kl < RUINOUS_KL else None
    return reward is not None and reward.direction > 0


def _no_signal(rows: Sequence[Row], setup: Setup) -> Finding:
    recent = rows[-WINDOW:]
    message = f"In the last {WINDOW} steps no reply had an advantage over another, so nothing was learned."
    distinct, rewards = column(recent, "distinct_completions"), column(recent, "reward")
    if distinct and max(distinct) == 1 and setup.has_groups:
        message += " The replies of each group are identical."
        fix = "Raise the temperature, and see that top_k is not 1."
        if rows[0].get("distinct_completions", 1) > 1:
            fix = "If they are right, the task is solved: add harder rows. If not, lower the learning rate."
    elif rewards and not any(rewards):
        message += " Every reward is 0."
        fix = "Read the replies: the reward does not fit their form, or the task is too hard to be hit by chance."
    else:
        fix = "Read the replies: the task is too hard or too easy, or the reward does not fit them."
        fix += (
            "" if distinct else " If a group's replies are identical, the model's generation config has top_k 1."
        )
    return Finding("warning", "no-signal", message, fix)


def _why_weights_stay(recent: Sequence[Row]) -> Finding | None:
    def never_above(name: str, limit: float) -> bool:
        return len(values := column(recent, name)) == len(recent) and max(values) <= limit

    if never_above("learning_rate", 0) and "time/gen" not in recent[-1]:  # EasyR1's console may round it to 0
        return Finding("warning", "no-learning", "The learning rate is 0.", "Set a learning rate above 0.")
    if never_above("grad_norm", 0):
        message = f"The gradient has been 0 for {WINDOW} steps, though the rewards differ."
        fix = "See that something is trainable (a loaded adapter is frozen), and that not every reply is masked."
        return Finding("warning", "no-gradient", message, fix)
    if never_above("weights_changed", 0.01) and never_above("update_skipped", 0):
        message = f"For {WINDOW} steps the updates changed under 1% of the weights: they are lost in rounding."
        return Finding("warning", "weights-unchanged", message, "Raise the learning rate.")
    return None


def _format_only(gains: Gains) -> Finding:
    shape = max(gains.shape, key=lambda trend: (trend.direction, trend.end))
    if not gains.task:
        message = f"Every reward is for the shape of a reply, and {shape}."
        return Finding("warning", "format-only", message, "Add a reward for the right answer.")
    task = max(gains.task, key=lambda trend: (trend.direction < 0, trend.direction))
    rest = ", which the readable replies account for" if task.direction > 0 else ""
    fix = (
        "Read the replies beside their images, and check the labels and the box frame with `vlm-grpo check "
        "--rehearse`. If those are sound, train on: the task often follows the format by some hundred steps."
    )
    return Finding("warning", "format-only", f"Only the format is being learned: {shape}; {task}{rest}.", fix)


def _is_from_parsing(rows: Sequence[Row], task: Trend, parsing: Trend) -> bool:
    """More replies are read, and those that are read are no more often right."""
    parsed = [
        {"share": row[task.name] / row["parse_rate"]} for row in rows if task.name in row and row.get("parse_rate")
    ]
    among_parsed = trend_of(parsed, "share")
    if not among_parsed or among_parsed.direction > 0:
        return False
    return among_parsed.start * (parsing.end - parsing.start) > 0.75 * (task.end - task.start)
