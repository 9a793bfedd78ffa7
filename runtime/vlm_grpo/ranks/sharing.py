"""Every rank knows every group's tokens and scores, and only those that work on it hold its pixels.

Advantages, filtering and metrics are therefore computed everywhere alike, and never depend on the number of ranks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.findings import Finding
from vlm_grpo.models.encoding import EncodedMedia, Encoder, Prompt
from vlm_grpo.ranks.balance import Load, assign
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.answering import Answerer, Task
from vlm_grpo.rollout.group import Group
from vlm_grpo.rollout.records import encoded, group_from_record, group_record
from vlm_grpo.tracking.console import Console
from vlm_grpo.tracking.metrics import Stopwatch

_Item = TypeVar("_Item")


class _RemotePrompt(Prompt):
    """Another rank's prompt: its tokens and the keys of its images."""


def sends_experts(settings: Settings, ranks: int) -> bool:
    """Routed experts outweigh all else in a group, so they stay at home unless they are saved or it is split."""
    prompts_an_update = (settings.prompts_per_step or 1) // settings.updates_per_pass
    return settings.debug_rollout or settings.num_iterations > 1 or prompts_an_update < ranks


@dataclass(frozen=True)
class SharedAnswerer:
    """A group is sampled and scored on one rank, so a reward sees all of it."""

    local: Answerer
    rows: Dataset
    world: World
    answering: Callable[[], AbstractContextManager[None]]
    settings: Settings
    console: Console

    def answer(
        self, tasks: Sequence[Task], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        world, own = self.world, []
        with_experts = sends_experts(self.settings, world.size)

        def answer_own() -> dict[str, Any]:
            known = len(self.console.findings)
            with self.answering():
                seed = (reward_seed + world.rank) % 2**32
                own.extend(self.local.answer(self.own(tasks), policy_version, seed, clock))
            findings = [finding.to_json() for finding in self.console.findings[known:]]
            return {"groups": [_message(g, with_experts) for g in own if world.size > 1], "findings": findings}

        answers = world.together(answer_own)
        for fields in (fields for answer in answers for fields in answer["findings"]):
            self.console.report(Finding(**fields))
        places = [divmod(index, world.size) for index in range(len(tasks))]
        return [own[n] if rank == world.rank else self._received(answers[rank]["groups"][n]) for n, rank in places]

    def own(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.world.rank :: self.world.size]

    def _received(self, message: dict[str, Any]) -> Group:
        original, seen = (size and tuple(size) for size in message["sizes"])
        group = group_from_record(message["record"], Prompt(self.rows[message["record"]["row"]], {}, ()))
        group.prompt = _RemotePrompt(
            group.prompt.example,
            {"input_ids": torch.tensor([message["token_ids"]])},
            tuple(EncodedMedia(kind, key, {}) for kind, key in message["media"]),
            (original, seen),
        )
        return group


def _identity(prompt: Prompt) -> dict[str, Any]:
    return {"token_ids": prompt.token_ids.tolist(), "media": [(media.kind, media.key) for media in prompt.media]}


def _message(group: Group, with_experts: bool) -> dict[str, Any]:
    return {
        "record": group_record(group, with_experts),
        **_identity(group.prompt),
        "sizes": group.prompt.first_image_sizes,
    }


@dataclass(frozen=True)
class Workshare:
    world: World
    encoder: Encoder
    settings: Settings

    def own_parts(self, groups: Sequence[Group]) -> list[tuple[Group, list[int]]]:
        """The groups that this rank works on, each with the numbers of its completions. All ranks call it."""
        world = self.world
        held = world.gather([not isinstance(group.prompt, _RemotePrompt) for group in groups])
        holders = [[rank for rank in range(world.size) if held[rank][index]] for index in range(len(groups))]
        if self.settings.routing_replay and not sends_experts(self.settings, world.size):
            assigned = [[has[n % len(has)]] * len(groups[n].completions) for n, has in enumerate(holders)]
        else:
            loads = [
                Load(len(group.prompt), [len(c.token_ids) for c in group.completions], ranks)
                for group, ranks in zip(groups, holders, strict=True)
            ]
            assigned = assign(loads, world.size)
        numbers = [[n for n, rank in enumerate(ranks) if rank == world.rank] for ranks in assigned]
        return [(group, own) for group, own in zip(groups, numbers, strict=True) if own]

    def with_tensors(self, group: Group, numbers: Sequence[int]) -> Group:
        """That part of the group, ready for the learner. The whole group keeps the tensors for its next pass."""
        if isinstance(group.prompt, _RemotePrompt):
            theirs, group.prompt = group.prompt, encoded(group, self.encoder).prompt
            if _identity(theirs) != _identity(group.prompt):
                problem = (
                    f"Rank {self.world.rank} gets another prompt or image from this row than its sampler did."
                )
                raise theirs.example.origin.error("ranks-differ", problem, "Give every node the same files.")
        return replace(group, completions=[group.completions[number] for number in numbers])
