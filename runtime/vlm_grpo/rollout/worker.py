"""Turns rows into scored groups: encode, sample, score. Training, validation and evaluation all use it."""

import copy
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Protocol, cast

from vlm_grpo.core.findings import Failure
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.generation.sampler import Request, Sampler, TurnSampler
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.environment_runner import EnvironmentRunner, EpisodeStart
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.rollout.scoring import score_episodes, score_groups


class Lookahead:
    """Decodes the next step's images on a thread, while an accelerator works on this step."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = copy.deepcopy(encoder)  # two threads cannot share a tokenizer
        self._thread = ThreadPoolExecutor(1, "lookahead")
        self._expected: dict[int, Future[Prompt]] = {}

    def expect(self, examples: Mapping[int, Example]) -> None:
        """Starts encoding `examples`, which are keyed by row. Earlier prompts that were not taken are dropped."""
        self._expected = {
            row: self._thread.submit(self._encoder.encode, example) for row, example in examples.items()
        }

    def take(self, row: int) -> Prompt | None:
        """If encoding the row failed, the error is raised here, in the step that uses the row."""
        future = self._expected.pop(row, None)
        return future.result() if future else None

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class RolloutTask:
    row: int
    count: int
    seed: tuple[int, ...] | None  # None decodes greedily
    with_greedy_baseline: bool = False


_Pairs = Sequence[tuple[Example, RolloutTask]]


class RolloutWorker(Protocol):
    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        """Returns one scored group per task, in the order of the tasks."""


@dataclass(frozen=True)
class LocalRolloutWorker:
    rows: Dataset
    encoder: Encoder
    sampler: Sampler
    rewards: RewardSources
    lookahead: Lookahead | None = None
    # Runs the reference model on single-turn groups. It is called while the reward workers score those groups.
    reference: Callable[[Sequence[Group]], None] | None = None
    has_independent_episodes: bool = False  # needs a TurnSampler

    def expect(self, rows: Sequence[int]) -> None:
        if self.lookahead:
            try:
                examples = {row: self.rows[row] for row in rows}
            # The step that uses the row reads it again. If that fails, all ranks stop together.
            except (Failure, OSError):
                return
            self.lookahead.expect({row: example for row, example in examples.items() if not example.env})

    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        with clock.phase("data"):
            examples = [self.rows[task.row] for task in tasks]
        return self.rollout_examples(examples, tasks, policy_version, reward_seed, clock)

    def rollout_examples(
        self,
        examples: Sequence[Example],
        tasks: Sequence[RolloutTask],
        version: int,
        reward_seed: int,
        clock: Stopwatch,
    ) -> list[Group]:
        """Like `rollout`, but uses `examples` instead of the rows that the tasks name."""
        pairs = list(zip(examples, tasks, strict=True))
        single_turn, multi_turn = (
            [pair for pair in pairs if bool(pair[0].env) == has_env] for has_env in (False, True)
        )
        replies = iter(self._replies(single_turn, version, reward_seed, clock) if single_turn else [])
        episodes = iter(self._episodes(multi_turn, version, reward_seed, clock) if multi_turn else [])
        clock.counts.update(self.sampler.occupancy.take())
        return [next(episodes if example.env else replies) for example in examples]

    def _replies(self, pairs: _Pairs, version: int, reward_seed: int, clock: Stopwatch) -> list[Group]:
        with clock.phase("data"):
            requests = [Request(self._prompt(example, task), task.count, task.seed) for example, task in pairs]
            requests += [Request(requests[index].prompt, 1, None) for index in _needing_baseline(pairs)]
        with clock.phase("sample"):
            groups = self.sampler.sample(requests, version)
        if self.reference:
            with ThreadPoolExecutor(1, "rewards") as thread:
                scored = thread.submit(score_groups, self.rewards.scorer, groups, reward_seed, version)
                with clock.phase("reference"):
                    self.reference(groups[: len(pairs)])
                with clock.phase("reward"):
                    scored.result()
        else:
            with clock.phase("reward"):
                score_groups(self.rewards.scorer, groups, reward_seed, version)
        return _with_rows_and_baselines(groups, pairs)

    def _prompt(self, example: Example, task: RolloutTask) -> Prompt:
        ready = self.lookahead.take(task.row) if self.lookahead else None
        return self.encoder.encode(example) if ready is None else ready

    def _episodes(self, pairs: _Pairs, version: int, reward_seed: int, clock: Stopwatch) -> list[Group]:
        starts = [EpisodeStart(example, task.count, task.seed, _state_seed(task)) for example, task in pairs]
        starts += [replace(starts[index], count=1, seed=None) for index in _needing_baseline(pairs)]
        runner = EnvironmentRunner(self.encoder, self.rewards.environments, clock)
        with clock.phase("sample"):
            if self.has_independent_episodes:
                finished = runner.run_independently(starts, cast(TurnSampler, self.sampler), version)
            else:
                finished = runner.run(starts, self.sampler, version)
        groups = [episodes[0].group for episodes in finished]
        with clock.phase("reward"):
            metrics = [episode.session.metrics for episodes in finished for episode in episodes]
            score_episodes(self.rewards.scorer, groups, metrics, reward_seed, version)
        return _with_rows_and_baselines(groups, pairs)


def _needing_baseline(pairs: _Pairs) -> list[int]:
    return [index for index, (_, task) in enumerate(pairs) if task.with_greedy_baseline]


def _with_rows_and_baselines(groups: list[Group], pairs: _Pairs) -> list[Group]:
    """Returns the tasks' groups, with `row` and `greedy_reward` set. In `groups`, the greedy groups come last."""
    for group, (_, task) in zip(groups, pairs, strict=False):
        group.row = task.row
    for index, greedy in zip(_needing_baseline(pairs), groups[len(pairs) :], strict=True):
        # If the greedy reply has no reward, the group's own mean is the baseline.
        baseline = greedy if greedy.completions[0].has_reward else groups[index]
        groups[index].greedy_reward = fmean(completion.score.total for completion in baseline.completions)
    return groups[: len(pairs)]


def _state_seed(task: RolloutTask) -> int:
    """The environment's seed. It differs at every training step, and is the same in every evaluation."""
    return zlib.crc32(repr([int(number) for number in task.seed or [task.row]]).encode()) >> 1
