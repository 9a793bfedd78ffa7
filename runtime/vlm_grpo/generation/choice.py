"""Chooses and opens the sampler of a run."""

import secrets
import shlex
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.config.components import SamplerConfig, SamplingConfig
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, MissingDependency
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.distributed.world import World
from vlm_grpo.generation.builtin.sampler import BuiltinSampler
from vlm_grpo.generation.sampler import Sampler, TurnSampler
from vlm_grpo.generation.vllm.availability import SUPPORTED, VIDEO_FIX, video_obstacle, vllm_obstacle
from vlm_grpo.generation.vllm.backend import Backend
from vlm_grpo.generation.vllm.colocated import opened_colocated_vllm
from vlm_grpo.generation.vllm.sampler import VllmTurns
from vlm_grpo.generation.vllm.server_setup import serve_command
from vlm_grpo.generation.vllm.weights import Weights
from vlm_grpo.models.device import choose_device, choose_placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.source import ModelSource

_VLLM = ("vllm", "vllm_server")


@dataclass(frozen=True)
class Samplers:
    # Makes a sampler with this temperature, these limits and these filters.
    make: Callable[[SamplingConfig], Sampler]
    # All ranks enter this together, with the policy's version, around every use of the samplers.
    ready: Callable[[int], AbstractContextManager[None]]
    # Entered inside `ready`, around each batch.
    sampling_batch: Callable[[], AbstractContextManager[None]]
    # False if the samplers run in half precision regardless of the learner's precision.
    exact: bool = True
    # Only for vLLM servers: like `make`, for a thread that has its own encoder and samples during the updates.
    make_for_thread: Callable[[SamplingConfig, Encoder], TurnSampler] | None = None


def choose_sampler(config: SamplerConfig, console: Console) -> str:
    """The name of the sampler that will run on this machine. Call it before any weight is loaded."""
    name = "builtin" if config.debug_train else config.sampler
    if name in _VLLM and (obstacle := vllm_obstacle(choose_device(config.device))):
        fix = f"On a machine with a GPU, install vLLM {SUPPORTED}: pip install 'vllm=={SUPPORTED}.*'."
        if config.sampler_is_required:
            message = f"--rollout {name} needs vLLM, which cannot run: {obstacle}."
            raise MissingDependency("vllm-unavailable", message, f"{fix} Or use --rollout builtin.")
        message = (
            f"vLLM cannot run ({obstacle}). The built-in sampler runs, and the vllm_* settings have no effect."
        )
        console.report(Finding("note", "vllm-fallback", message, fix))
        return "builtin"
    return name


def choose_sampler_for_videos(
    config: SamplerConfig, family: ModelFamily, console: Console, follow_text: bool = False
) -> str:
    """If vLLM cannot take the videos, the built-in sampler runs, unless --rollout requires vLLM."""
    obstacle = video_obstacle(config.sampler, family, follow_text)
    if obstacle is None or config.debug_train:
        return choose_sampler(config, console)
    if config.sampler_is_required:
        raise InputError("media-unsupported", f"Some rows have a video, and {obstacle}.", VIDEO_FIX)
    message = f"Some rows have a video, and {obstacle}. The built-in sampler runs; vllm_* settings have no effect."
    console.report(Finding("note", "vllm-fallback", message, "None needed."))
    return "builtin"


@contextmanager
def opened_samplers(
    config: SamplerConfig,
    source: ModelSource,
    encoder: Encoder,
    engine: Engine,
    world: World,
    stop: StopRequest,
    console: Console,
    has_video: bool = False,
) -> Iterator[Samplers]:
    if config.sampler == "builtin":
        yield Samplers(
            lambda own: BuiltinSampler(
                engine.policy, encoder, own, stop, console.report, engine.samples_on_shards
            ),
            lambda _: engine.sampling(),
            engine.sampling_batch,
        )
        return
    if config.sampler not in _VLLM:
        raise NotImplementedError(f"opened_samplers has no branch for the sampler {config.sampler}.")
    _report_filters(config, console)
    placement = choose_placement(config.device, console.report)
    dtype = str(placement.dtype).removeprefix("torch.")
    weights = Weights(engine, placement.device, config, world.broadcast(secrets.token_hex(4)))
    opened: AbstractContextManager[Backend]
    if config.sampler == "vllm":
        opened = opened_colocated_vllm(
            config.colocated, encoder, engine.policy.model, dtype, weights, world, console, has_video
        )
    else:
        from vlm_grpo.generation.vllm.served import Servers  # it imports vLLM

        command = serve_command(config.servers, encoder, source.weights, dtype)
        if source.is_config_repaired:  # a server would read the unrepaired config and build a different model
            export = shlex.join(["vlm-grpo", "checkpoint", "export", source.weights, "--output_dir", "converted"])
            command = f"{export} && {serve_command(config.servers, encoder, 'converted', dtype)}"
        opened = Servers(config.servers, command, weights, world, stop, console).opened()
    with opened as backend:

        def make(own: SamplingConfig, encoder: Encoder = encoder) -> TurnSampler:
            return TurnSampler(VllmTurns(backend, weights, engine.policy, encoder, own), encoder)

        for_thread = make if config.sampler == "vllm_server" else None
        yield Samplers(make, backend.ready, backend.sampling_batch, backend.dtype == torch.float32, for_thread)


def _report_filters(config: SamplerConfig, console: Console) -> None:
    if config.sampling.top_p < 1 or config.sampling.has_unbounded_filters:
        message = (
            "vLLM's log-probs include the effect of top_p, top_k, min_p and repetition_penalty, which increases "
            "sampler_gap."
        )
        if config.max_sampler_gap is None and config.sampling.has_unbounded_filters:
            message += " A large gap therefore does not stop the run, unless you set --max_sampler_gap."
        console.report(
            Finding(
                "note", "vllm-narrowed", message, "Remove these settings to sample from the unfiltered policy."
            )
        )
