"""Shares groups between ranks.

Every rank has the tokens and scores of every group. Only the ranks that work on a group hold its pixels. All ranks
therefore compute the same advantages, filtering and metrics, and the results do not depend on the number of ranks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch

from vlm_grpo.config.components import RolloutConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.models.encoding import EncodedMedia, Encoder, Prompt
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.balance import Load, assign
from vlm_grpo.rollout.records import encoded, group_from_record, group_record
from vlm_grpo.rollout.worker import RolloutTask, RolloutWorker

_Item = TypeVar("_Item")


class _RemotePrompt(Prompt):
    """A prompt that another rank encoded. It holds only the tokens and the keys of the images."""


def sends_experts(config: RolloutConfig, ranks: int) -> bool:
    """Whether routed-expert ids are sent to other ranks.

    The ids are most of a group's bytes. They are sent only if groups may be saved, or if groups must be split
    because an update has fewer groups than there are ranks.
    """
    prompts_per_update = config.prompts_per_step // config.updates_per_pass
    return config.debug_rollout or config.num_iterations > 1 or prompts_per_update < ranks


@dataclass(frozen=True)
class DistributedRolloutWorker:
    """Each group is sampled and scored on one rank, so a reward function sees all replies of the group."""

    local: RolloutWorker
    rows: Dataset
    mesh: Mesh
    sampling_batch: Callable[[], AbstractContextManager[None]]
    config: RolloutConfig
    console: Console

    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        mesh, own = self.mesh, []
        with_experts = sends_experts(self.config, mesh.data_size)

        def rollout_own_tasks() -> dict[str, Any]:
            num_earlier_findings = len(self.console.findings)
            with self.sampling_batch():
                seed = (reward_seed + mesh.data_rank) % 2**32
                own.extend(self.local.rollout(self.own(tasks), policy_version, seed, clock))
            findings = [finding.to_json() for finding in self.console.findings[num_earlier_findings:]]
            return {"groups": [_message(g, with_experts) for g in own if mesh.data_size > 1], "findings": findings}

        results = mesh.run_and_gather(rollout_own_tasks)
        for fields in (fields for result in results for fields in result["findings"]):
            self.console.report(Finding(**fields))
        locations = [divmod(index, mesh.data_size) for index in range(len(tasks))]
        return [
            own[n] if rank == mesh.data_rank else self._received(results[rank]["groups"][n])
            for n, rank in locations
        ]

    def own(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.mesh.data_rank :: self.mesh.data_size]

    def _received(self, message: dict[str, Any]) -> Group:
        original, resized = (size and tuple(size) for size in message["sizes"])
        group = group_from_record(message["record"], Prompt(self.rows[message["record"]["row"]], {}, ()))
        group.prompt = _RemotePrompt(
            group.prompt.example,
            {"input_ids": torch.tensor([message["token_ids"]])},
            tuple(EncodedMedia(kind, key, {}) for kind, key in message["media"]),
            (original, resized),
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
class WorkSplitter:
    mesh: Mesh
    encoder: Encoder
    config: RolloutConfig

    def own_parts(self, groups: Sequence[Group]) -> list[tuple[Group, list[int]]]:
        """Returns the groups that this rank works on, each with the indices of the replies that this rank takes.

        All ranks must call this method.
        """
        mesh = self.mesh
        held = mesh.gather([not isinstance(group.prompt, _RemotePrompt) for group in groups])
        holders = [[rank for rank in range(mesh.data_size) if held[rank][index]] for index in range(len(groups))]
        if self.config.routing_replay and not sends_experts(self.config, mesh.data_size):
            assigned = [[ranks[n % len(ranks)]] * len(groups[n].completions) for n, ranks in enumerate(holders)]
        else:
            loads = [
                Load(len(group.prompt), [len(c.token_ids) for c in group.completions], ranks)
                for group, ranks in zip(groups, holders, strict=True)
            ]
            assigned = assign(loads, mesh.data_size)
        numbers = [[n for n, rank in enumerate(ranks) if rank == mesh.data_rank] for ranks in assigned]
        return [(group, own) for group, own in zip(groups, numbers, strict=True) if own]

    def with_tensors(self, group: Group, numbers: Sequence[int]) -> Group:
        """Returns the group with only the replies at `numbers`, ready for the learner.

        `group` keeps the tensors, so that its next pass does not encode the prompt again.
        """
        if isinstance(group.prompt, _RemotePrompt):
            remote, group.prompt = group.prompt, encoded(group, self.encoder).prompt
            if _identity(remote) != _identity(group.prompt):
                problem = (
                    f"For this row, rank {self.mesh.world.rank} reads a different prompt or image "
                    "than the rank that sampled the replies."
                )
                raise remote.example.origin.error("ranks-differ", problem, "Use the same files on every node.")
        return replace(group, completions=[group.completions[number] for number in numbers])
