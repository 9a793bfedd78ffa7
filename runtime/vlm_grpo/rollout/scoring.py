"""Handing groups to the rewards."""

from collections.abc import Sequence

from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.rollout.group import Group


def attempts_of(scorer: Scorer, groups: Sequence[Group]) -> list[Attempt]:
    attempts = []
    for group in groups:
        grids = group.prompt.inputs.get("image_grid_thw")
        columns = {} if grids is None else {"image_grid_thw": grids[0].tolist()}
        view = scorer.view(*group.prompt.first_image_sizes)
        attempts += [Attempt(group.prompt.example, c.text, c.token_ids, view, columns) for c in group.completions]
    return attempts


def score_groups(scorer: Scorer, groups: Sequence[Group], seed: int) -> None:
    completions = [completion for group in groups for completion in group.completions]
    for completion, score in zip(completions, scorer.score(attempts_of(scorer, groups), seed), strict=True):
        completion.score = score
