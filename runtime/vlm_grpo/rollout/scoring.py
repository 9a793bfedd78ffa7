"""Handing groups to the rewards."""

from collections.abc import Sequence

from vlm_grpo.rewards.scorer import Attempt, Scorer
from vlm_grpo.rollout.group import Group


def score_groups(scorer: Scorer, groups: Sequence[Group], seed: int) -> None:
    attempts = []
    for group in groups:
        grids = group.prompt.inputs.get("image_grid_thw")
        columns = {} if grids is None else {"image_grid_thw": grids[0].tolist()}
        attempts += [Attempt(group.prompt.example, c.text, c.token_ids, columns) for c in group.completions]
    completions = [completion for group in groups for completion in group.completions]
    for completion, score in zip(completions, scorer.score(attempts, seed), strict=True):
        completion.score = score
