"""Decides which of a run's rewards is the task's reward: the one that says whether a reply is correct.

`train`, `eval`, `diagnose` and `report` all use this rule.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from vlm_grpo.core.findings import Finding, did_you_mean, excerpt
from vlm_grpo.rewards.catalog import METHODS, metric_name

_ENVIRONMENT = "env"
_SHAPE = re.compile(
    r"(?i:(?<![a-z])(?:format|length|len_|repetition|overlong|penalty|tag_count|xmlcount|reasoning_steps"
    r"|cosine_?(?:scaled|reward)))|Format|Length|Overlong|Penalty|Repetition"
)
_TASK = re.compile(r"(?i:accuracy|(?<!in)correct|(?<![a-z])(?:[cdgm]?iou|acc)(?![a-z]))|IoU")
_RIGHT_FORMAT = re.compile(r"(?i)correct_?format|format_?(?:correct|acc(?:uracy)?)")


@dataclass(frozen=True)
class Roles:
    task: list[str]  # the task's rewards; if `is_settled` is False, only the candidates
    shape: list[str]  # rewards for a reply's form; if the task's reward is known, also the remaining rewards
    penalties: list[str]  # rewards with a negative weight, for which lower is better
    is_settled: bool  # whether a full score from `task` means that a reply is correct


@dataclass(frozen=True)
class TaskRule:
    chosen: Sequence[str] = ()  # the setting task_reward
    weights: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, reward_funcs: Sequence[str], weights: Sequence[float], chosen: Sequence[str]) -> "TaskRule":
        names = [metric_name(reward) for reward in reward_funcs]
        by_name = dict(zip(names, weights or [1.0] * len(names), strict=False))
        return cls([metric_name(name) for name in chosen], by_name)

    def roles(self, names: Sequence[str]) -> Roles:
        """`names` are metric names: REWARD, or REWARD/PART for a part that the reward returns."""
        rewards = [name for name in names if name.rpartition("/")[0] not in names]
        penalties = [name for name in rewards if self.weights.get(name, 1) < 0]
        rewards = [name for name in rewards if name not in penalties]
        if self.chosen:
            chosen_rewards = {name.partition("/")[0] for name in self.chosen}
            picked = _by_name([name for name in rewards if name in self.chosen], names, all_are_task=True)
            parts = [name for name in self.chosen if name in names and name not in rewards]
            others = [name for name in rewards if name not in chosen_rewards]
            task = picked.task + parts
            return Roles(task, picked.shape + others, penalties, bool(task) and picked.is_settled)
        found = _by_name(rewards, names)
        return Roles(found.task, found.shape, penalties, found.is_settled)


def is_named_for_task(name: str) -> bool:
    last_part = name.rpartition("/")[2]
    return (
        last_part in METHODS or last_part == _ENVIRONMENT or bool(_TASK.search(_RIGHT_FORMAT.sub("", last_part)))
    )


def is_named_for_shape(name: str) -> bool:
    return bool(_SHAPE.search(name.rpartition("/")[2])) and not is_named_for_task(name)


def _by_name(rewards: Sequence[str], names: Sequence[str], all_are_task: bool = False) -> Roles:
    shape = [name for name in rewards if is_named_for_shape(name) and not all_are_task]
    candidates = [name for name in rewards if name not in shape]
    named = [name for name in candidates if is_named_for_task(name)]
    if len(named) == 1 and not all_are_task:
        shape, candidates = [name for name in rewards if name not in named], named
    is_settled = all_are_task or len(candidates) == 1 or _ENVIRONMENT in candidates
    task = []
    for name in candidates:
        parts = [part for part in names if part.rpartition("/")[0] == name]
        # If a reward blends correctness and form, its parts are classified separately.
        if f"{name}/accuracy" in parts and name != _ENVIRONMENT:
            task.append(f"{name}/accuracy")
            shape += filter(is_named_for_shape, parts)
        elif any(map(is_named_for_shape, parts)) and not all(map(is_named_for_shape, parts)):
            inner = _by_name(parts, ())
            task, shape = task + inner.task, shape + inner.shape
            is_settled &= inner.is_settled or name == _ENVIRONMENT
        else:
            task.append(name)
            shape += filter(is_named_for_shape, parts)
    position = {name: number for number, name in enumerate(names)}
    return Roles(task, sorted(shape, key=lambda name: position.get(name, 0)), [], is_settled)


def unknown_task_finding(rule: TaskRule, names: Sequence[str]) -> Finding:
    """The warning for an accuracy that cannot be computed. `names` are the names of all rewards."""
    names = rule.roles(names).task or names
    message = (
        "No accuracy is reported, because it is not known which reward measures the task. "
        f"The candidates are: {', '.join(names)}."
    )
    fix = "Set --task_reward to that reward. This setting may change on resume."
    return Finding("warning", "accuracy-ambiguous", message, fix)


def blended_task_findings(rule: TaskRule, rewards: Iterable[Mapping[str, float]]) -> Iterator[Finding]:
    """Warns if the replies that count as correct have different scores, because 1 may then not be the full score.

    `rewards` holds the rewards of those replies.
    """
    rewards = list(rewards)
    for name in rule.roles(list(dict.fromkeys(name for scores in rewards for name in scores))).task:
        values = sorted({scores[name] for scores in rewards if scores.get(name, 0) >= 1})
        if len(values) > 1 and name != _ENVIRONMENT and not rule.chosen:
            message = f"{name} goes above 1, and every reply that gets 1 or more from it is counted as right."
            fix = (
                "If the reward includes a score for format, return a dict with an `accuracy` key. "
                "Otherwise, set --task_reward."
            )
            yield Finding("warning", "accuracy-ambiguous", message, fix)


def check_task_reward(rule: TaskRule) -> Iterator[Finding]:
    for name in rule.chosen:
        reward = name.partition("/")[0]
        if reward not in rule.weights:
            fix = f"{did_you_mean(reward, rule.weights)}Name one of {', '.join(rule.weights)}."
            yield Finding("error", "reward-unknown", f"task_reward {excerpt(name)} is not in reward_funcs.", fix)
        elif rule.weights[reward] < 0:
            message = f"task_reward {excerpt(name)} has a negative weight, so it is a penalty."
            yield Finding(
                "error",
                "settings-conflict",
                message,
                "Set --task_reward to the reward that a correct answer earns.",
            )
