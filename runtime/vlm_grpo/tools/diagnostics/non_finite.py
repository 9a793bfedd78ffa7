"""Finds the step at which a run's NaNs began, and their likely cause."""

import math
from collections.abc import Sequence
from statistics import median

from vlm_grpo.core.findings import Finding
from vlm_grpo.training.checkpoints.run_folder import RunFolder
from vlm_grpo.training.health.history import OURS, History, Row, column, steps_covered

_WATCHED = ("reward", "reward_std", "advantage_max", "sampler_gap", "kl", "loss", "grad_norm")
_LOGGED_ONLY = ("sampler_gap", "kl")  # a trainer may log these without training on them
_LASTING = 3  # steps in a row
_RECENT_STEPS = 10  # steps
_SPIKE = 20  # times the usual value
_GO_BACK = "Resume from a checkpoint before step {step} with a lower learning rate"


def non_finite_finding(history: History) -> Finding | None:
    """An error if the run has not recovered, and a warning if it has."""
    rows = history.steps
    bad = [index for index, row in enumerate(rows) if broken_metrics(row)]
    if not bad:
        return None
    # Find the start of the last series of bad steps. A single skipped step long before that series is unrelated.
    first = bad[-1]
    for index in reversed(bad):
        if first - index <= _LASTING:
            first = index
    count = sum(index >= first for index in bad)
    ended_badly = any(event.level == "error" for event in history.events)
    recent_count = sum(index >= len(rows) - _RECENT_STEPS for index in bad)
    is_mostly_bad = recent_count >= _LASTING and recent_count > min(len(rows), _RECENT_STEPS) / 2
    is_long = count >= _LASTING or (count == len(rows) - first and steps_covered(rows[first:]) >= _RECENT_STEPS)
    is_lasting = is_mostly_bad or (bad[-1] == len(rows) - 1 and (is_long or ended_badly))
    step, names = int(rows[first]["step"]), " and ".join(broken_metrics(rows[first]))
    if all(_has_finite_update(rows[index]) for index in bad if index >= first) and not any(
        _spike(rows[: first + 1], name) for name in _LOGGED_ONLY
    ):
        message = (
            f"{names} is not finite at step {step}, and at {len(bad)} of {len(rows)} logged steps in all. "
            "The loss and the gradient are finite, so the update itself may be valid."
        )
        fix = (
            "Look for a batch whose replies were all masked, for example because they were truncated. "
            "A mean over no tokens is NaN."
        )
        return Finding("warning", "metric-not-finite", message, fix)
    cause, fix = _likely_cause(rows[:first], rows[first])
    fix = fix.format(step=step)
    batch = RunFolder(history.path).rollout_file(step)
    file = str(batch) if history.trainer == OURS and batch.exists() else None
    if is_lasting:
        message = f"The first bad step is {step}, where {names} stopped being finite. {cause}"
        return Finding("error", "non-finite", message, fix, file)
    message = f"{len(bad)} of {len(rows)} steps were not finite, most recently {names} at step {step}. {cause}"
    return Finding("warning", "update-skipped", message, f"Only if it repeats: {fix[0].lower()}{fix[1:]}", file)


def broken_metrics(row: Row) -> list[str]:
    return [name for name in _WATCHED if not math.isfinite(row.get(name, 0))]


def _has_finite_update(row: Row) -> bool:
    return {"loss", "grad_norm"} <= row.keys() and set(broken_metrics(row)) <= set(_LOGGED_ONLY)


def _likely_cause(before: Sequence[Row], row: Row) -> tuple[str, str]:
    broken = broken_metrics(row)
    if "reward" in broken:
        return "A reward function returned NaN or infinity.", "Make the reward return a number for every reply."
    if {"reward_std", "advantage_max"} & set(broken):
        return (
            "A group of one reply has no standard deviation to divide by.",
            "Sample at least two replies per prompt.",
        )
    if row.get("truncated_share") == 1 and all(other.get("truncated_share") != 1 for other in before[-3:]):
        cause = "Every reply was truncated at the length limit, so masking them may have left nothing to average."
        return cause, "Raise max_completion_length, or do not mask truncated replies."
    if not before and row["step"] > 1:
        return "No earlier step is logged, so the cause is not known.", f"{_GO_BACK}, and log every step."
    if not before:
        cause = "Nothing had been learned yet, so the cause is the precision, the attention kernel or the weights."
        return cause, (
            "Compute in a wider type (bf16 instead of fp16, or fp32 instead of bf16), and try "
            "--attn_implementation sdpa."
        )
    for name, what, extra_fix in (
        ("sampler_gap", "the sampler had drifted from the learner", ", and check the weight sync"),
        ("kl", "the policy had moved far from its reference", " or a higher beta"),
        ("grad_norm", "the updates were too large", " or a lower max_grad_norm"),
    ):
        if spike := _spike([*before, row], name):
            return f"{spike} before that: {what}.", f"{_GO_BACK}{extra_fix}."
    if broken == ["grad_norm"]:
        cause = "The loss was finite and nothing spiked first, so the backward pass overflowed on that batch."
        return cause, "Read that step's replies. Compute in a wider floating-point type. Under ZeRO-3, try ZeRO-2."
    return "The forward pass failed, so the update before it probably broke the weights.", f"{_GO_BACK}."


def _spike(rows: Sequence[Row], name: str) -> str | None:
    recent = column(rows[-6:], name)
    usual = column(rows[:-6], name) or recent[:1]
    floor = 0.05 if name == "sampler_gap" else 1
    if recent and max(recent) > max(floor, _SPIKE * median(usual)):
        return f"{name} went from {median(usual):.2g} to {max(recent):.3g}"
    return None
