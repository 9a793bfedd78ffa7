"""A model against its baseline, row by row."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from vlm_grpo.evaluation.estimates import paired_difference, sign_test
from vlm_grpo.evaluation.figures import Results, flattened
from vlm_grpo.findings import Finding


def compare(model: Results, baseline: Results) -> dict[str, Any]:
    """The model's figures less the baseline's. Both hold the same rows, in the same order."""
    pairs = list(zip(model.rows, baseline.rows, strict=True))
    gains = [ours.right - theirs.right for ours, theirs in pairs]
    lenient = [ours.leniently_right - theirs.leniently_right for ours, theirs in pairs]
    rewards = [ours.reward - theirs.reward for ours, theirs in pairs]
    estimates = {
        "accuracy": paired_difference(gains),
        "parse_rate": paired_difference([ours.parsed - theirs.parsed for ours, theirs in pairs]),
        "lenient_accuracy": paired_difference(lenient),
        "reward": paired_difference(rewards, bound=max(1.0, *map(abs, rewards))),
    }
    if overlaps := [a.iou - b.iou for a, b in pairs if a.prediction.boxes == b.prediction.boxes == "one"]:
        estimates["mean_iou"] = paired_difference(overlaps)
    if model.detection and baseline.detection:
        theirs = baseline.detection.figures
        estimates |= {name: (figure - theirs[name]).estimate() for name, figure in model.detection.figures.items()}
    better, worse = sum(gain > 0 for gain in gains), sum(gain < 0 for gain in gains)
    # Over every pairing of a row's replies in which both gave an answer.
    from_answers = fmean(a.leniently_right * b.answered - b.leniently_right * a.answered for a, b in pairs)
    return {
        "rows": len(pairs),
        **flattened(estimates),
        "better_rows": better,
        "worse_rows": worse,
        "p_value": sign_test(better, worse),
        "from_format": fmean(gains) - fmean(lenient),
        "from_answering": fmean(lenient) - from_answers,
        "from_answers": from_answers,
    }


def comparison_findings(difference: dict[str, Any]) -> Iterator[Finding]:
    gain, (low, high) = difference["accuracy"], difference["intervals"]["accuracy"]
    if gain > 0 and difference["from_answers"] <= gain / 2:
        message = (
            f"Of the gain of {gain:.3f}, {difference['from_format']:.3f} is format alone, and "
            f"{difference['from_answering']:.3f} comes from rows where no answer could be read."
        )
        fix = "Evaluate the baseline with a prompt and a box frame that suit it, and pass --baseline_predictions."
        yield Finding("warning", "format-gain", message, fix)
    if low <= 0 <= high:
        message = f"The difference in accuracy, {gain:+.3f}, is within the noise of {difference['rows']:,} rows."
        yield Finding("note", "difference-unclear", message, "Four times the rows halve the interval.")
