"""Whether a group of replies can teach the model anything about its task."""

from collections.abc import Sequence

from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rewards.task_reward import TaskRule


def is_flat(scores: Sequence[Score], rule: TaskRule) -> bool:
    """Whether all replies have the same task reward. If no reward measures the task, the totals are compared."""
    task = rule.roles(list(dict.fromkeys(name for score in scores for name in score.parts))).task
    return len({tuple(map(score.parts.get, task)) if task else score.total for score in scores}) <= 1
