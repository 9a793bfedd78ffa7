"""Steps that teach nothing: no reply has an advantage, or the weights do not move."""

import math
from collections.abc import Callable, Sequence
from itertools import takewhile
from statistics import fmean

from vlm_grpo.diagnostics.history import WINDOW, Row, column, latest, steps_covered
from vlm_grpo.findings import Finding

DEAD_CODES = ("no-signal", "no-learning", "no-gradient", "weights-unchanged")
_LONGEST_STRETCH = 50  # logged steps
_CHANCE = 0.01
_ALL_CUT = 0.9


def dead_run_finding(rows: Sequence[Row], has_groups: bool, from_start: int = WINDOW) -> Finding | None:
    """For the latest steps. A run that was dead from its first step needs only `from_start` of them."""
    if stretch := _lasting(rows, lambda row: _is_flat(row, has_groups), from_start):
        return _no_signal(stretch, rows[0], has_groups)
    recent = latest(rows, WINDOW, fewest_rows=2)

    def never_above(name: str, limit: float) -> bool:
        return 0 < len(values := column(recent, name)) == len(recent) and max(values) <= limit

    if never_above("learning_rate", 0) and "time/gen" not in recent[-1]:  # verl's console may round it to 0
        return Finding("warning", "no-learning", "The learning rate is 0.", "Set a learning rate above 0.")
    if stretch := _lasting(rows, _has_no_gradient, from_start):
        return _no_gradient(stretch)
    if never_above("weights_changed", 0.01) and never_above("update_skipped", 0):
        message = f"For {WINDOW} steps the updates changed under 1% of the weights: they are lost in rounding."
        return Finding("warning", "weights-unchanged", message, "Raise the learning rate.")
    return None


def latest_dead_steps(rows: Sequence[Row], has_groups: bool) -> list[Row]:
    """However few they are."""
    return _trailing(rows, lambda row: _has_no_gradient(row) or _is_flat(row, has_groups))


def _is_flat(row: Row, has_groups: bool) -> bool:
    """Whether no reply had an advantage. A group of one has no spread to show, so there the advantages tell."""
    if row.get("advantage_abs", row.get("advantage_max")) == 0:
        return True
    if "frac_reward_zero_std" in row:
        return has_groups and row["frac_reward_zero_std"] == 1
    return has_groups and row.get("reward_std", math.inf) < 1e-6


def _has_no_gradient(row: Row) -> bool:
    return row.get("grad_norm") == 0


def _trailing(rows: Sequence[Row], is_dead: Callable[[Row], bool]) -> list[Row]:
    return list(takewhile(is_dead, reversed(rows[-_LONGEST_STRETCH:])))[::-1]


def _lasting(rows: Sequence[Row], is_dead: Callable[[Row], bool], from_start: int) -> list[Row]:
    """The dead steps at the end, unless chance explains them: with few prompts a step, many steps are dead."""
    stretch = _trailing(rows, is_dead)
    earlier = rows[-len(stretch) - _LONGEST_STRETCH : -len(stretch)]
    if len(stretch) < 2 or steps_covered(stretch) < (WINDOW if earlier else from_start):
        return []
    dead = sum(map(is_dead, earlier))
    chance = ((dead + 1) / (len(earlier) + 2)) ** len(stretch)
    is_sure = not dead or chance < _CHANCE or len(stretch) == _LONGEST_STRETCH or _cut_share(stretch) > _ALL_CUT
    return stretch if is_sure else []


def _cut_share(rows: Sequence[Row]) -> float:
    return fmean(column(rows, "truncated_share") or [0.0])


def _no_signal(stretch: Sequence[Row], first: Row, has_groups: bool) -> Finding:
    steps = steps_covered(stretch)
    message = f"In the last {steps} steps no reply had an advantage over another, so nothing was learned."
    recent = stretch[-WINDOW:]
    distinct, rewards = column(recent, "distinct_completions"), column(recent, "reward")
    if distinct and max(distinct) == 1 and has_groups:
        message += " The replies of each group are identical."
        fix = "Raise the temperature, and see that top_k is not 1."
        if first.get("distinct_completions", 1) > 1:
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


def _no_gradient(stretch: Sequence[Row]) -> Finding:
    though = ", though the rewards differ" if any(column(stretch, "reward_std")) else ""
    message = f"The gradient has been 0 since step {stretch[0]['step']:.0f}{though}."
    fix = "See that something is trainable (a loaded adapter is frozen), and that not every reply is masked."
    if (cut := _cut_share(stretch)) > _ALL_CUT:
        message += f" {cut:.0%} of the replies were cut at the length limit, and masking those leaves no loss."
        fix = (
            "Stop it, and read the cut replies. Raise max_completion_length or turn off "
            "mask_truncated_completions; if they repeat themselves, go back to an earlier checkpoint."
        )
    return Finding("warning", "no-gradient", message, fix)
