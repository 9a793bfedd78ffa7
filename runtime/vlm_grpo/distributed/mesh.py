"""The ranks, arranged on named axes.

Every rank samples and owns groups of its own. The axes say how the ranks hold the model and run its passes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from vlm_grpo.distributed.process_group import wait_without_limit
from vlm_grpo.distributed.world import World


@dataclass(frozen=True)
class Mesh:
    world: World
    axes: Mapping[str, int]  # of the weights: `replicate` and `shard`, outermost first
    # Consecutive ranks form a sequence-parallel team, which runs its passes together. Likewise for the experts.
    sequence_size: int = 1
    expert_size: int = 1

    def __post_init__(self) -> None:
        if math.prod(self.axes.values()) != self.world.size:
            raise ValueError(f"The axes {dict(self.axes)} do not cover the {self.world.size} ranks.")

    @classmethod
    def replicated(cls, world: World) -> Self:
        return cls(world, {"replicate": world.size})

    @classmethod
    def sharded(
        cls, world: World, ranks_per_copy: int | None, sequence_size: int = 1, expert_size: int = 1
    ) -> Self:
        axes = {"shard": world.size}
        if ranks_per_copy and ranks_per_copy < world.size:
            axes = {"replicate": world.size // ranks_per_copy, "shard": ranks_per_copy}
        return cls(world, axes, sequence_size, expert_size)

    @property
    def data_size(self) -> int:
        """The number of parts into which a step's groups are divided for sampling."""
        return self.world.size

    @property
    def data_rank(self) -> int:
        return self.world.rank

    def team(self, number: int) -> range:
        """The ranks of one sequence-parallel team. Without sequence parallelism, each rank is a team."""
        return range(number * self.sequence_size, (number + 1) * self.sequence_size)

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """All ranks call this together, as they do the two methods below."""
        return _device_mesh(device_type, tuple(self.axes.items()), dist.group.WORLD)

    def sequence_mesh(self, device_type: str) -> DeviceMesh:
        axes = {"team": self.world.size // self.sequence_size, "sequence": self.sequence_size}
        return _device_mesh(device_type, tuple(axes.items()), dist.group.WORLD)["sequence"]

    def expert_mesh(self, device_type: str) -> DeviceMesh:
        """The axis `expert` is taken out of `shard`. transformers also needs an axis `tensor`, of size 1."""
        axes = {
            **self.axes,
            "shard": self.axes["shard"] // self.expert_size,
            "expert": self.expert_size,
            "tensor": 1,
        }
        return _device_mesh(device_type, tuple(axes.items()), dist.group.WORLD)


@cache
def _device_mesh(device_type: str, axes: tuple[tuple[str, int], ...], all_ranks: Any) -> DeviceMesh:
    names, sizes = zip(*axes, strict=True)
    if len(names) == 1:
        return DeviceMesh.from_group(all_ranks, device_type, mesh_dim_names=names)
    mesh = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    for group in mesh.get_all_groups():
        wait_without_limit(group)
    return mesh
