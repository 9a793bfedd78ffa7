"""Steps with no learning signal: no reply has an advantage, or the weights do not change."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean

from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.task_reward import is_named_for_task
from vlm_grpo.training.health.history import WINDOW, Row, column, latest, names_in, steps_covered

NO_SIGNAL_CODES = ("no-signal", "no-learning", "no-gradient", "weights-unchanged")
WAYS_OUT_OF_ZERO_REWARD = (
    "To get the first rewards, train on example replies with `vlm-grpo cold-start`, find the rows that the model "
    "can sometimes solve with `vlm-grpo curate`, learn from a stronger model with --teacher_model, or give "
    "partial credit for the format with `--reward_funcs accuracy graded_format`."
)
_LONGEST_STREAK = 50  # logged steps
_CHANCE = 0.01
_ALL_TRUNCATED = 0.9


def no_signal_finding(rows: Sequence[Row], has_groups: bool, from_start: int = WINDOW) -> Finding | None:
    """A finding if the latest steps had no learning signal.

    If the run has had no signal since its first step, `from_start` steps are enough.
    """
    if streak := _significant_streak(rows, lambda row: _has_no_advantage(row, has_groups), from_start):
        return _no_signal(streak, rows[0], has_groups)
    recent = latest(rows, WINDOW, fewest_rows=2)

    def never_above(name: str, limit: float) -> bool:
        return 0 < len(values := column(recent, name)) == len(recent) and max(values) <= limit

    if never_above("learning_rate", 0) and "time/gen" not in recent[-1]:  # verl's console may round it to 0
        return Finding("warning", "no-learning", "The learning rate is 0.", "Set a learning rate above 0.")
    if streak := _significant_streak(rows, _has_no_gradient, from_start):
        return _no_gradient(streak)
    if never_above("weights_changed", 0.01) and never_above("update_skipped", 0):
        message = (
            f"For {WINDOW} steps the updates changed under 1% of the weights. "
            "The updates are so small that rounding removes them."
        )
        return Finding("warning", "weights-unchanged", message, "Raise the learning rate.")
    return None


def latest_steps_without_signal(rows: Sequence[Row], has_groups: bool) -> list[Row]:
    """The latest consecutive steps without a learning signal, even if there are too few for a finding."""
    return _trailing(rows, lambda row: _has_no_gradient(row) or _has_no_advantage(row, has_groups))


def with_ways_out(fix: str, rows: Sequence[Row]) -> str:
    """Extends the fix if no reply in these steps earned a reward, or none earned a reward for the task."""
    task = [name for name in names_in(rows, "rewards/") if is_named_for_task(name)]
    for names in (["reward"], task):
        if {value for name in names for value in column(rows, name)} == {0}:
            return f"{fix} {WAYS_OUT_OF_ZERO_REWARD}"
    return fix


def _has_no_advantage(row: Row, has_groups: bool) -> bool:
    """Whether no reply had an advantage. For groups of one reply, the reward's standard deviation is ignored."""
    if "teacher_kl" in row or "reward" not in row:  # the signal comes from a teacher, or from given replies
        return False
    if row.get("advantage_abs", row.get("advantage_max")) == 0:
        return True
    if "frac_reward_zero_std" in row:
        return has_groups and row["frac_reward_zero_std"] == 1
    return has_groups and row.get("reward_std", math.inf) < 1e-6


def _has_no_gradient(row: Row) -> bool:
    return row.get("grad_norm") == 0


def _trailing(rows: Sequence[Row], lacks_signal: Callable[[Row], bool]) -> list[Row]:
    return list(takewhile(lacks_signal, reversed(rows[-_LONGEST_STREAK:])))[::-1]


def _significant_streak(rows: Sequence[Row], lacks_signal: Callable[[Row], bool], from_start: int) -> list[Row]:
    """The latest consecutive steps without a signal, or none if chance explains them.

    With few prompts per step, many steps have no signal by chance.
    """
    streak = _trailing(rows, lacks_signal)
    earlier = rows[-len(streak) - _LONGEST_STREAK : -len(streak)]
    if len(streak) < 2 or steps_covered(streak) < (WINDOW if earlier else from_start):
        return []
    earlier_without_signal = sum(map(lacks_signal, earlier))
    chance = ((earlier_without_signal + 1) / (len(earlier) + 2)) ** len(streak)
    is_sure = (
        not earlier_without_signal
        or chance < _CHANCE
        or len(streak) == _LONGEST_STREAK
        or _truncated_share(streak) > _ALL_TRUNCATED
    )
    return streak if is_sure else []


def _truncated_share(rows: Sequence[Row]) -> float:
    return fmean(column(rows, "truncated_share") or [0.0])


def _no_signal(streak: Sequence[Row], first: Row, has_groups: bool) -> Finding:
    steps = steps_covered(streak)
    message = f"In the last {steps} steps no reply had an advantage over another, so nothing was learned."
    recent = streak[-WINDOW:]
    distinct, rewards = column(recent, "distinct_completions"), column(recent, "reward")
    if distinct and max(distinct) == 1 and has_groups:
        message += " The replies of each group are identical."
        fix = "Raise the temperature, and check that top_k is not 1."
        if first.get("distinct_completions", 1) > 1:
            fix = (
                "If the replies are right, the task is solved: add harder rows. "
                "Otherwise, lower the learning rate."
            )
    elif rewards and not any(rewards):
        message += " Every reward is 0."
        fix = (
            "Read the replies. Either the reward does not accept their format, or the task is so hard that no "
            "reply is right by chance."
        )
    else:
        fix = "Read the replies. Either the task is too hard or too easy, or the reward does not suit the replies."
        fix += (
            "" if distinct else " If a group's replies are identical, the model's generation config has top_k 1."
        )
    return Finding("warning", "no-signal", message, with_ways_out(fix, recent))


def _no_gradient(streak: Sequence[Row]) -> Finding:
    though = ", though the rewards differ" if any(column(streak, "reward_std")) else ""
    message = f"The gradient has been 0 since step {streak[0]['step']:.0f}{though}."
    fix = (
        "Check that some weights are trainable (a loaded LoRA adapter is frozen), and that not every reply is "
        "masked."
    )
    if (truncated := _truncated_share(streak)) > _ALL_TRUNCATED:
        message += (
            f" {truncated:.0%} of the replies were cut at the length limit, and masking those leaves no loss."
        )
        fix = (
            "Stop the run and read the truncated replies. Raise max_completion_length or turn off "
            "mask_truncated_completions. If the replies repeat themselves, go back to an earlier checkpoint."
        )
    return Finding("warning", "no-gradient", message, fix)
