"""Loading a model from the settings, for training or for sampling only."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from vlm_grpo.config.components import (
    DeviceConfig,
    EncoderConfig,
    EngineConfig,
    LearnerConfig,
    PolicyConfig,
    SamplerConfig,
    SamplingConfig,
    SourceConfig,
)
from vlm_grpo.config.engine_plan import (
    EnginePlan,
    for_sampling_only,
    plan_engine,
)
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.distributed.engine_choice import start_engine
from vlm_grpo.distributed.world import World, require_same_on_all_ranks
from vlm_grpo.generation.choice import choose_sampler, choose_sampler_for_videos, opened_samplers
from vlm_grpo.models.cpu.narrow_storage import store_in_bf16
from vlm_grpo.models.device import Placement, choose_placement, reporting_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.experts import require_expert_parallel
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.group import Group
from vlm_grpo.models.loading import (
    fingerprint,
    load_for_sharding,
    load_unused_tensors,
    load_weights,
    make_policy,
    make_reference,
)
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.quantization import quantized_layers
from vlm_grpo.models.quantization_record import require_quantizable
from vlm_grpo.models.sequence_parallel import require_sequence_parallel
from vlm_grpo.models.source import ModelSource, load_processor, locate_model
from vlm_grpo.rollout.moving import WorkSplitter
from vlm_grpo.rollout.reward_sources import RewardSources
from vlm_grpo.rollout.sharing import DistributedRolloutWorker
from vlm_grpo.rollout.worker import LocalRolloutWorker, RolloutWorker
from vlm_grpo.training.checkpoints.manifest import Checkpoint
from vlm_grpo.training.checkpoints.resuming import require_same_start
from vlm_grpo.training.checkpoints.weights import restore_lora, restore_training_state
from vlm_grpo.training.learner.learner import Learner


def open_model(settings: Settings, checkpoint: Checkpoint | None = None) -> tuple[ModelSource, Encoder]:
    """The source of the policy's weights, and the encoder. Without LoRA, the checkpoint is the source."""
    transformers.logging.disable_progress_bar()
    from_checkpoint = checkpoint is not None and not settings.use_peft
    config = SourceConfig.of(settings)
    source = locate_model(
        config, str(checkpoint.path if checkpoint and from_checkpoint else settings.model_name_or_path)
    )
    if settings.load_in_4bit:
        require_quantizable(source)
    processor = load_processor(config, source)
    return source, Encoder(EncoderConfig.of(settings), source.family, processor, source.generation_config)


def require_parallel_sizes(settings: Settings, family: ModelFamily, ranks: int) -> None:
    """With too few ranks, a smaller size is used, which the heads must allow too."""
    for size in (settings.sequence_parallel_size, math.gcd(settings.sequence_parallel_size, ranks)):
        require_sequence_parallel(family, size)
    require_expert_parallel(family, settings.expert_parallel_size)


def load_learner(
    settings: Settings,
    source: ModelSource,
    encoder: Encoder,
    placement: Placement,
    checkpoint: Checkpoint | None = None,
    stop: StopRequest | None = None,
    plan: EnginePlan | None = None,
    world: World | None = None,
) -> tuple[Learner, str]:
    """The learner, and the fingerprint of the weights that its run began with."""
    plan, world = plan or EnginePlan(), world or World()
    config, has_reference = PolicyConfig.of(settings), plan.trains and settings.beta > 0
    load = load_for_sharding if plan.is_sharded else load_weights
    if plan.trains or plan.is_sharded or settings.use_peft:
        model = load(config, source, placement)
    else:
        model = load_weights(config, source, placement, keep_4bit=True)
    unused = load_unused_tensors(model, source) if world.is_main and plan.trains else {}
    resumes_in_full = checkpoint is not None and not settings.use_peft
    start = None
    if has_reference and not settings.use_peft:
        origin = (
            locate_model(SourceConfig.of(settings), str(settings.model_name_or_path))
            if resumes_in_full
            else source
        )
        start = load(config, origin, placement)
    if checkpoint and resumes_in_full and start is None:
        start_fingerprint = checkpoint.manifest.start_fingerprint
    else:
        start_fingerprint = fingerprint(model if start is None else start)
    if checkpoint:
        require_same_start(checkpoint, start_fingerprint)
    require_same_on_all_ranks(world, "model", start_fingerprint)
    # A sharded model stays on the CPU until the engine moves it to the device, one piece at a time.
    before_engine = replace(placement, device=torch.device("cpu")) if plan.is_sharded else placement
    policy = make_policy(config, model, encoder, before_engine)
    if checkpoint and policy.lora:
        restore_lora(policy, checkpoint.path)
    reference = make_reference(policy, start) if has_reference else None
    # Generic families are excluded, because some of them read a layer's `weight` attribute directly.
    if start is not None and policy.shares_media and not (plan.is_sharded or settings.sync_ref_model):
        store_in_bf16(start, policy.model)
    engine = start_engine(plan, policy, encoder, placement, EngineConfig.of(settings), world)
    engine.unused_tensors = unused
    splitter = WorkSplitter(engine.mesh, encoder)
    learner = Learner(
        engine, reference and engine.add_frozen(reference), LearnerConfig.of(settings), splitter, stop
    )
    if checkpoint and not settings.val_only:
        restore_training_state(learner, checkpoint.path)
    return learner, start_fingerprint


def describe_policy(policy: Policy, placement: Placement, console: Console) -> None:
    counts: Counter[str] = Counter()
    for name, weight in policy.trainable().items():
        counts[policy.family.part_of(name)] += weight.numel()
    precision = str(placement.dtype).removeprefix("torch.")
    console.say(f"Model: {policy.model.config.model_type} on {placement.device} in {precision}")
    console.say(
        f"Trainable: tower {counts['tower']:,}, projector {counts['projector']:,}, "
        f"language model {counts['language']:,}"
    )
    if layers := quantized_layers(policy.model).values():
        console.say(f"In 4 bits: {sum(one.in_features * one.out_features for one in layers):,} frozen weights")
    packages = policy.family.gpu_kernel_packages.items()
    if placement.device.type == "cuda" and (
        missing := [name for module, name in packages if not find_spec(module)]
    ):
        message = f"This model is much slower on a GPU without {' and '.join(missing)}."
        console.report(Finding("note", "kernel-fallback", message, "See `vlm-grpo env` for how to install them."))


@contextmanager
def opened_rollout_worker(
    settings: Settings,
    source: ModelSource,
    encoder: Encoder,
    rows: Dataset,
    rewards: RewardSources,
    world: World,
    stop: StopRequest,
    console: Console,
    has_video: bool,
    has_video_after_text: bool = False,
) -> Iterator[RolloutWorker]:
    """A rollout worker that only samples, at policy version 0. Every rank gets all the groups."""
    requested = SamplerConfig.of(settings)
    settings = settings.with_values(
        rollout=choose_sampler_for_videos(requested, encoder.family, console, has_video_after_text)
        if has_video
        else choose_sampler(requested, console)
    )
    plan = for_sampling_only(plan_engine(settings, world.size, console.report), settings)
    placement, stop.on_check = choose_placement(DeviceConfig.of(settings), console.report), world.tick
    with reporting_out_of_memory(lambda: "loading"):
        engine = load_learner(settings, source, encoder, placement, None, stop, plan, world)[0].engine
    with (
        opened_samplers(
            SamplerConfig.of(settings), source, encoder, engine, world, stop, console, has_video
        ) as samplers,
        samplers.ready(0),
    ):
        local = LocalRolloutWorker(rows, encoder, samplers.make(SamplingConfig.of(settings)), rewards)
        yield _FeatureReleasingWorker(
            DistributedRolloutWorker(local, rows, engine.mesh, samplers.sampling_batch, console),
            engine.policy.features,
        )


@dataclass(frozen=True)
class _FeatureReleasingWorker:
    """Frees the vision features of each batch after its rollout, because no learner will use them."""

    worker: RolloutWorker
    features: FeatureStore

    def rollout(self, *arguments: Any, **keywords: Any) -> list[Group]:
        groups = self.worker.rollout(*arguments, **keywords)
        self.features.end_batch()
        return groups
