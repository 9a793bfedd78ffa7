"""From rows to scored groups: encode, sample, score. Training, validation and evaluation all come through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.sampler import Sampler
from vlm_grpo.rollout.scoring import score_groups
from vlm_grpo.tracking.metrics import Stopwatch


@dataclass(frozen=True)
class Task:
    row: int
    count: int
    seed: tuple[int, ...] | None  # None decodes greedily
    with_greedy_baseline: bool = False


class Answerer(Protocol):
    def answer(
        self, tasks: Sequence[Task], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        """One scored group a task, in order."""


@dataclass(frozen=True)
class LocalAnswerer:
    rows: Dataset
    encoder: Encoder
    sampler: Sampler
    scorer: Scorer

    def answer(
        self, tasks: Sequence[Task], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        with clock.phase("data"):
            requests = [Request(self.encoder.encode(self.rows[task.row]), task.count, task.seed) for task in tasks]
            baselined = [index for index, task in enumerate(tasks) if task.with_greedy_baseline]
            requests += [Request(requests[index].prompt, 1, None) for index in baselined]
        # A rank without tasks calls the sampler too, since engines may sample together.
        with clock.phase("sample"):
            groups = self.sampler.sample(requests, policy_version)
        with clock.phase("reward"):
            if groups:
                score_groups(self.scorer, groups, reward_seed)
        for group, task in zip(groups, tasks, strict=False):
            group.row = task.row
        for index, greedy in zip(baselined, groups[len(tasks) :], strict=True):
            groups[index].greedy_reward = greedy.completions[0].score.total
        return groups[: len(tasks)]
