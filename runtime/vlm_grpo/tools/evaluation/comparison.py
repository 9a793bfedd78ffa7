"""Compares a model with its baseline, row by row."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.tools.evaluation.figures import Results, flattened
from vlm_grpo.training.estimates import paired_difference, sign_test

_ACCURACY_KEYS = ("better_rows", "worse_rows", "p_value", "from_format", "from_answering", "from_answers")


def compare(model: Results, baseline: Results) -> dict[str, Any]:
    """The model's figures minus the baseline's. Both must have the same rows, in the same order."""
    pairs = list(zip(model.rows, baseline.rows, strict=True))
    judged = [(ours, theirs) for ours, theirs in pairs if ours.is_judged and theirs.is_judged]
    gains = [ours.right - theirs.right for ours, theirs in judged]
    lenient = [ours.leniently_right - theirs.leniently_right for ours, theirs in judged]
    rewards = [ours.reward - theirs.reward for ours, theirs in pairs]
    estimates = {
        "accuracy": paired_difference(gains) if judged else None,
        "parse_rate": paired_difference([ours.parsed - theirs.parsed for ours, theirs in pairs]),
        "lenient_accuracy": paired_difference(lenient) if judged else None,
        "reward": paired_difference(rewards, bound=max(1.0, *map(abs, rewards))),
    }
    if overlaps := [a.iou - b.iou for a, b in pairs if a.prediction.boxes == b.prediction.boxes == "one"]:
        estimates["mean_iou"] = paired_difference(overlaps)
    timed = [(a, b) for a, b in pairs if a.prediction.method == b.prediction.method == "temporal_iou"]
    if timed:
        estimates["mean_temporal_iou"] = paired_difference([a.temporal_iou - b.temporal_iou for a, b in timed])
    if model.detection and baseline.detection:
        theirs = baseline.detection.figures
        estimates |= {name: (figure - theirs[name]).estimate() for name, figure in model.detection.figures.items()}
    figures = {"rows": len(pairs), **flattened(estimates)}
    if not judged:
        return figures | dict.fromkeys(_ACCURACY_KEYS)
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    # The gain over all pairs of a model reply and a baseline reply to the same row, where both have an answer.
    from_answers = fmean(a.leniently_right * b.answered - b.leniently_right * a.answered for a, b in judged)
    return figures | {
        "better_rows": better,
        "worse_rows": worse,
        "p_value": sign_test(better, worse),
        "from_format": fmean(gains) - fmean(lenient),
        "from_answering": fmean(lenient) - from_answers,
        "from_answers": from_answers,
    }


def comparison_findings(difference: dict[str, Any]) -> Iterator[Finding]:
    if difference["accuracy"] is None:
        return
    gain, (low, high) = difference["accuracy"], difference["intervals"]["accuracy"]
    if gain > 0 and difference["from_answers"] <= gain / 2:
        message = (
            f"Accuracy rose by {gain:.3f}, but at most half of that is from better answers: "
            f"{difference['from_format']:.3f} comes from format alone, and "
            f"{difference['from_answering']:.3f} comes from rows where no answer could be read."
        )
        fix = "Evaluate the baseline with a prompt and a box frame that suit it, and pass --baseline_predictions."
        yield Finding("warning", "format-gain", message, fix)
    if low <= 0 <= high:
        message = f"The difference in accuracy, {gain:+.3f}, is within the noise of {difference['rows']:,} rows."
        fix = "Use more rows. With four times as many rows, the interval is half as wide."
        yield Finding("note", "difference-unclear", message, fix)


def reward_gain_findings(
    model: Results, baseline: Results, difference: dict[str, Any], rule: TaskRule
) -> Iterator[Finding]:
    """Warn if the reward rose beyond the noise, mostly from format rewards, and accuracy did not."""
    intervals = difference["intervals"]
    if difference["accuracy"] is None or intervals["reward"][0] <= 0 or intervals["accuracy"][0] > 0:
        return
    ours, theirs = model.reward_means(), baseline.reward_means()
    roles = rule.roles(list(ours))
    if risen := [name for name in roles.shape if ours[name] > theirs.get(name, ours[name])]:
        gains = {name: ours[name] - theirs.get(name, 0.0) for name in roles.task}
        from_task = sum(rule.weights.get(name.partition("/")[0], 1) * gain for name, gain in gains.items())
        if from_task < difference["reward"] / 2:
            moves = ", ".join(f"{name} went from {theirs[name]:.3f} to {ours[name]:.3f}" for name in risen)
            message = f"The gain of {difference['reward']:.3f} in reward comes mostly from format: {moves}."
            yield Finding("warning", "format-gain", message, "Report the accuracy, and not the reward.")
