"""Replies to the held-out rows, scored with the training rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from vlm_grpo.config.components import ValidationConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.stopwatch import Metrics, Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.models.group import Group, completions_of
from vlm_grpo.rewards.task_reward import TaskRule, blended_task_findings, unknown_task_finding
from vlm_grpo.rollout.lost_rows import LostRows
from vlm_grpo.rollout.metrics import reward_metrics
from vlm_grpo.rollout.worker import RolloutTask, RolloutWorker
from vlm_grpo.training.estimates import pass_at_k, reported_ks

_ROWS_AT_ONCE = 32  # limits the image data that a rank holds in memory
_STREAM = 2**32  # replaces the step number in the seed, so every validation uses the same random numbers


def held_out_sampling(settings: Settings) -> Settings:
    """The settings for sampling replies to the held-out rows."""
    overrides = {
        "temperature": settings.val_temperature or 1.0,
        "top_p": settings.val_top_p,
        "top_k": settings.val_top_k,
    }
    return settings.with_values(**overrides, min_p=None, repetition_penalty=1.0, routing_replay=False)


@dataclass(frozen=True)
class Validator:
    config: ValidationConfig
    rule: TaskRule
    rows: Dataset
    worker: RolloutWorker
    end_batch: Callable[[], None]
    console: Console
    ranks: int = 1

    def evaluate(self, step: int) -> tuple[Metrics, list[Group]]:
        config, sampled, size = self.config, [], _ROWS_AT_ONCE * self.ranks
        count = min(len(self.rows), config.val_max_rows or len(self.rows))
        indices = [number * len(self.rows) // count for number in range(count)]
        with self.console.counting("Evaluating", count) as advance:
            for start in range(0, count, size):
                groups = self._sample(indices[start : start + size], step, start)
                self.end_batch()
                sampled += [replace(group, prompt=group.prompt.without_tensors()) for group in groups]
                advance(by=len(groups))
        rewards = reward_metrics(sampled)
        judged = [group for group in sampled if any(c.score.judged is not False for c in group.completions)]
        names = [name.removeprefix("rewards/") for name in rewards if name.startswith("rewards/")]
        if not judged and len(names) > 1:
            self.console.report(unknown_task_finding(self.rule, names))
        right = (one.score.parts for one in completions_of(judged) if one.score.correct)
        for finding in blended_task_findings(self.rule, right):
            self.console.report(finding)
        return {
            "step": step,
            "rows": len(sampled),
            **(_accuracies(judged) if judged else {}),
            **rewards,
        }, sampled

    @cached_property
    def _lost(self) -> LostRows:
        return LostRows(self.rows, self.config.skip_bad_rows, self.console.report)

    def _sample(self, indices: list[int], step: int, seed: int) -> list[Group]:
        failures = 0
        while indices := [index for index in indices if index not in self._lost.indices]:
            try:
                return self.worker.rollout(
                    [held_out_task(self.config, one) for one in indices], step, seed, Stopwatch()
                )
            except InputError as error:  # raised on every rank
                failures += 1
                self._lost.add(error, indices, failures, "Validation skips this row for the rest of the run.")
        return []


def held_out_task(config: ValidationConfig, row: int) -> RolloutTask:
    seed = (config.seed, _STREAM, row) if config.val_temperature else None
    return RolloutTask(row, config.val_num_generations, seed)


def _accuracies(groups: Sequence[Group]) -> Metrics:
    size = len(groups[0].completions)
    correct_counts = [sum(completion.score.correct for completion in group.completions) for group in groups]
    passes = {f"pass@{k}": fmean(pass_at_k(size, right, k) for right in correct_counts) for k in reported_ks(size)}
    accuracy = fmean(completion.score.correct for completion in completions_of(groups))
    return {"accuracy": accuracy, "accuracy_rows": len(groups), **passes}
