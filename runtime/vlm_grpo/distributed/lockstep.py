"""Keeps the collective calls of all ranks matched when the ranks have unequal work.

With sharding, every pass through the model is a collective. So before each pass, every rank announces which kind
of pass it needs. All ranks then run the requested kind that comes first in `Pass`. If a rank needs another kind or
has finished, it runs that pass on a dummy batch, with a loss of zero.
"""

import io
from collections.abc import Callable, Iterator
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
        while True:
            votes = [CollectivePass(Pass(vote[0]), *vote[1:]) for vote in self._world.gather(wanted) if vote]
            chosen = min(votes, default=None)
            if chosen is None or chosen == wanted:
                return
            self._run_dummy_pass(chosen)


class DummyBatch:
    """The input of the passes that a rank runs only because other ranks need its shards."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._prompt = cache(self._encode)

    def zero_loss(self, policy: Policy, kind: Pass) -> Tensor:
        """A loss of zero that depends on the same weights as a real pass of that kind."""
        prompt = self._prompt(kind != Pass.LANGUAGE)
        if kind == Pass.VISION:
            return torch.stack([part.float().sum() for part in policy.features.encode(prompt.media[0])]).sum() * 0
        masked = {*policy.distribution.end_ids, *policy.distribution.placeholder_ids}
        token = min(set(range(len(masked) + 1)) - masked)
        group = Group(prompt, [Completion([token] * 2, [True] * 2, [0.0] * 2, False, 0)])
        return completion_logprobs(policy, [group], policy.features.encode, chunk_size=2).sum() * 0

    def _encode(self, with_image: bool) -> Prompt:
        unlimited = replace(self._encoder.config, max_prompt_length=None, pack_max_length=None)
        encoder = Encoder(unlimited, self._encoder.family, self._encoder.processor)
        file = io.BytesIO()
        Image.effect_mandelbrot((64, 64), (-2, -1.5, 1, 1.5), 20).save(file, "png")
        return encoder.encode(probe(Media(file.getvalue()), "?") if with_image else probe("?"))
