"""Which sampler a run gets."""

import secrets
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import has_unbounded_filters, wanted_rollout
from vlm_grpo.engines.base import Engine
from vlm_grpo.findings import Finding, InputError, MissingDependency
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.device import choose_device, choose_placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.source import ModelSource
from vlm_grpo.ranks.world import World
from vlm_grpo.rollout.engine_sampler import EngineSampler
from vlm_grpo.rollout.sampler import BuiltinSampler, Sampler
from vlm_grpo.rollout.vllm.availability import SUPPORTED, VIDEO_FIX, video_obstacle, vllm_obstacle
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


def rollout_for_videos(asked: Settings, adapter: Adapter, console: Console, follow_text: bool = False) -> Settings:
    """Where vLLM cannot take the videos, the built-in sampler runs, unless --rollout named vLLM."""
    obstacle = video_obstacle(wanted_rollout(asked), adapter, follow_text)
    if obstacle is None or asked.debug_train:
        return choose_rollout(asked, console)
    if asked.rollout:
        raise InputError("media-unsupported", f"Some rows have a video, and {obstacle}.", VIDEO_FIX)
    message = f"Some rows have a video, and {obstacle}. The built-in sampler runs; vllm_* settings have no effect."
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
    has_video: bool = False,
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
        opened = opened_engine(settings, encoder, engine.policy.model, dtype, weights, world, console, has_video)
    else:
        from vlm_grpo.rollout.vllm.served import Servers  # it imports vLLM

        command = serve_command(settings, encoder, source.weights, dtype)
        if source.is_config_repaired:  # a server would read the files as they are, and build another model
            export = shlex.join(["vlm-grpo", "checkpoint", "export", source.weights, "--output_dir", "converted"])
            command = f"{export} && {serve_command(settings, encoder, 'converted', dtype)}"
        opened = Servers(settings, command, weights, world, stop, console).opened()
    with opened as backend:

        def make(own: Settings) -> Sampler:
            return EngineSampler(VllmTurns(backend, weights, engine.policy, encoder, own), encoder, own)

        yield Samplers(make, backend.ready, backend.answering, exact=backend.dtype == torch.float32)


def _note_narrowing(settings: Settings, console: Console) -> None:
    if settings.top_p < 1 or has_unbounded_filters(settings):
        message = "vLLM's log-probs follow top_p, top_k, min_p and repetition_penalty, which adds to sampler_gap."
        if settings.max_sampler_gap is None and has_unbounded_filters(settings):
            message += " So a wrong sampler cannot stop the run, unless you set --max_sampler_gap."
        console.report(Finding("note", "vllm-narrowed", message, "Remove them, to sample from the policy itself."))
