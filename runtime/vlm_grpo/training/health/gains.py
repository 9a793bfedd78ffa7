"""How a run's rewards have changed: the task rewards, the format rewards and the penalties."""

from collections.abc import Sequence
from dataclasses import dataclass

from vlm_grpo.rewards.task_reward import TaskRule, is_named_for_task
from vlm_grpo.training.health.history import Row, steps_covered
from vlm_grpo.training.health.reward_roles import roles_in
from vlm_grpo.training.health.run_kind import RunKind
from vlm_grpo.training.health.trends import Fall, Trend, fall_of, fresh_rollouts, rises_in_sum, trend_of

FEWEST_STEPS = 16
SOLVED = 0.9  # a mean task reward that counts as full marks
_SUM = "the sum of the task's rewards"
_HALF, _TASK_COLLAPSE = 0.5, 0.3  # the share of its peak that a reward must lose to count as collapsed
_SMALLEST_COLLAPSE = 0.1
_GAIN_BESIDE_FORMAT = 0.12
_NOTABLE_CHANGE = 0.05


@dataclass(frozen=True)
class Gains:
    task: list[Trend]
    shape: list[Trend]  # format and other non-task rewards, and parse_rate if it rose
    penalties: list[Trend]
    risen: list[Trend]  # task rewards that rose by more than a higher parse rate explains
    is_settled: bool  # if False, `task` holds every reward that might be a task reward
    fall: Fall | None  # of the sum of the task rewards
    collapse: Fall | None

    @classmethod
    def of(cls, rows: Sequence[Row], rule: TaskRule) -> "Gains":
        if steps_covered(rows) < FEWEST_STEPS or not RunKind.of(rows).has_comparable_rewards:
            return cls([], [], [], [], True, None, None)
        rows = fresh_rollouts(rows)
        roles = roles_in(rows, rule)
        task, shape, penalties = (
            [trend for name in names if (trend := trend_of(rows, name))]
            for names in (roles.task, roles.shape, roles.penalties)
        )
        risen = [trend for trend in task if trend.direction > 0]
        if (parsing := trend_of(rows, "parse_rate")) and parsing.direction > 0:
            shape.append(parsing)
            risen = [trend for trend in risen if not _is_from_parsing(rows, trend, parsing)]
        falls = {name: fall_of(rows, name) for name in dict.fromkeys([*roles.task, "reward"])}
        fall = falls[roles.task[0]] if len(roles.task) == 1 else _fall_of_sum(rows, roles.task)
        limits = [(fall, _TASK_COLLAPSE), *((one, _HALF) for one in falls.values())]
        collapse = next((one for one, limit in limits if one and _is_collapse(one, limit)), None)
        return cls(task, shape, penalties, risen, roles.is_settled, fall, collapse)

    @property
    def fallen(self) -> list[Trend]:
        return [trend for trend in self.task if trend.direction < 0]

    @property
    def rose(self) -> bool:
        return bool(self.risen) and (not self.fallen or rises_in_sum(self.risen + self.fallen))

    @property
    def is_ambiguous(self) -> bool:
        """Whether the verdict depends on which reward is the task reward."""
        is_known = self.is_settled or any(is_named_for_task(trend.name) for trend in self.risen)
        return not is_known and 0 < len(self.risen) < len(self.task)

    @property
    def is_falling(self) -> bool:
        return bool(self.fall and self.fall.is_sure) or (bool(self.fallen) and not self.rose)

    @property
    def improved_beside_task(self) -> list[Trend]:
        risen = [trend for trend in self.shape if trend.direction > 0]
        return risen + [trend for trend in self.penalties if trend.direction < 0]

    @property
    def may_improve_beside_task(self) -> bool:
        changes = [one.end - one.start for one in self.shape] + [one.start - one.end for one in self.penalties]
        return max(changes, default=0.0) > _NOTABLE_CHANGE

    @property
    def is_format_only(self) -> bool:
        """True only with evidence that the task rewards did not rise. False if noise could hide a rise."""
        if self.risen or not all(t.direction or t.rules_out(_GAIN_BESIDE_FORMAT) for t in self.task):
            return False
        has_format = any("format" in trend.name.lower() and trend.end > 0.9 for trend in self.shape)
        has_only_format = has_format and bool(self.task) and all(abs(trend.end) < 0.05 for trend in self.task)
        return has_only_format or bool(self.improved_beside_task)


def _fall_of_sum(rows: Sequence[Row], names: Sequence[str]) -> Fall | None:
    complete = (row for row in rows if names and all(name in row for name in names))
    return fall_of([{"step": row["step"], _SUM: sum(row[name] for name in names)} for row in complete], _SUM)


def _is_collapse(fall: Fall, share: float) -> bool:
    return fall.is_sure and fall.share_lost > share and fall.peak - fall.end > _SMALLEST_COLLAPSE


def _is_from_parsing(rows: Sequence[Row], task: Trend, parsing: Trend) -> bool:
    """Whether the task reward rose only because more replies parse, while parsed replies did not improve."""
    parsed = [
        {"share": row[task.name] / row["parse_rate"]} for row in rows if task.name in row and row.get("parse_rate")
    ]
    among_parsed = trend_of(parsed, "share")
    if not among_parsed or among_parsed.direction > 0:
        return False
    return among_parsed.start * (parsing.end - parsing.start) > 0.75 * (task.end - task.start)
