"""Skips prompts whose recent groups had no learning signal, by the rule of GRESO (Zheng et al., 2025).

A group is flat if all its replies have the same task reward. After z flat groups in a row, a row is sampled with
probability q^z. Rows that were solved (easy) and rows that were not (hard) each have their own q.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from vlm_grpo.data.order import row_at
from vlm_grpo.models.group import Group
from vlm_grpo.rewards.flat_groups import is_flat
from vlm_grpo.rewards.task_reward import TaskRule

_LEAST_PROBABILITY = 0.01  # no row is skipped for good, because a hard row becomes useful as the model learns
# After each round, each q moves by one step, so that the share of flat groups approaches its target.
_TARGET_EASY, _TARGET_HARD = 1 / 12, 1 / 6
_Q_STEP, _LEAST_Q, _MOST_Q = 0.01, 0.05, 0.95


@dataclass(frozen=True)
class SkipTable:
    """The checkpoint stores these fields as JSON. Every rank computes the same table."""

    # By row: the number of consecutive flat groups, positive for an easy row and negative for a hard one.
    streaks: dict[str, int] = field(default_factory=dict)
    q_easy: float = 0.5
    q_hard: float = 0.5
    position: int = 0  # how many rows of the data order have been sampled or skipped

    def pick(self, count: int, num_rows: int, order_seed: int | None, seed: int) -> tuple[list[int], "SkipTable"]:
        """The next `count` rows to sample, all different, and the table with its position after them."""
        rows: dict[int, None] = {}
        position = self.position
        while len(rows) < count:
            row = row_at(position, num_rows, order_seed)
            if random.Random(f"{seed} {position}").random() < self.probability(row):
                rows[row] = None
            position += 1
        return list(rows), replace(self, position=position)

    def probability(self, row: int) -> float:
        streak = self.streaks.get(str(row), 0)
        return max((self.q_easy if streak > 0 else self.q_hard) ** abs(streak), _LEAST_PROBABILITY)

    def after(self, groups: Sequence[Group], rule: TaskRule) -> "SkipTable":
        streaks, easy, hard = dict(self.streaks), 0, 0
        for group in groups:
            scores = [one.score for one in group.completions if one.has_reward]
            if len(scores) < 2:  # a failed reward or environment says nothing about the row
                continue
            earlier = abs(streaks.pop(str(group.row), 0))
            if is_flat(scores, rule):
                is_easy = all(score.correct for score in scores)
                streaks[str(group.row)] = (earlier + 1) * (1 if is_easy else -1)
                easy, hard = easy + is_easy, hard + (not is_easy)
        q_easy = _adapted(self.q_easy, easy / len(groups), _TARGET_EASY)
        return SkipTable(streaks, q_easy, _adapted(self.q_hard, hard / len(groups), _TARGET_HARD), self.position)


def _adapted(q: float, share: float, target: float) -> float:
    return min(_MOST_Q, max(_LEAST_Q, round(q + (-_Q_STEP if share > target else _Q_STEP), 2)))
