"""Which sampler a run gets."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_rollout
from vlm_grpo.engines.base import Engine
from vlm_grpo.findings import Finding, MissingDependency
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.device import choose_device, choose_placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.source import ModelSource
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.engine_sampler import EngineSampler
from vlm_grpo.rollout.sampler import BuiltinSampler, Sampler
from vlm_grpo.rollout.vllm.availability import SUPPORTED, vllm_obstacle
from vlm_grpo.rollout.vllm.backend import Backend
from vlm_grpo.rollout.vllm.colocated import opened_engine
from vlm_grpo.rollout.vllm.sampling import VllmTurns
from vlm_grpo.rollout.vllm.server_setup import serve_command
from vlm_grpo.rollout.vllm.weights import Weights
from vlm_grpo.tracking.console import Console


@dataclass(frozen=True)
class Samplers:
    # A sampler with the temperature, limits and narrowing of these settings.
    make: Callable[[Settings], Sampler]
    # All ranks enter this together, with the policy's version, around every use of the samplers.
    ready: Callable[[int], AbstractContextManager[None]]
    # Within that, around each batch.
    answering: Callable[[], AbstractContextManager[None]]
    # False if they run in half precision, whatever the learner does.
    exact: bool = True


def choose_rollout(settings: Settings, console: Console) -> Settings:
    """The settings with `rollout` as it will run here. Called before any weight is loaded."""
    rollout = "builtin" if settings.debug_train else wanted_rollout(settings)
    if rollout != "builtin" and (obstacle := vllm_obstacle(choose_device(settings))):
        fix = f"On a machine with a GPU, install vLLM {SUPPORTED}: pip install 'vllm=={SUPPORTED}.*'."
        if settings.rollout:
            message = f"--rollout {rollout} needs vLLM, which cannot run: {obstacle}."
            raise MissingDependency("vllm-unavailable", message, f"{fix} Or use --rollout builtin.")
        message = f"vLLM cannot run ({obstacle}), so the built-in sampler does, and the vllm_* settings rest."
        console.report(Finding("note", "vllm-fallback", message, fix))
        rollout = "builtin"
    return settings.model_copy(update={"rollout": rollout})


def rollout_for_videos(asked: Settings, console: Console) -> Settings:
    """vLLM's log-probs for video are not the learner's, so where --rollout did not name it, it steps aside."""
    if asked.rollout or wanted_rollout(asked) == "builtin":
        return choose_rollout(asked, console)
    message = "Some rows have a video, so the built-in sampler runs, and the vllm_* settings rest."
    console.report(Finding("note", "vllm-fallback", message, "None needed."))
    return asked.model_copy(update={"rollout": "builtin"})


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
    if settings.rollout not in ("vllm", "vllm_server"):
        yield Samplers(
            lambda own: BuiltinSampler(
                engine.policy, encoder, own, stop, console.report, engine.samples_on_shards
            ),
            lambda _: engine.sampling(),
            engine.answering,
        )
        return
    _note_narrowing(settings, console)
    placement = choose_placement(settings, console.report)
    dtype = str(placement.dtype).removeprefix("torch.")
    weights = Weights(
        engine, placement.device, settings.vllm_checksum_steps, world.broadcast(secrets.token_hex(4))
    )
    opened: AbstractContextManager[Backend]
    if settings.rollout == "vllm":
        opened = opened_engine(settings, encoder, placement.device, dtype, weights, world, console)
    else:
        from vlm_grpo.rollout.vllm.served import Servers  # it imports vLLM

        command = serve_command(settings, encoder, source.weights, dtype)
        opened = Servers(settings, command, weights, world, stop, console).opened()
    with opened as backend:

        def make(own: Settings) -> Sampler:
            return EngineSampler(VllmTurns(backend, weights, engine.policy, encoder, own), encoder, own)

        yield Samplers(make, backend.ready, backend.answering, exact=backend.dtype == torch.float32)


def _note_narrowing(settings: Settings, console: Console) -> None:
    if settings.top_p < 1 or (settings.top_k or 0) > 0 or settings.min_p or settings.repetition_penalty != 1:
        message = "vLLM's log-probs follow top_p, top_k, min_p and repetition_penalty, which adds to sampler_gap."
        console.report(Finding("note", "vllm-narrowed", message, "Remove them, to sample from the policy itself."))
