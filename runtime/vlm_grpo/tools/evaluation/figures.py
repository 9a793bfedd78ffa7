"""Computes the figures of one model from its scored predictions."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from vlm_grpo.core.findings import Finding, excerpt
from vlm_grpo.rewards.catalog import GRADERS
from vlm_grpo.rewards.grounding import box_iou
from vlm_grpo.rewards.task_reward import TaskRule, blended_task_findings, unknown_task_finding
from vlm_grpo.tools.evaluation.coco import Truth
from vlm_grpo.tools.evaluation.detection import DetectionScores, score_detections
from vlm_grpo.tools.evaluation.leniency import LenientReader, Reading
from vlm_grpo.tools.evaluation.predictions import Prediction
from vlm_grpo.training.estimates import Estimate, pass_at_k, reported_ks, share

_MIN_REPORTED_SHARE = 0.1  # a problem is reported if it affects at least this share of the replies


@dataclass(frozen=True)
class RowResult:
    """Means over the replies to one row."""

    prediction: Prediction
    readings: list[Reading]

    @property
    def is_judged(self) -> bool:
        return any(sample.score.judged is not False for sample in self.prediction.completions)

    @property
    def right(self) -> float:
        return fmean(sample.score.correct for sample in self.prediction.completions)

    @property
    def parsed(self) -> float:
        return fmean(sample.score.parsed for sample in self.prediction.completions)

    @property
    def parsed_and_right(self) -> float:
        return fmean(sample.score.parsed and sample.score.correct for sample in self.prediction.completions)

    @property
    def leniently_right(self) -> float:
        return fmean(reading.right for reading in self.readings)

    @property
    def answered(self) -> float:
        """The share of replies that were parsed, or that are correct with lenient grading."""
        pairs = zip(self.prediction.completions, self.readings, strict=True)
        return fmean(sample.score.parsed or reading.right for sample, reading in pairs)

    @property
    def reward(self) -> float:
        return fmean(sample.score.total for sample in self.prediction.completions)

    @property
    def iou(self) -> float:
        return fmean(box_iou(self.prediction.reply(sample)).score for sample in self.prediction.completions)

    @property
    def temporal_iou(self) -> float:
        replies = map(self.prediction.reply, self.prediction.completions)
        return fmean(GRADERS["temporal_iou"].grade(reply).score for reply in replies)


class Results:
    def __init__(self, name: str, predictions: Sequence[Prediction], annotations: Truth | None) -> None:
        self.name = name
        reader = LenientReader(predictions)
        self.rows = [RowResult(one, [reader.read(one, s) for s in one.completions]) for one in predictions]
        self.judged = [row for row in self.rows if row.is_judged]
        self._samples = [sample for one in predictions for sample in one.completions]
        detecting = [one for one in predictions if one.boxes == "many"]
        self.detection: DetectionScores | None = score_detections(detecting, annotations) if detecting else None

    def figures(self) -> dict[str, Any]:
        figures = {"name": self.name, "rows": len(self.rows), "replies": len(self._samples)}
        figures |= flattened(self._estimates()) | self._reward_means()
        if self.detection:
            figures["ap_by_label"] = self.detection.ap_by_label
        files = dict.fromkeys(row.prediction.file for row in self.rows)
        if len(files) > 1:
            by_file = {file: [row for row in self.rows if row.prediction.file == file] for file in files}
            figures["by_file"] = {
                file: {"rows": len(rows), **flattened(_correctness(rows))} for file, rows in by_file.items()
            }
        return figures

    def reward_means(self) -> dict[str, float]:
        """A reward that does not apply to a reply counts as 0, as in the reply's total."""
        names = dict.fromkeys(name for sample in self._samples for name in sample.score.parts)
        return {name: fmean(sample.score.parts.get(name, 0.0) for sample in self._samples) for name in names}

    def findings(self, rule: TaskRule) -> Iterator[Finding]:
        if not self.judged:
            yield unknown_task_finding(rule, list(self.reward_means()))
        elif left_out := len(self.rows) - len(self.judged):
            message = (
                f"Accuracy leaves out {left_out:,} rows of {self.name}: the task's reward does not apply to them."
            )
            yield Finding("warning", "accuracy-ambiguous", message, "Add those rows' reward to --task_reward.")
        yield from blended_task_findings(rule, (one.score.parts for one in self._samples if one.score.correct))
        total, of_total = len(self._samples), f"of the {len(self._samples):,} replies of {self.name}"
        frames = Counter(reading.frame for row in self.rows for reading in row.readings if reading.frame)
        right = sum(sample.score.correct for sample in self._samples)
        for frame, count in frames.most_common(1):
            # If two frames have nearly the same size, a few near misses become hits by chance. Ignore those.
            if self.judged and count >= _MIN_REPORTED_SHARE * total and count > right / 2:
                message = f"{count:,} {of_total} count as wrong, but would be correct in the box frame {frame}."
                fix = f"If the model writes boxes in that frame, pass --reply_box_frame {frame}."
                yield Finding("warning", "reply-frame", message, fix)
        cut = sum(sample.finished is False and not sample.score.correct for sample in self._samples)
        if self.judged and cut >= _MIN_REPORTED_SHARE * total:
            message = f"{cut:,} {of_total} are wrong and were cut off at the length limit."
            yield Finding("warning", "replies-cut-off", message, "Raise --max_completion_length.")
        if (unparsed := sum(not sample.score.parsed for sample in self._samples)) >= total / 2:
            example = next(sample.text for sample in self._samples if not sample.score.parsed)
            message = f"{unparsed:,} {of_total} contain no readable answer, for example {excerpt(example)}."
            fix = "Use the template that the model was trained with, and a reward method that suits its replies."
            yield Finding("warning", "replies-unparsed", message, fix)
        if failed := sum(bool(sample.score.timeouts or sample.score.errors) for sample in self._samples):
            message = f"A reward timed out or failed on {failed:,} {of_total}, and did not count them as correct."
            yield Finding("warning", "reward-unscored", message, "Raise --reward_timeout or --judge_timeout.")
        if unscored := sum(sample.score.unscored and not sample.score.parts for sample in self._samples):
            message = f"Every reward returned None for {unscored:,} {of_total}. The mean reward leaves them out."
            yield Finding("warning", "reward-unscored", message, "Make at least one reward return a number.")
        if env_failures := [s.episode.problem for s in self._samples if s.episode and s.episode.problem]:
            message = (
                f"The environment failed on {len(env_failures):,} {of_total}, which count as wrong: "
                f"{excerpt(env_failures[0], 150)}."
            )
            yield Finding("warning", "reward-unscored", message, "Fix the environment, or raise --env_timeout.")
        counts = [len(row.prediction.completions) for row in self.rows]
        if (fewest := min(counts)) < max(counts):
            effect = f"pass@k is reported only up to k = {fewest}" if fewest > 1 else "there is no pass@k"
            message = (
                f"{counts.count(fewest):,} of the {len(counts):,} rows of {self.name} have only {fewest} of up to "
                f"{max(counts)} replies, so {effect}."
            )
            origin = self.rows[counts.index(fewest)].prediction.origin
            yield origin.warning("replies-uneven", message, "Provide the same number of replies for every row.")
        if self.detection and (unknown := self.detection.unknown_labels):
            names = excerpt([label for label, _ in unknown.most_common(5)], 150)
            message = (
                f"{unknown.total():,} boxes of {self.name} have labels that are not in the ground truth: {names}."
            )
            fix = "AP ignores these boxes, as COCO's evaluation does. Labels must match exactly, case included."
            yield Finding("warning", "labels-unknown", message, fix)

    def _estimates(self) -> dict[str, Estimate | None]:
        estimates = _correctness(self.rows)
        estimates["lenient_accuracy"] = (
            share([row.leniently_right for row in self.judged]) if self.judged else None
        )
        groups = [[sample.score.correct for sample in row.prediction.completions] for row in self.judged]
        for k in reported_ks(min(map(len, groups))) if groups else ():
            estimates[f"pass@{k}"] = share([pass_at_k(len(group), sum(group), k) for group in groups])
        if overlaps := [row.iou for row in self.rows if row.prediction.boxes == "one"]:
            estimates["mean_iou"] = share(overlaps)
        if overlaps := [row.temporal_iou for row in self.rows if row.prediction.method == "temporal_iou"]:
            estimates["mean_temporal_iou"] = share(overlaps)
        if self.detection:
            estimates |= {name: figure.estimate() for name, figure in self.detection.figures.items()}
        return estimates

    def _reward_means(self) -> dict[str, float]:
        scores = [sample.score for sample in self._samples]
        means = {"reward": fmean([score.total for score in scores if not score.unscored] or [0.0])}
        for name in dict.fromkeys(name for score in scores for name in score.parts):
            means[f"rewards/{name}"] = fmean(score.parts[name] for score in scores if name in score.parts)
        known: dict[str, list[float]] = {
            "completion_length": [len(s.token_ids) for s in self._samples if s.token_ids is not None],
            "truncated_share": [not s.finished for s in self._samples if s.finished is not None],
            "turns": [sum(turn.role == "assistant" for turn in s.turns) for s in self._samples if s.turns],
        }
        return means | {name: fmean(values) for name, values in known.items() if values}


def flattened(estimates: Mapping[str, Estimate | None]) -> dict[str, Any]:
    """A dict with each value under its name, and the confidence intervals under `intervals`."""
    values = {name: estimate and estimate.value for name, estimate in estimates.items()}
    return values | {"intervals": {name: [one.low, one.high] for name, one in estimates.items() if one}}


def _correctness(rows: Sequence[RowResult]) -> dict[str, Estimate | None]:
    judged = [row for row in rows if row.is_judged]
    parsed = [row.parsed for row in judged]
    return {
        "accuracy": share([row.right for row in judged]) if judged else None,
        "parse_rate": share([row.parsed for row in rows]),
        "accuracy_among_parsed": share([row.parsed_and_right for row in judged], parsed) if judged else None,
    }
