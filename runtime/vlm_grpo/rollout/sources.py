"""Where a step's scored groups come from: the sampler, or the files of an earlier run."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Protocol

from vlm_grpo.checkpoints.run_folder import saved_rollout_files
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.order import rows_of_rollout
from vlm_grpo.findings import Finding, InputError, RunError
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.answering import Answerer, Task
from vlm_grpo.rollout.group import Group, completions_of
from vlm_grpo.rollout.lost_rows import LostRows
from vlm_grpo.rollout.records import read_groups
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.metrics import Metrics, Stopwatch, reward_metrics, spread_metrics


@dataclass(frozen=True)
class Rollout:
    groups: list[Group]
    metrics: Metrics
    rounds: int = 1  # batches of rows that it used up


class RolloutSource(Protocol):
    def collect(self, step: int, rounds_so_far: int, clock: Stopwatch) -> Rollout: ...


@dataclass(frozen=True)
class SampledRollouts:
    settings: Settings
    rows: Dataset
    answerer: Answerer
    console: Console
    # Is told the rows of the next round as soon as they are known.
    expect: Callable[[list[int]], None] = lambda _: None

    @cached_property
    def _lost(self) -> LostRows:
        return LostRows(self.rows, self.settings.skip_bad_rows, self.console.report)

    def collect(self, step: int, rounds_so_far: int, clock: Stopwatch) -> Rollout:
        settings, wanted = self.settings, self.settings.prompts_per_step or 1
        kept: list[Group] = []
        seen: list[Group] = []
        rounds = 0
        while len(kept) < wanted and not 0 < settings.max_try_make_batch <= rounds:
            groups = self._round(step, rounds_so_far + rounds, len(seen), clock)
            rounds += 1
            kept += [group for group in groups if not settings.online_filtering or self._is_informative(group)]
            seen += [replace(group, prompt=group.prompt.without_tensors()) for group in groups]
        # Of everything sampled: the groups that filtering keeps would show neither success nor failure.
        metrics = reward_metrics(seen) | spread_metrics(seen)
        if settings.online_filtering:
            metrics |= {"filter/rounds": rounds, "filter/kept_share": len(kept) / len(seen)}
            self._require_enough(len(kept), len(seen), metrics)
        self.expect(self._rows_of(rounds_so_far + rounds))
        return Rollout(kept[:wanted], metrics, rounds)

    def _rows_of(self, number: int) -> list[int]:
        settings = self.settings
        size = min(settings.prompts_per_step or 1, len(self.rows))
        if settings.online_filtering:
            size = min(settings.prompts_per_round or size, len(self.rows))
        return rows_of_rollout(number, len(self.rows), size, settings.order_seed if settings.shuffle else None)

    def _round(self, step: int, number: int, first_slot: int, clock: Stopwatch) -> list[Group]:
        settings = self.settings
        tasks = [
            Task(index, settings.num_generations, (settings.seed, step, slot), settings.adv_estimator == "remax")
            for slot, index in enumerate(self._rows_of(number), start=first_slot)
        ]
        failures = 0
        while True:
            tasks = [replace(task, row=self._lost.next_usable(task.row)) for task in tasks]
            try:
                return self.answerer.answer(tasks, step, (settings.seed * 1_000_003 + number) % 2**32, clock)
            except InputError as error:  # every rank gets it
                failures += 1
                tried = (task.row for task in tasks)
                self._lost.add(error, tried, failures, "The next row is trained on in its place.")

    def _is_informative(self, group: Group) -> bool:
        low, high = self.settings.filter_low, self.settings.filter_high
        values = [
            self._filter_value(completion.score) for completion in group.completions if completion.has_reward
        ]
        if not values:
            return False
        if low is None and high is None:
            return len(set(values)) > 1
        return (low is None or low < fmean(values)) and (high is None or fmean(values) < high)

    def _filter_value(self, score: Score) -> float:
        key = self.settings.filter_key
        if key == "overall":
            return score.total
        # The last match is the innermost: `accuracy/accuracy` rather than the blend that `accuracy` may be.
        names = sorted((name for name in score.parts if key in (name, name.rpartition("/")[2])), key=len)
        if not names:
            message = f"filter_key {key!r} is not among the rewards: overall, {', '.join(score.parts)}."
            raise InputError("bad-value", message, "Name one of them in --filter_key.")
        return score.parts[names[-1]]

    def _require_enough(self, kept: int, seen: int, metrics: Metrics) -> None:
        fix = "The rows are too easy or too hard: change them, or raise --max_try_make_batch."
        if not kept:
            message = f"Filtering kept none of {seen} groups, whose mean reward is {metrics['reward']:.3f}."
            raise RunError("filter-exhausted", message, fix)
        if kept < (self.settings.prompts_per_step or 1):
            message = "Filtering ran out of tries, so a step trains on fewer groups; see filter/kept_share."
            self.console.report(Finding("warning", "filter-exhausted", message, fix))


@dataclass(frozen=True)
class SavedRollouts:
    settings: Settings
    rows: Dataset
    encoder: Encoder

    def collect(self, step: int, rounds_so_far: int, clock: Stopwatch) -> Rollout:
        settings = self.settings
        path = saved_rollout_files(settings)[rounds_so_far]
        with clock.phase("data"):
            groups = read_groups(path, self.rows, self.encoder)
        needs = {
            f"{settings.prompts_per_step} prompts": len(groups) == settings.prompts_per_step
            or settings.online_filtering,
            f"groups of {settings.num_generations}": {len(g.completions) for g in groups}
            == {settings.num_generations},
            "a greedy baseline": settings.adv_estimator != "remax"
            or all(g.greedy_reward is not None for g in groups),
            "routed experts": not settings.routing_replay or all(g.prompt_experts is not None for g in groups),
        }
        for need in (need for need, met in needs.items() if not met):
            fix = "Save the rollouts with --debug_rollout and these settings."
            raise InputError(
                "rollout-mismatch", f"These settings need {need}, which the file lacks.", fix, str(path)
            )
        for completion in completions_of(groups):  # these belong to the run that saved them
            completion.old_logprobs = completion.reference_logprobs = None
            completion.token_advantages = completion.loss_weights = None
        return Rollout(groups, reward_metrics(groups) | spread_metrics(groups))
