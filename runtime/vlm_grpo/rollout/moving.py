"""Divides a pass of the learner among the ranks. Replies leave their owner only to balance the work."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import safetensors.torch
import torch

from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.models.encoding import Encoder, Prompt
from vlm_grpo.models.group import Group
from vlm_grpo.rollout.balance import Load, assign
from vlm_grpo.rollout.compact import PER_TOKEN_VALUES
from vlm_grpo.rollout.records import (
    encode_observations,
    group_from_record,
    group_record,
    prompt_digest,
)
from vlm_grpo.rollout.sharing import RemotePrompt

Rows = list[list[float]]  # one value per token, for each reply
_DTYPES = {"token_ids": torch.int32, "loss_mask": torch.bool} | dict.fromkeys(PER_TOKEN_VALUES, torch.float32)


@dataclass(frozen=True)
class _Part:
    """The replies of one group that one rank works on. The ranks of a sequence-parallel team get equal parts."""

    index: int  # of the group
    rank: int
    numbers: list[int]
    returns_values: bool  # whether the owner needs this rank's results


@dataclass(frozen=True)
class WorkSplitter:
    mesh: Mesh
    encoder: Encoder

    def run(self, groups: Sequence[Group], work: Callable[[Callable[[], list[Group]]], Rows]) -> Rows:
        """Runs `work` on every rank. Returns its values for the replies of the groups that this rank owns.

        `work` gets a function that returns this rank's share of the groups. All ranks must call this method.
        """
        here, parts = self.mesh.data_rank, self._parts(groups)
        moved = [part for part in parts if part.rank != groups[part.index].owner]
        arrived = self._send_replies(groups, moved) if moved else {}
        mine = [part for part in parts if part.rank == here]
        found: dict[tuple[int, int], list[float]] = {}

        @cache
        def share() -> list[Group]:
            return [self._ready(groups[part.index], part, arrived.get(part.index)) for part in mine]

        def prepare() -> None:
            share()

        def work_on_share() -> None:
            places = [(part.index, number) for part in mine for number in part.numbers]
            found.update(zip(places, work(share), strict=True))

        if self.mesh.sequence_size > 1:  # inside the passes, a team could not go on without one of its ranks
            self.mesh.world.run_and_gather(prepare)
        self.mesh.world.run_and_gather(work_on_share)
        if returned := [part for part in moved if part.returns_values]:
            self._return_values(groups, returned, found)
        own = [(index, group) for index, group in enumerate(groups) if group.owner == here]
        return [found[index, number] for index, group in own for number in range(len(group.completions))]

    def _parts(self, groups: Sequence[Group]) -> list[_Part]:
        size, parts = self.mesh.sequence_size, []
        loads = [Load(len(g.prompt), [c.length for c in g.completions], [g.owner // size]) for g in groups]
        for index, teams in enumerate(assign(loads, self.mesh.data_size // size)):
            for team in sorted(set(teams)):
                numbers, ranks = [n for n, other in enumerate(teams) if other == team], self.mesh.team(team)
                sender = None if groups[index].owner in ranks else ranks[0]
                parts += [_Part(index, rank, numbers, rank == sender) for rank in ranks]
        return parts

    def _send_replies(self, groups: Sequence[Group], moved: list[_Part]) -> dict[int, dict[str, Any]]:
        """Returns the records that this rank received, by the index of their group."""
        outgoing: defaultdict[int, dict[int, Group]] = defaultdict(dict)
        for part in moved:
            if groups[part.index].owner == self.mesh.data_rank:
                outgoing[part.rank][part.index] = _only(groups[part.index], part.numbers)
        received = self.mesh.world.exchange({rank: _packed(sent) for rank, sent in outgoing.items()})
        return {index: record for message in received.values() for index, record in _unpacked(message).items()}

    def _return_values(
        self, groups: Sequence[Group], moved: list[_Part], found: dict[tuple[int, int], list[float]]
    ) -> None:
        outgoing: defaultdict[int, list[float]] = defaultdict(list)
        for part in (part for part in moved if part.rank == self.mesh.data_rank):
            for number in part.numbers:
                outgoing[groups[part.index].owner] += found[part.index, number]
        received = self.mesh.world.exchange(
            {rank: np.array(one, np.float32).tobytes() for rank, one in outgoing.items()}
        )
        left = {rank: np.frombuffer(message, np.float32) for rank, message in received.items()}
        for part in (part for part in moved if groups[part.index].owner == self.mesh.data_rank):
            for number in part.numbers:
                row, left[part.rank] = np.split(left[part.rank], [groups[part.index].completions[number].length])
                found[part.index, number] = row.tolist()

    def _ready(self, group: Group, part: _Part, record: dict[str, Any] | None) -> Group:
        """`group` keeps the encoded prompt, so that its next pass does not encode it again."""
        if record is None:
            return _only(group, part.numbers)
        remote = group.prompt if isinstance(group.prompt, RemotePrompt) else None
        example = remote.read_example() if remote else group.prompt.example
        received = group_from_record(record, Prompt(example, {}, ()))
        if remote:
            group.prompt = self.encoder.encode(received.prompt.example)
            if prompt_digest(group.prompt) != record["prompt_digest"]:
                problem = (
                    f"For this row, rank {self.mesh.world.rank} reads a different prompt or image "
                    "than the rank that sampled the replies."
                )
                raise example.origin.error("ranks-differ", problem, "Use the same files on every node.")
        received.prompt = group.prompt
        encode_observations(received, self.encoder)
        return received


def _only(group: Group, numbers: Sequence[int]) -> Group:
    return replace(group, completions=[group.completions[number] for number in numbers])


def _packed(groups: dict[int, Group]) -> bytes:
    records, tensors = {}, {}
    for index, group in groups.items():
        records[index] = record = group_record(group, with_experts=False)
        if group.prompt_experts is not None:
            tensors[f"{index}//prompt_experts"] = group.prompt_experts.clone()
        for number, (reply, fields) in enumerate(zip(group.completions, record["completions"], strict=True)):
            fields["text"], fields["token_versions"] = "", None
            for name in fields.keys() & _DTYPES.keys():
                tensors[f"{index}/{number}/{name}"] = torch.tensor(fields.pop(name), dtype=_DTYPES[name])
            if reply.experts is not None:
                tensors[f"{index}/{number}/experts"] = reply.experts.clone(memory_format=torch.contiguous_format)
    text = torch.frombuffer(bytearray(json.dumps(records).encode()), dtype=torch.uint8)
    return safetensors.torch.save({name: one.contiguous() for name, one in tensors.items()} | {"records": text})


def _unpacked(message: bytes) -> dict[int, dict[str, Any]]:
    tensors = safetensors.torch.load(message)
    records = {int(index): one for index, one in json.loads(tensors.pop("records").numpy().tobytes()).items()}
    for key, tensor in tensors.items():
        index, number, name = key.split("/")
        fields = records[int(index)]["completions"][int(number)] if number else records[int(index)]
        fields[name] = tensor.tolist() if name in _DTYPES else tensor
    return records
