"""Decides whether a run's held-out scores rose or fell."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.rewards.catalog import REWARD_NAMES
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.training.health.history import History, Row, column, table
from vlm_grpo.training.health.reward_roles import PREFIX, reward_names, roles_in
from vlm_grpo.training.health.trends import trend_of

_SIGNIFICANT, _SIGNIFICANT_FROM_BEST = 3.0, 3.5  # standard errors
_ASSUMED_ROWS = 50  # used if the log does not state the number of held-out rows


@dataclass(frozen=True)
class HeldOutScore:
    name: str
    is_task: bool  # False for a total that holds other rewards too
    first: float
    last: float
    best: float
    best_step: int
    rose: bool  # since the first score, by more than chance
    fell: bool  # since the first or the best score, by more than chance

    def __str__(self) -> str:
        best = f" (its best was {self.best:.3g}, at step {self.best_step})"
        change = f"{self.name} went from {self.first:.3g} to {self.last:.3g}"
        return f"Held-out {change}{best if self.best > max(self.first, self.last) else ''}"

    @property
    def is_halved(self) -> bool:
        return self.best >= 0.1 and self.last < self.best / 2


def held_out_scores(history: History) -> list[HeldOutScore]:
    """The scores with at least two values: the task's score, then the total reward if it is different."""
    rows, task = history.held_out, task_score_name(history)
    names = dict.fromkeys(name for name in (task, "reward") if name and len(column(rows, name)) > 1)
    scores = [_score(rows, name, name == task) for name in names]
    return scores[:1] if len({(score.first, score.last) for score in scores}) == 1 else scores


def task_score_name(history: History) -> str | None:
    """The held-out metric that says how well the task is done."""
    if len(column(history.held_out, "accuracy")) >= max(1, min(2, len(history.held_out))):
        return "accuracy"
    # The held-out total mixes the same rewards as the training total.
    roles = roles_in(history.held_out if reward_names(history.held_out) else history.steps, history.rule)
    if not roles.is_settled or len(roles.task) != 1:
        return None
    if column(history.held_out, roles.task[0]):
        return roles.task[0]
    return None if roles.shape or roles.penalties else "reward"


def has_doubtful_accuracy(row: Row, rule: TaskRule) -> bool:
    """Whether the stored accuracy may count rewards other than the task's.

    Releases that do not log `accuracy_rows` counted a reply as right if any reward from a reward file gave it the
    full score.
    """
    names = reward_names([row])
    is_built_in = {name.partition("/")[0] for name in names} <= {*REWARD_NAMES, "overlong"}
    if "accuracy" not in row or "accuracy_rows" in row or is_built_in or "env" in names:
        return False
    roles = roles_in([row], rule)
    if not roles.is_settled or "reward" in roles.task:
        return True
    is_alone = [PREFIX + name for name in names] == roles.task
    return not is_alone and any(row["accuracy"] > row[name] + 1e-9 for name in roles.task)


def without_accuracy(row: Row) -> Row:
    return {name: value for name, value in row.items() if not name.startswith(("accuracy", "pass@"))}


def _score(rows: Sequence[Row], name: str, is_task: bool) -> HeldOutScore:
    rows = [row for row in rows if math.isfinite(row.get(name, math.nan))]
    values = table(rows, [name])[:, 0].tolist()
    first, last, best = values[0], values[-1], max(values)
    low, high = min(0.0, *values), max(1.0, *values)
    sizes = column(rows[-1:], "accuracy_rows") or column(rows[-1:], "rows")
    count = max(1.0, sizes[0]) if sizes else _ASSUMED_ROWS

    def error(other: float) -> float:
        """An upper bound on the standard error: a score varies most if it is always either `low` or `high`."""
        mean = (other + last) / 2
        return math.sqrt(2 * max(0.0, (mean - low) * (high - mean)) / count)

    from_parsing = max(0.0, rows[-1].get("parse_rate", 1) - rows[0].get("parse_rate", 1))
    # If the number of rows is unknown, the noise is estimated from the series of scores.
    trend = None if sizes else trend_of(rows, name)
    direction = trend.direction if trend else 0
    rose = last - first - from_parsing > _SIGNIFICANT * error(first) or (direction > 0 and last > first)
    fell = first - last > _SIGNIFICANT * error(first) or best - last > _SIGNIFICANT_FROM_BEST * error(best)
    best_step = int(rows[values.index(best)]["step"])
    return HeldOutScore(
        name, is_task, first, last, best, best_step, rose, fell or (direction < 0 and last < first)
    )
