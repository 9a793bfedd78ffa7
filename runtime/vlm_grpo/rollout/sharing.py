"""Samples a batch of groups on several ranks, and tells every rank about all of them.

A group's tokens stay on the rank that sampled it, its owner. The other ranks get each reply's score and length.
So all ranks filter and report the same groups, and the results do not depend on the number of ranks.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.core.stopwatch import Stopwatch
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.data.example import Example
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.models.encoding import Prompt, probe
from vlm_grpo.models.group import Completion, Episode, Group, TokenSummary
from vlm_grpo.rewards.scorer import Score
from vlm_grpo.rollout.records import group_from_record, group_record
from vlm_grpo.rollout.worker import RolloutTask, RolloutWorker

_Item = TypeVar("_Item")
_UNREAD = probe("?")


@dataclass(frozen=True)
class RemotePrompt(Prompt):
    """A prompt that another rank encoded. It has no tensors, and its row is read only if it is needed."""

    length: int = 0
    read_example: Callable[[], Example] = lambda: _UNREAD

    def __len__(self) -> int:
        return self.length


@dataclass(frozen=True)
class DistributedRolloutWorker:
    """Each group is sampled and scored on one rank, so a reward function sees all replies of the group."""

    local: RolloutWorker
    rows: Dataset
    mesh: Mesh
    sampling_batch: Callable[[], AbstractContextManager[None]]
    console: Console
    # If True, every rank also gets the text and the tokens of all replies. An evaluation needs that.
    sends_replies: bool = True
    _shared_findings: list[Finding] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._shared_findings[:] = self.console.findings

    def rollout(
        self, tasks: Sequence[RolloutTask], policy_version: int, reward_seed: int, clock: Stopwatch
    ) -> list[Group]:
        mesh, own = self.mesh, []

        def rollout_own_tasks() -> dict[str, Any]:
            with self.sampling_batch():
                own.extend(self.local.rollout(self.own(tasks), policy_version, self.own_seed(reward_seed), clock))
            # A background thread may have reported some of these since the last batch.
            new = self.console.findings[len(self._shared_findings) :]
            self._shared_findings.extend(new)
            findings = [finding.to_json() for finding in new]
            return {"groups": [self._message(group) for group in own if mesh.data_size > 1], "findings": findings}

        results = mesh.world.run_and_gather(rollout_own_tasks)
        for fields in (fields for result in results for fields in result["findings"]):
            self.console.report(Finding(**fields))
        groups = []
        for index, task in enumerate(tasks):
            number, rank = divmod(index, mesh.data_size)
            is_own = rank == mesh.data_rank
            groups.append(
                own[number] if is_own else self._received(task, policy_version, *results[rank]["groups"][number])
            )
            groups[-1].owner = rank
        return groups

    def own(self, items: Sequence[_Item]) -> Sequence[_Item]:
        return items[self.mesh.data_rank :: self.mesh.data_size]

    def own_seed(self, reward_seed: int) -> int:
        return (reward_seed + self.mesh.data_rank) % 2**32

    def _message(self, group: Group) -> list[Any]:
        if self.sends_replies:
            return [len(group.prompt), group.prompt.first_image_sizes, group_record(group, with_experts=False)]
        return [len(group.prompt), group.greedy_reward, [_reply_message(one) for one in group.completions]]

    def _received(self, task: RolloutTask, version: int, length: int, detail: Any, replies: Any) -> Group:
        read = partial(self.rows.__getitem__, task.row)
        if not self.sends_replies:
            prompt = RemotePrompt(_UNREAD, {}, (), length=length, read_example=read)
            return Group(prompt, [_remote_reply(version, *reply) for reply in replies], task.row, detail)
        original, resized = (size and tuple(size) for size in detail)
        group = group_from_record(replies, Prompt(read(), {}, ()))
        group.prompt = RemotePrompt(group.prompt.example, {}, (), (original, resized), {}, length, read)
        return group


def _reply_message(reply: Completion) -> list[Any]:
    episode = reply.episode and [len(reply.episode.replies), reply.episode.ending, reply.episode.problem]
    return [reply.summary, reply.finished, list(vars(reply.score).values()), episode]


def _remote_reply(version: int, summary: list[Any], finished: bool, score: list[Any], episode: Any) -> Completion:
    if episode:
        turns, ending, problem = episode
        episode = Episode([""] * turns, ending=ending, problem=problem)
    reply = Completion([], [], [], finished, version, score=Score(*score), episode=episode)
    reply.summary = TokenSummary(*summary)
    return reply
