"""Replies to the held-out rows, scored with the training rewards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.evaluation.estimates import pass_at_k, reported_ks
from vlm_grpo.rollout.answering import Answerer, Task
from vlm_grpo.rollout.group import Group, completions_of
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
                tasks = [held_out_task(settings, index) for index in indices[start : start + size]]
                groups = self.answerer.answer(tasks, step, start, Stopwatch())
                self.end_batch()
                answered += [replace(group, prompt=group.prompt.without_tensors()) for group in groups]
                advance(by=len(groups))
        accuracy = fmean(completion.score.correct for completion in completions_of(answered))
        metrics = {
            "step": step,
            "rows": count,
            "accuracy": accuracy,
            **_pass_at_k(answered),
            **reward_metrics(answered),
        }
        return metrics, answered


def held_out_task(settings: Settings, row: int) -> Task:
    seed = (settings.seed, _STREAM, row) if settings.val_temperature else None
    return Task(row, settings.val_num_generations, seed)


def _pass_at_k(groups: Sequence[Group]) -> Metrics:
    size = len(groups[0].completions)
    rights = [sum(completion.score.correct for completion in group.completions) for group in groups]
    return {f"pass@{k}": fmean(pass_at_k(size, right, k) for right in rights) for k in reported_ks(size)}
