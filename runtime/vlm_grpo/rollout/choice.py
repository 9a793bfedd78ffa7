"""Which sampler a run gets."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.engines.base import Engine
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.source import ModelSource
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.sampler import BuiltinSampler, Sampler
from vlm_grpo.tracking.console import Console


@dataclass(frozen=True)
class Samplers:
    # A sampler with the temperature, limits and narrowing of these settings.
    make: Callable[[Settings], Sampler]
    # All ranks enter this together, with the policy's version, around every use of the samplers.
    ready: Callable[[int], AbstractContextManager[None]]


def choose_rollout(settings: Settings, console: Console) -> Settings:
    """The settings with `rollout` as it will run here. Called before any weight is loaded."""
    return settings.model_copy(update={"rollout": settings.rollout or "builtin"})


@contextmanager
def opened_samplers(
    settings: Settings,
    source: ModelSource,
    encoder: Encoder,
    engine: Engine,
    world: World,
    stop: StopRequest,
    console: Console,
) -> Iterator[Samplers]:
    yield Samplers(lambda own: BuiltinSampler(engine.policy, encoder, own, stop), lambda _: engine.sampling())
