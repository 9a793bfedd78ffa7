"""Greedy replies to the held-out rows, scored with the training rewards."""

from collections.abc import Callable
from dataclasses import replace

from vlm_grpo.data.dataset import Dataset
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.drawing import Request
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.sampler import Sampler
from vlm_grpo.rollout.scoring import score_groups
from vlm_grpo.tracking.console import Console

_ROWS_AT_ONCE = 32  # bounds the pixels in memory


def answer_held_out_rows(
    rows: Dataset,
    encoder: Encoder,
    sampler: Sampler,
    scorer: Scorer,
    policy_version: int,
    end_batch: Callable[[], None],
    console: Console,
) -> list[Group]:
    answered = []
    with console.counting("Evaluating", len(rows)) as advance:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            indices = range(start, min(start + _ROWS_AT_ONCE, len(rows)))
            groups = sampler.sample([Request(encoder.encode(rows[i]), 1, None) for i in indices], policy_version)
            score_groups(scorer, groups, seed=start)
            end_batch()
            answered += [Group(replace(g.prompt, inputs={}, media=()), g.completions) for g in groups]
            advance(by=len(groups))
    return answered
