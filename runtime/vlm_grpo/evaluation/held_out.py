"""Replies to the held-out rows, scored with the training rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.evaluation.estimates import pass_at_k, reported_ks
from vlm_grpo.findings import InputError
from vlm_grpo.rewards.task_reward import TaskRule, blended_task_findings, unknown_task_finding
from vlm_grpo.rollout.answering import Answerer, Task
from vlm_grpo.rollout.group import Group, completions_of
from vlm_grpo.rollout.lost_rows import LostRows
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.metrics import Metrics, Stopwatch, reward_metrics

_ROWS_AT_ONCE = 32  # bounds the pixels in a rank's memory
_STREAM = 2**32  # in place of a step's number: every evaluation draws the same random numbers


def held_out_sampling(settings: Settings) -> Settings:
    """The settings for the sampler that answers held-out rows."""
    own = {
        "temperature": settings.val_temperature or 1.0,
        "top_p": settings.val_top_p,
        "top_k": settings.val_top_k,
    }
    return settings.model_copy(update={**own, "min_p": None, "repetition_penalty": 1.0, "routing_replay": False})


@dataclass(frozen=True)
class Validator:
    settings: Settings
    rows: Dataset
    answerer: Answerer
    end_batch: Callable[[], None]
    console: Console
    ranks: int = 1

    def evaluate(self, step: int) -> tuple[Metrics, list[Group]]:
        settings, answered, size = self.settings, [], _ROWS_AT_ONCE * self.ranks
        count = min(len(self.rows), settings.val_max_rows or len(self.rows))
        indices = [number * len(self.rows) // count for number in range(count)]
        with self.console.counting("Evaluating", count) as advance:
            for start in range(0, count, size):
                groups = self._answer(indices[start : start + size], step, start)
                self.end_batch()
                answered += [replace(group, prompt=group.prompt.without_tensors()) for group in groups]
                advance(by=len(groups))
        rewards = reward_metrics(answered)
        judged = [group for group in answered if any(c.score.judged is not False for c in group.completions)]
        names = [name.removeprefix("rewards/") for name in rewards if name.startswith("rewards/")]
        rule = TaskRule.of(settings.reward_funcs, settings.reward_weights, settings.task_reward)
        if not judged and len(names) > 1:
            self.console.report(unknown_task_finding(rule, names))
        right = (one.score.parts for one in completions_of(judged) if one.score.correct)
        for finding in blended_task_findings(rule, right):
            self.console.report(finding)
        return {
            "step": step,
            "rows": len(answered),
            **(_accuracies(judged) if judged else {}),
            **rewards,
        }, answered

    @cached_property
    def _lost(self) -> LostRows:
        return LostRows(self.rows, self.settings.skip_bad_rows, self.console.report)

    def _answer(self, indices: list[int], step: int, seed: int) -> list[Group]:
        failures = 0
        while indices := [index for index in indices if index not in self._lost.indices]:
            try:
                return self.answerer.answer(
                    [held_out_task(self.settings, one) for one in indices], step, seed, Stopwatch()
                )
            except InputError as error:  # every rank gets it
                failures += 1
                self._lost.add(error, indices, failures, "Validation leaves this row out from here on.")
        return []


def held_out_task(settings: Settings, row: int) -> Task:
    seed = (settings.seed, _STREAM, row) if settings.val_temperature else None
    return Task(row, settings.val_num_generations, seed)


def _accuracies(groups: Sequence[Group]) -> Metrics:
    size = len(groups[0].completions)
    rights = [sum(completion.score.correct for completion in group.completions) for group in groups]
    passes = {f"pass@{k}": fmean(pass_at_k(size, right, k) for right in rights) for k in reported_ks(size)}
    accuracy = fmean(completion.score.correct for completion in completions_of(groups))
    return {"accuracy": accuracy, "accuracy_rows": len(groups), **passes}
