"""Keeping ranks with unequal work on the same collective calls.

Under sharding every pass through the model is collective. So before each, a rank says which kind it wants. All run
the first kind that any wants. A rank that wants another, or has finished, runs it on a stand-by row, with no loss.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from vlm_grpo.engines.base import Pass
from vlm_grpo.findings import Failure
from vlm_grpo.interrupts import Interrupted
from vlm_grpo.ranks.world import World


class Turn(NamedTuple):
    kind: Pass
    with_gradients: bool
    model: int


class Lockstep:
    def __init__(self, world: World, idle: Callable[[Turn], None]) -> None:
        self._world, self._idle = world, idle
        self._is_open = False

    @contextmanager
    def series(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        except (Failure, Interrupted):  # these come between passes, so the others can still be seen out
            self.wait_for(None)
            raise
        else:
            self.wait_for(None)
        finally:
            self._is_open = False

    def wait_for(self, wanted: Turn | None) -> None:
        assert self._is_open, "a sharded model runs only inside one of the engine's contexts"
        while True:
            votes = [Turn(Pass(vote[0]), *vote[1:]) for vote in self._world.gather(wanted) if vote]
            chosen = min(votes, default=None)
            if chosen is None or chosen == wanted:
                return
            self._idle(chosen)
