"""Keeps the collective calls of all ranks matched when the ranks have unequal work.

With sharding, every pass through the model is a collective. So each rank announces the passes that it expects to
run, and all ranks merge these lists into one schedule. If the schedule has a pass that a rank does not need, the
rank runs it on a dummy batch, with a loss of zero. The ranks agree again only when the schedule is used up.
"""

import io
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from vlm_grpo.core.findings import Failure
from vlm_grpo.core.interrupts import Interrupted
from vlm_grpo.data.example import Media
from vlm_grpo.distributed.engine import Pass
from vlm_grpo.distributed.world import World
from vlm_grpo.models.encoding import Encoder, Prompt, probe
from vlm_grpo.models.group import Completion, Group
from vlm_grpo.models.logprobs import completion_logprobs
from vlm_grpo.models.policy import Policy


class CollectivePass(NamedTuple):
    kind: Pass
    with_gradients: bool
    model: int


class Lockstep:
    def __init__(self, world: World, run_dummy_pass: Callable[[CollectivePass], None]) -> None:
        self._world, self._run_dummy_pass = world, run_dummy_pass
        self._is_open = False
        self._expected: list[CollectivePass] = []
        self._schedule: deque[CollectivePass] = deque()

    def expect(self, passes: Iterable[CollectivePass]) -> None:
        """Call at the start of a series. A wrong list costs dummy passes or more agreements, and nothing else."""
        self._expected = list(passes)

    @contextmanager
    def series(self) -> Iterator[None]:
        self._is_open = True
        try:
            yield
        except (Failure, Interrupted):
            # These are raised between passes, so this rank can still run dummy passes until the others finish.
            self.wait_for(None)
            raise
        else:
            self.wait_for(None)
        finally:
            self._is_open = False

    def wait_for(self, wanted: CollectivePass | None) -> None:
        assert self._is_open, "a sharded model runs only inside one of the engine's contexts"
        while self._schedule or self._agree(wanted):
            self._world.tick()
            if (chosen := self._schedule.popleft()) == wanted:
                return
            self._run_dummy_pass(chosen)

    def _agree(self, wanted: CollectivePass | None) -> bool:
        """Returns False if no rank has a pass left."""
        own, self._expected = (self._expected or [wanted]) if wanted else [], []
        runs = [(*one, len(list(same))) for one, same in itertools.groupby(own)]
        self._schedule = merged(
            [CollectivePass(Pass(kind), *rest) for kind, *rest, count in of_rank for _ in range(count)]
            for of_rank in self._world.gather(runs)
        )
        return bool(self._schedule)


def merged(lists: Iterable[Sequence[CollectivePass]]) -> deque[CollectivePass]:
    """One sequence that contains each list. Of the ranks' next passes, the cheapest kind runs first."""
    left, schedule = [deque(one) for one in set(map(tuple, lists))], deque[CollectivePass]()
    while left := [one for one in left if one]:
        schedule.append(min(one[0] for one in left))
        for one in left:
            if one[0] == schedule[-1]:
                one.popleft()
    return schedule


class DummyBatch:
    """The input of the passes that a rank runs only because other ranks need its shards."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.prompt = cache(self._encode)

    def zero_loss(self, policy: Policy, kind: Pass) -> Tensor:
        """A loss of zero that depends on the same weights as a real pass of that kind."""
        prompt = self.prompt(kind != Pass.LANGUAGE)
        if kind == Pass.VISION:
            return torch.stack([part.float().sum() for part in policy.features.encode(prompt.media[0])]).sum() * 0
        masked = {*policy.distribution.end_ids, *policy.distribution.placeholder_ids}
        token = min(set(range(len(masked) + 1)) - masked)
        group = Group(prompt, [Completion([token] * 2, [True] * 2, [0.0] * 2, False, 0)])
        return (
            completion_logprobs(replace(policy, team=None), [group], policy.features.encode, chunk_size=2).sum()
            * 0
        )

    def _encode(self, with_image: bool) -> Prompt:
        unlimited = replace(self._encoder.config, max_prompt_length=None, pack_max_length=None)
        encoder = Encoder(unlimited, self._encoder.family, self._encoder.processor)
        file = io.BytesIO()
        Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 20).save(file, "png")
        return encoder.encode(probe(Media(file.getvalue()), "?") if with_image else probe("?"))
