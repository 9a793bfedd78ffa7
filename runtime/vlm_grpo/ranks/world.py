"""The ranks of a run. One process is a world of one, so callers have no special case. No torch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vlm_grpo.config.resolve import is_under_torchrun
from vlm_grpo.config.schema import Settings
from vlm_grpo.tracking.console import Console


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

    def together(self, work: Callable[[], Any]) -> list[Any]:
        """Gathers what `work` returns. If it fails or is interrupted on one rank, all raise that."""
        return [work()]

    def raised_together(self, cause: BaseException) -> bool:
        """Whether every rank is handling this exception, so that they can still save."""
        return True

    def connect_devices(self) -> None:
        """The devices' first collective. Call it before a model fills them: NCCL allocates its buffers here."""

    def announce(self, phase: str) -> None:
        """What the others will say that this rank was doing, should it die or stall."""

    @contextmanager
    def using_disk(self) -> Iterator[None]:
        """Around writing or reading a checkpoint. The other ranks then wait for this one without a limit."""
        yield

    def tick(self) -> None:
        """A sign of progress. Raises when another rank has failed."""


@contextmanager
def joined_world(settings: Settings, console: Console | None = None) -> Iterator[World]:
    if not is_under_torchrun():
        yield World()
        return
    from vlm_grpo.ranks.process_group import joined_process_group

    with joined_process_group(settings, console or Console()) as world:
        yield world
