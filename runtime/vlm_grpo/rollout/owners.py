"""Combines values that only each group's owner can compute, because they need the group's tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.world import World
from vlm_grpo.models.group import Group


@dataclass(frozen=True)
class Owners:
    """All ranks call the methods together, except `own`. The default is a single process."""

    mesh: Mesh = field(default_factory=lambda: Mesh.replicated(World()))

    def own(self, groups: Sequence[Group]) -> list[Group]:
        return [group for group in groups if group.owner == self.mesh.data_rank]

    def by_group(self, groups: Sequence[Group], value_of: Callable[[Group], Any]) -> list[Any]:
        """One small JSON value for each group."""
        found = [
            iter(values) for values in self.mesh.world.gather([value_of(group) for group in self.own(groups)])
        ]
        return [next(found[group.owner]) for group in groups]

    def sums(self, *values: Any) -> list[float]:
        """Each number, summed over the ranks."""
        return self.mesh.world.reduce(list(map(float, values)))

    def spread(self, groups: Sequence[Group]) -> list[Group]:
        """Chooses owners for groups that every rank has read from a file."""
        for index, group in enumerate(groups):
            group.owner = index % self.mesh.data_size
        return list(groups)
