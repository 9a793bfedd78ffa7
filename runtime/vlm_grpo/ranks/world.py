"""The ranks of a run. One process is a world of one, so callers have no special case. No torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlm_grpo.config.schema import Settings


class World:
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. Values travel as JSON."""
        return [value]

    def broadcast(self, value: Any) -> Any:
        """The main rank's value."""
        return self.gather(value if self.is_main else None)[0]

    def barrier(self) -> None:
        self.gather(None)


@contextmanager
def joined_world(settings: Settings) -> Iterator[World]:
    yield World()
