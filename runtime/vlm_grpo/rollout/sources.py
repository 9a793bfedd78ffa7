"""Where a step's scored groups come from: the sampler, or the files of an earlier run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

from vlm_grpo.config.components import RolloutConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, RunError
from vlm_grpo.core.stopwatch import Metrics, Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rewards.task_reward import TaskRule
from vlm_grpo.rollout.lost_rows import LostRows
from vlm_grpo.rollout.metrics import length_metric, rollout_metrics
from vlm_grpo.rollout.owners import Owners
from vlm_grpo.rollout.records import read_groups
from vlm_grpo.rollout.skipping import SkipTable
from vlm_grpo.rollout.worker import RolloutTask, RolloutWorker


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    metrics: Metrics
    rounds: int = 1  # the number of batches of rows that this rollout consumed
    skip_table: SkipTable | None = None  # after this rollout; None without skip_flat_prompts
    dropped: Sequence[Group] = ()  # by filtering


@dataclass(frozen=True)
class Backlog:
    """The rounds that were started but not yet trained on, for a checkpoint."""

    rounds: list[dict[str, Any]] = field(default_factory=list)  # equal on all ranks
    groups: dict[int, list[Group]] = field(default_factory=dict)  # this rank's finished groups, by round


class RolloutSource(Protocol):
    def collect(self, step: int, rounds_so_far: int, table: SkipTable, clock: Stopwatch) -> Rollout: ...

    def backlog(self, rounds_so_far: int) -> Backlog:
        return Backlog()


@dataclass(frozen=True)
class SampledRollouts(RolloutSource):
    config: RolloutConfig
    rows: Dataset
    worker: RolloutWorker
    console: Console
    # Called with the rows of the next round, as soon as they are known.
    expect: Callable[[list[int]], None] = lambda _: None
    task_rule: TaskRule = field(default_factory=TaskRule)

    @cached_property
    def _lost(self) -> LostRows:
        return LostRows(self.rows, self.config.skip_bad_rows, self.console.report)

    def collect(self, step: int, rounds_so_far: int, table: SkipTable, clock: Stopwatch) -> Rollout:
        config, wanted = self.config, self.config.prompts_per_step
        kept: list[Group] = []
        sampled: list[Group] = []
        rounds, first_position = 0, table.position
        while len(kept) < wanted and not 0 < config.max_try_make_batch <= rounds:
            groups, table = self._next_round(step, rounds_so_far + rounds, len(sampled), table, clock)
            if config.skip_flat_prompts:
                table = table.after(groups, self.task_rule)
            rounds += 1
            kept += [group for group in groups if not config.online_filtering or self._is_informative(group)]
            sampled += [replace(group, prompt=group.prompt.without_tensors()) for group in groups]
        # The metrics cover all sampled groups. Filtering drops groups that are all right or all wrong, so the kept
        # groups alone would hide both success and failure.
        metrics = length_metric(sampled) if config.supervised else rollout_metrics(sampled)
        if config.skip_flat_prompts:
            metrics["skipped_prompts"] = table.position - first_position - len(sampled)
        if config.online_filtering:
            metrics |= {"filter/rounds": rounds, "filter/kept_share": len(kept) / len(sampled)}
            self._require_enough(len(kept), len(sampled), metrics)
        self.expect(self._rows_of(rounds_so_far + rounds, table)[0])
        trained = {id(group.completions) for group in kept[:wanted]}
        dropped = [group for group in sampled if id(group.completions) not in trained]
        return Rollout(kept[:wanted], metrics, rounds, table if config.skip_flat_prompts else None, dropped)

    def _next_round(
        self, step: int, number: int, first_slot: int, table: SkipTable, clock: Stopwatch
    ) -> tuple[list[Group], SkipTable]:
        rows, table = self._rows_of(number, table)
        return self._round(self._tasks(rows, step, first_slot), step, number, clock), table

    def _rows_of(self, number: int, table: SkipTable) -> tuple[list[int], SkipTable]:
        config = self.config
        size = min(config.prompts_per_step, len(self.rows))
        if config.online_filtering:
            size = min(config.prompts_per_round or size, len(self.rows))
        order_seed = config.order_seed if config.shuffle else None
        if config.skip_flat_prompts:
            return table.pick(size, len(self.rows), order_seed, config.seed)
        return rows_of_rollout(number, len(self.rows), size, order_seed), table

    def _tasks(self, rows: list[int], seed: int, first_slot: int = 0) -> list[RolloutTask]:
        config = self.config
        return [
            RolloutTask(index, config.num_generations, (config.seed, seed, slot), config.adv_estimator == "remax")
            for slot, index in enumerate(rows, start=first_slot)
        ]

    def _usable(self, tasks: list[RolloutTask]) -> list[RolloutTask]:
        return [replace(task, row=self._lost.next_usable(task.row)) for task in tasks]

    def _reward_seed(self, number: int) -> int:
        return (self.config.seed * 1_000_003 + number) % 2**32

    def _round(self, tasks: list[RolloutTask], step: int, number: int, clock: Stopwatch) -> list[Group]:
        failures = 0
        while True:
            tasks = self._usable(tasks)
            try:
                return self.worker.rollout(tasks, step, self._reward_seed(number), clock)
            except InputError as error:  # raised on every rank
                failures += 1
                tried = (task.row for task in tasks)
                self._lost.add(error, tried, failures, "Training uses the next row instead.")

    def _is_informative(self, group: Group) -> bool:
        low, high = self.config.filter_low, self.config.filter_high
        values = [
            self._filter_value(completion.score) for completion in group.completions if completion.has_reward
        ]
        if not values:
            return False
        if low is None and high is None:
            return len(set(values)) > 1
        return (low is None or low < fmean(values)) and (high is None or fmean(values) < high)

    def _filter_value(self, score: Score) -> float:
        key = self.config.filter_key
        if key == "overall":
            return score.total
        # The longest match is the innermost one. `accuracy/accuracy` is preferred, because `accuracy` may be a
        # blend of several parts.
        names = sorted((name for name in score.parts if key in (name, name.rpartition("/")[2])), key=len)
        if not names:
            message = f"filter_key {key!r} is not among the rewards: overall, {', '.join(score.parts)}."
            raise InputError("bad-value", message, "Set --filter_key to one of these names.")
        return score.parts[names[-1]]

    def _require_enough(self, kept: int, sampled: int, metrics: Metrics) -> None:
        fix = "The rows are too easy or too hard for the model. Use other rows, or raise --max_try_make_batch."
        if not kept:
            message = f"Filtering kept none of {sampled} groups, whose mean reward is {metrics['reward']:.3f}."
            raise RunError("filter-exhausted", message, fix)
        if kept < self.config.prompts_per_step:
            message = (
                "Filtering reached max_try_make_batch before it had kept enough groups, "
                "so a step trains on fewer groups. See the metric filter/kept_share."
            )
            self.console.report(Finding("warning", "filter-exhausted", message, fix))


@dataclass(frozen=True)
class SavedRollouts(RolloutSource):
    config: RolloutConfig
    files: Sequence[Path]  # one per rollout, in order
    rows: Dataset
    encoder: Encoder
    owners: Owners

    def collect(self, step: int, rounds_so_far: int, table: SkipTable, clock: Stopwatch) -> Rollout:
        config = self.config
        path = self.files[rounds_so_far]
        with clock.phase("data"):
            groups = self.owners.spread(read_groups(path, self.rows, self.encoder))
        needs = {
            f"{config.prompts_per_step} prompts": len(groups) == config.prompts_per_step
            or config.online_filtering,
            f"groups of {config.num_generations}": {len(g.completions) for g in groups}
            == {config.num_generations},
            "a greedy baseline": config.adv_estimator != "remax"
            or all(g.greedy_reward is not None for g in groups),
            "routed experts": not config.routing_replay or all(g.prompt_experts is not None for g in groups),
        }
        for need in (need for need, met in needs.items() if not met):
            fix = "Save the rollouts again with --debug_rollout, using the same settings as this run."
            raise InputError(
                "rollout-mismatch",
                f"The settings need {need}, but the saved rollout does not match.",
                fix,
                str(path),
            )
        forget_training_values(groups)
        return Rollout(groups, rollout_metrics(groups))


def forget_training_values(groups: Sequence[Group]) -> None:
    """For groups that were read from a file. These values belong to the step that saved them."""
    for completion in completions_of(groups):
        completion.old_logprobs = completion.reference_logprobs = completion.teacher_logprobs = None
        completion.token_advantages = completion.loss_weights = None
