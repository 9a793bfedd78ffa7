"""Cutting a step's groups into forward passes."""

from collections.abc import Sequence

from vlm_grpo.rollout.group import Completion, Group

# Groups or parts of groups. Each part carries its prompt once.
MicroBatch = list[Group]


def plan_micro_batches(groups: Sequence[Group], max_completions: int) -> list[MicroBatch]:
    """A group is split only when it is over the limit by itself, since every part repeats the prompt."""
    batches: list[MicroBatch] = []
    room = 0
    for group in groups:
        for start in range(0, len(group.completions), max_completions):
            part = Group(group.prompt, group.completions[start : start + max_completions])
            if len(part.completions) > room:
                batches.append([])
                room = max_completions
            batches[-1].append(part)
            room -= len(part.completions)
    return batches


def completions_of(groups: Sequence[Group]) -> list[Completion]:
    return [completion for group in groups for completion in group.completions]
