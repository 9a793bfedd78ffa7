"""Passes groups to the scorer, and stores the score of each reply."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean
from typing import Any

from vlm_grpo.config.components import RewardConfig
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.rewards.image_view import image_view_of
from vlm_grpo.rewards.scorer import Attempt, Score, Scorer


def attempts_of(scorer: Scorer, groups: Sequence[Group]) -> list[Attempt]:
    attempts = []
    for group in groups:
        grids = group.prompt.inputs.get("image_grid_thw")
        size, resized = group.prompt.first_image_sizes
        view = scorer.view(size, resized)
        columns: dict[str, Any] = {"image_view": image_view_of(view) if size else None}
        columns |= {} if grids is None else {"image_grid_thw": grids[0].tolist()}
        for completion in group.completions:
            turns = (
                list(zip(completion.episode.replies, map(len, completion.turn_spans), strict=True))
                if completion.episode
                else []
            )
            sampled = list(compress(completion.token_ids, completion.loss_mask)) if turns else completion.token_ids
            attempts.append(Attempt(group.prompt.example, completion.text, sampled, view, columns, turns))
    return attempts


def score_groups(scorer: Scorer, groups: Sequence[Group], seed: int, finished_steps: int = 0) -> None:
    for completion, score in zip(
        completions_of(groups), scorer.score(attempts_of(scorer, groups), seed, finished_steps), strict=True
    ):
        completion.score = score


def score_episodes(
    scorer: Scorer,
    groups: Sequence[Group],
    metrics: Sequence[Mapping[str, float]],
    seed: int,
    finished_steps: int = 0,
) -> None:
    """`metrics` holds the metrics that the environments reported, with one entry per episode."""
    valid = [replace(group, completions=[c for c in group.completions if not c.failed]) for group in groups]
    if completions_of(valid) and scorer.applies_to(groups[0].prompt.example):
        score_groups(scorer, valid, seed, finished_steps)
    else:
        for attempt, completion in zip(attempts_of(scorer, valid), completions_of(valid), strict=True):
            scorer.penalise_overlong(attempt, completion.score)
    for completion, episode_metrics in zip(completions_of(groups), metrics, strict=True):
        if not completion.failed:
            _add_environment_reward(completion, episode_metrics, scorer.config)
    _score_failed(groups, valid, scorer.config)


def _score_failed(groups: Sequence[Group], valid: Sequence[Group], config: RewardConfig) -> None:
    """Sets the scores of failed episodes, which are left out of the loss.

    A failed episode gets its group's mean as its total, so it does not change that mean. Each of its parts is 0.
    """
    names = [name for completion in completions_of(valid) for name in completion.score.parts]
    names = list(dict.fromkeys(names)) or ["env", *({config.filter_key} - {"overall"})]
    for group, valid_group in zip(groups, valid, strict=True):
        totals = [completion.score.total for completion in valid_group.completions] or [0.0]
        mean = totals[0] + fmean(total - totals[0] for total in totals)  # exact when they are all equal
        for completion in group.completions:
            if completion.failed:
                completion.score = Score(mean, dict.fromkeys(names, 0.0), parsed=False)


def _add_environment_reward(completion: Completion, metrics: Mapping[str, float], config: RewardConfig) -> None:
    assert completion.episode is not None
    score, reward = completion.score, math.fsum(completion.episode.rewards)
    score.total += reward
    score.parts = {"env": reward, **{f"env/{name}": value for name, value in metrics.items()}, **score.parts}
    if not (config.task_reward and score.judged):
        score.correct = metrics["success"] >= 1 if "success" in metrics else score.correct or reward >= 1
    score.judged = True
    score.parsed &= metrics.get("parsed", 1) > 0
