"""Which rewards in a log are task rewards, by the same rule that `train` and `eval` use."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vlm_grpo.core.findings import Finding
from vlm_grpo.rewards.task_reward import Roles, TaskRule, is_named_for_shape, is_named_for_task
from vlm_grpo.training.health.history import History, Row, names_in, table

PREFIX = "rewards/"
_SURE = 5  # standard errors
_SMALLEST_WEIGHT = 1e-3


def reward_names(rows: Sequence[Row]) -> list[str]:
    return [name.removeprefix(PREFIX) for name in names_in(rows, PREFIX)]


def roles_in(rows: Sequence[Row], rule: TaskRule) -> Roles:
    """The roles, by metric name. If a log has only a total, or only penalties, the total is the task reward."""
    roles = rule.roles(reward_names(rows))
    task, shape, penalties = ([PREFIX + n for n in names] for names in (roles.task, roles.shape, roles.penalties))
    if not task and not shape and not any(map(is_named_for_shape, penalties)):
        return Roles(["reward"], [], penalties, is_settled=True)
    return Roles(task, shape, penalties, roles.is_settled)


def unknown_task(history: History, is_needed: bool = False) -> Finding | None:
    """A warning if the task reward is ambiguous.

    If every candidate has a task-like name, the candidates count together and there is no warning, unless an
    accuracy is needed.
    """
    roles = roles_in(history.steps, history.rule)
    is_needed = is_needed or bool(history.held_out) or not all(map(is_named_for_task, roles.task))
    if roles.is_settled or len(roles.task) < 2 or not is_needed:
        return None
    names = ", ".join(name.removeprefix(PREFIX) for name in roles.task)
    message = f"No accuracy is reported, because the task reward could be any of these: {names}."
    return Finding(
        "warning", "accuracy-ambiguous", message, "Set --task_reward to one of them.", str(history.path)
    )


def with_fitted_penalties(rule: TaskRule, rows: Sequence[Row]) -> TaskRule:
    """Find the rewards with negative weights.

    A log does not state the weights. Its total is the weighted sum of the rewards, so least squares finds them.
    """
    names = [name for name in reward_names(rows) if "/" not in name]
    if rule.weights or not names:
        return rule
    values = table(rows, ["reward", *(PREFIX + name for name in names)])
    if len(values) < len(names) + 3:
        return rule
    values -= values.mean(axis=0)
    total, parts = values[:, 0], values[:, 1:]
    inverse = np.linalg.pinv(parts, rcond=1e-6)
    weights = inverse @ total
    noise = float(np.std(total - parts @ weights, ddof=len(names) + 1))
    if noise > 0.05 * total.std():  # the total includes a term that is not logged
        return rule
    limits = np.maximum(_SURE * noise * np.linalg.norm(inverse, axis=1), _SMALLEST_WEIGHT)
    fitted = zip(names, weights, limits, strict=True)
    return replace(rule, weights={name: float(weight) for name, weight, limit in fitted if weight < -limit})
