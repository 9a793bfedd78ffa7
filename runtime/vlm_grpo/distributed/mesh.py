"""The ranks, arranged on named axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from vlm_grpo.distributed.process_group import wait_without_limit
from vlm_grpo.distributed.world import World

# Ranks that differ on a data axis work on different groups. Ranks that differ only on other axes work on the same
# groups.
DATA_AXES = ("replicate", "shard")


@dataclass(frozen=True)
class Mesh:
    world: World
    axes: Mapping[str, int]  # the size of each axis, outermost first. The data axes come before all others

    def __post_init__(self) -> None:
        if math.prod(self.axes.values()) != self.world.size:
            raise ValueError(f"The axes {dict(self.axes)} do not cover the {self.world.size} ranks.")

    @classmethod
    def replicated(cls, world: World) -> Self:
        return cls(world, {"replicate": world.size})

    @classmethod
    def sharded(cls, world: World, ranks_per_copy: int | None) -> Self:
        if not ranks_per_copy or ranks_per_copy >= world.size:
            return cls(world, {"shard": world.size})
        return cls(world, {"replicate": world.size // ranks_per_copy, "shard": ranks_per_copy})

    @property
    def data_size(self) -> int:
        """The data-parallel size: the number of parts into which a step's groups are divided."""
        return math.prod(size for name, size in self.axes.items() if name in DATA_AXES)

    @property
    def data_rank(self) -> int:
        return self.world.rank // self._ranks_per_part

    def gather(self, value: Any) -> list[Any]:
        """Like `World.gather`, with one value per data rank."""
        return self.world.gather(value)[:: self._ranks_per_part]

    def sums(self, values: Sequence[float]) -> list[float]:
        """Each number, summed over the data ranks."""
        return self.world.reduce([0.0 if self.world.rank % self._ranks_per_part else one for one in values])

    def run_and_gather(self, work: Callable[[], Any]) -> list[Any]:
        """Like `World.run_and_gather`, with one result per data rank."""
        return self.world.run_and_gather(work)[:: self._ranks_per_part]

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        """Like `World.exchange`, between data ranks."""
        size, place = self._ranks_per_part, self.world.rank % self._ranks_per_part
        received = self.world.exchange({rank * size + place: message for rank, message in messages.items()})
        return {rank // size: message for rank, message in received.items()}

    def device_mesh(self, device_type: str) -> DeviceMesh:
        """All ranks call this together."""
        return _device_mesh(device_type, tuple(self.axes), tuple(self.axes.values()), dist.group.WORLD)

    @property
    def _ranks_per_part(self) -> int:
        return self.world.size // self.data_size


@cache
def _device_mesh(device_type: str, names: tuple[str, ...], sizes: tuple[int, ...], all_ranks: Any) -> DeviceMesh:
    if len(names) == 1:
        return DeviceMesh.from_group(all_ranks, device_type, mesh_dim_names=names)
    mesh = init_device_mesh(device_type, sizes, mesh_dim_names=names)
    for group in mesh.get_all_groups():
        wait_without_limit(group)
    return mesh
