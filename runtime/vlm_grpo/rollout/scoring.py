"""Handing groups to the rewards."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from statistics import fmean

from vlm_grpo.config.schema import Settings
from vlm_grpo.rewards.scorer import Attempt, Score, Scorer
from vlm_grpo.rollout.group import Completion, Group, completions_of


def attempts_of(scorer: Scorer, groups: Sequence[Group]) -> list[Attempt]:
    attempts = []
    for group in groups:
        grids = group.prompt.inputs.get("image_grid_thw")
        columns = {} if grids is None else {"image_grid_thw": grids[0].tolist()}
        view = scorer.view(*group.prompt.first_image_sizes)
        for one in group.completions:
            turns = list(zip(one.episode.replies, map(len, one.turn_spans), strict=True)) if one.episode else []
            sampled = list(compress(one.token_ids, one.loss_mask)) if turns else one.token_ids
            attempts.append(Attempt(group.prompt.example, one.text, sampled, view, columns, turns))
    return attempts


def score_groups(scorer: Scorer, groups: Sequence[Group], seed: int) -> None:
    for completion, score in zip(
        completions_of(groups), scorer.score(attempts_of(scorer, groups), seed), strict=True
    ):
        completion.score = score


def score_episodes(
    scorer: Scorer, groups: Sequence[Group], metrics: Sequence[Mapping[str, float]], seed: int
) -> None:
    """`metrics` are the environments', one for each completion."""
    sound = [replace(group, completions=[c for c in group.completions if not c.failed]) for group in groups]
    if completions_of(sound) and scorer.applies_to(groups[0].prompt.example):
        score_groups(scorer, sound, seed)
    else:
        for attempt, completion in zip(attempts_of(scorer, sound), completions_of(sound), strict=True):
            scorer.penalise_overlong(attempt, completion.score)
    for completion, own in zip(completions_of(groups), metrics, strict=True):
        if not completion.failed:
            _add_environment(completion, own, scorer.settings)
    _score_failed(groups, sound, scorer.settings)


def _score_failed(groups: Sequence[Group], sound: Sequence[Group], settings: Settings) -> None:
    """They are left out of the loss. With their group's mean they do not move `reward`; parts count 0."""
    names = [name for completion in completions_of(sound) for name in completion.score.parts]
    names = list(dict.fromkeys(names)) or ["env", *({settings.filter_key} - {"overall"})]
    for group, peers in zip(groups, sound, strict=True):
        totals = [completion.score.total for completion in peers.completions] or [0.0]
        mean = totals[0] + fmean(total - totals[0] for total in totals)  # exact when they are all equal
        for completion in group.completions:
            if completion.failed:
                completion.score = Score(mean, dict.fromkeys(names, 0.0), parsed=False)


def _add_environment(completion: Completion, metrics: Mapping[str, float], settings: Settings) -> None:
    assert completion.episode is not None
    score, reward = completion.score, math.fsum(completion.episode.rewards)
    score.total += reward
    score.parts = {"env": reward, **{f"env/{name}": value for name, value in metrics.items()}, **score.parts}
    if not (settings.task_reward and score.judged):
        score.correct = metrics["success"] >= 1 if "success" in metrics else score.correct or reward >= 1
    score.judged = True
    score.parsed &= metrics.get("parsed", 1) > 0
