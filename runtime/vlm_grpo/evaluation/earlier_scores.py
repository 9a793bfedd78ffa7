"""Scores stored by releases in which any reward from a file could mark a reply as right."""

from collections.abc import Sequence
from dataclasses import replace

from vlm_grpo.evaluation.predictions import Prediction, box_method
from vlm_grpo.rewards.catalog import REWARD_NAMES
from vlm_grpo.rewards.task_reward import TaskRule


def mark_by_task_reward(predictions: Sequence[Prediction], rule: TaskRule) -> None:
    """Leaves a reply right only if the task's reward found it so."""
    pairs = [(one, s) for one in predictions if not one.is_episode for s in one.completions]
    pairs = [(one, sample) for one, sample in pairs if sample.score.judged is None]
    names = list(dict.fromkeys(name for _, sample in pairs for name in sample.score.parts))
    if {name.partition("/")[0] for name in names} <= {*REWARD_NAMES, "overlong"}:
        return
    roles = rule.roles(names)
    for one, sample in pairs:
        score, has_boxes = sample.score, one.boxes or box_method([one.answer or ""])
        marks = [
            value > 0.5 if has_boxes and name.partition("/")[0] in REWARD_NAMES else value >= 1
            for name, value in score.parts.items()
            if roles.is_settled and name in roles.task
        ]
        sample.score = replace(score, correct=score.correct and bool(marks) and all(marks), judged=bool(marks))
