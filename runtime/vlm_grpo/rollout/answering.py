"""From rows to scored groups: encode, sample, score. Training, validation and evaluation all come through here."""

import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.findings import Failure
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.lookahead import Lookahead
from vlm_grpo.rollout.referee import Referee, Start
from vlm_grpo.rollout.sampler import Sampler
from vlm_grpo.rollout.scoring import score_episodes, score_groups
from vlm_grpo.tracking.metrics import Stopwatch


@dataclass(frozen=True)
class Task:
    row: int
    count: int
    seed: tuple[int, ...] | None  # None decodes greedily
    with_greedy_baseline: bool = False


_Pairs = Sequence[tuple[Example, Task]]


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
    lookahead: Lookahead | None = None
    # The reference's pass over single-turn groups, to run while the rewards' workers score them.
    reference: Callable[[Sequence[Group]], None] | None = None

    def expect(self, rows: Sequence[int]) -> None:
        if self.lookahead:
            try:
                examples = {row: self.rows[row] for row in rows}
            except (Failure, OSError):  # its own step reads the row again, and there all ranks stop together
                return
            self.lookahead.expect({row: example for row, example in examples.items() if not example.env})

    def answer(
        self, tasks: Sequence[Task], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        with clock.phase("data"):
            examples = [self.rows[task.row] for task in tasks]
        return self.answer_examples(examples, tasks, policy_version, reward_seed, clock)

    def answer_examples(
        self, examples: Sequence[Example], tasks: Sequence[Task], version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        """With these examples in place of the tasks' rows."""
        pairs = list(zip(examples, tasks, strict=True))
        single, played = ([pair for pair in pairs if bool(pair[0].env) == has_env] for has_env in (False, True))
        replies = iter(self._replies(single, version, reward_seed, clock) if single else [])
        episodes = iter(self._episodes(played, version, reward_seed, clock) if played else [])
        return [next(episodes if example.env else replies) for example in examples]

    def _replies(self, pairs: _Pairs, version: int, reward_seed: int, clock: Stopwatch) -> list[Group]:
        with clock.phase("data"):
            requests = [Request(self._prompt(example, task), task.count, task.seed) for example, task in pairs]
            requests += [Request(requests[index].prompt, 1, None) for index in _baselined(pairs)]
        with clock.phase("sample"):
            groups = self.sampler.sample(requests, version)
        if self.reference:
            with ThreadPoolExecutor(1, "rewards") as thread:
                scored = thread.submit(score_groups, self.scorer, groups, reward_seed)
                with clock.phase("reference"):
                    self.reference(groups[: len(pairs)])
                with clock.phase("reward"):
                    scored.result()
        else:
            with clock.phase("reward"):
                score_groups(self.scorer, groups, reward_seed)
        return _labelled(groups, pairs)

    def _prompt(self, example: Example, task: Task) -> Prompt:
        ready = self.lookahead.take(task.row) if self.lookahead else None
        return self.encoder.encode(example) if ready is None else ready

    def _episodes(self, pairs: _Pairs, version: int, reward_seed: int, clock: Stopwatch) -> list[Group]:
        starts = [Start(example, task.count, task.seed, _state_seed(task)) for example, task in pairs]
        starts += [replace(starts[index], count=1, seed=None) for index in _baselined(pairs)]
        referee = Referee(self.encoder, self.scorer.environments, clock)
        with clock.phase("sample"):
            parties = referee.play(starts, self.sampler, version)
        groups = [party[0].group for party in parties]
        with clock.phase("reward"):
            metrics = [play.session.metrics for party in parties for play in party]
            score_episodes(self.scorer, groups, metrics, reward_seed)
        return _labelled(groups, pairs)


def _baselined(pairs: _Pairs) -> list[int]:
    return [index for index, (_, task) in enumerate(pairs) if task.with_greedy_baseline]


def _labelled(groups: list[Group], pairs: _Pairs) -> list[Group]:
    """The greedy groups follow those of the tasks."""
    for group, (_, task) in zip(groups, pairs, strict=False):
        group.row = task.row
    for index, greedy in zip(_baselined(pairs), groups[len(pairs) :], strict=True):
        # When it has no reward, the group's own mean is the better baseline.
        baseline = greedy if greedy.completions[0].has_reward else groups[index]
        groups[index].greedy_reward = fmean(completion.score.total for completion in baseline.completions)
    return groups[: len(pairs)]


def _state_seed(task: Task) -> int:
    """For the environment: new at every step, and the same at every evaluation."""
    return zlib.crc32(repr([int(number) for number in task.seed or [task.row]]).encode()) >> 1
