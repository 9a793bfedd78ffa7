"""Splitting a step's groups into updates, and an update's groups into micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import replace

from vlm_grpo.models.group import Completion, Group, MicroBatch


def plan_updates(groups: Sequence[Group], updates: int) -> list[list[Group]]:
    """Split the rollout into one part per update, with sizes as equal as possible."""
    count = min(updates, len(groups))
    return [list(groups[len(groups) * part // count : len(groups) * (part + 1) // count]) for part in range(count)]


def plan_micro_batches(
    groups: Sequence[Group], max_completions: int, max_tokens: int | None, shares_prompt: bool
) -> list[MicroBatch]:
    """A group is split only if it exceeds a limit by itself, because every part repeats the prompt."""

    def fits(parts: MicroBatch) -> bool:
        completions = sum(len(part.completions) for part in parts)
        return completions <= max_completions and tokens_of(parts, shares_prompt) <= (max_tokens or math.inf)

    batches: list[MicroBatch] = []
    for group in groups:
        parts: list[Group] = []
        for completion in group.completions:
            if parts and fits([longer := replace(group, completions=[*parts[-1].completions, completion])]):
                parts[-1] = longer
            else:
                parts.append(replace(group, completions=[completion]))
        for part in parts:
            # Only a packed sequence can hold several prompts.
            if shares_prompt and batches and fits([*batches[-1], part]):
                batches[-1].append(part)
            else:
                batches.append([part])
    return batches


def tokens_of(batch: MicroBatch, shares_prompt: bool) -> int:
    """How many tokens the language model processes."""
    return sum(_tokens(len(part.prompt), part.completions, shares_prompt) for part in batch)


def _tokens(prompt: int, completions: Sequence[Completion], shares_prompt: bool) -> int:
    tails = [len(completion.token_ids) - 1 for completion in completions]
    return prompt + sum(tails) if shares_prompt else len(tails) * (prompt + max(tails))
