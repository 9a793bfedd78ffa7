"""From settings to a model that is ready to learn, or to answer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from vlm_grpo.checkpoints.manifest import Checkpoint
from vlm_grpo.checkpoints.resuming import require_same_start
from vlm_grpo.checkpoints.weights import restore_lora, restore_training_state
from vlm_grpo.config.schema import Settings
from vlm_grpo.data.dataset import Dataset
from vlm_grpo.engines.choice import (
    EnginePlan,
    for_sampling_only,
    plan_engine,
    start_engine,
)
from vlm_grpo.findings import Finding
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.learner.learner import Learner
from vlm_grpo.models.device import Placement, choose_placement, naming_out_of_memory
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.features import FeatureStore
from vlm_grpo.models.loading import (
    fingerprint,
    load_for_sharding,
    load_unused_tensors,
    load_weights,
    make_policy,
    make_reference,
)
from vlm_grpo.models.narrow_storage import store_narrowly
from vlm_grpo.models.policy import Policy
from vlm_grpo.models.source import ModelSource, load_processor, locate_model
from vlm_grpo.ranks.agreement import require_same_on_all_ranks
from vlm_grpo.ranks.sharing import SharedAnswerer, Workshare
from vlm_grpo.ranks.world import World
from vlm_grpo.rewards.scorer import Scorer
from vlm_grpo.rollout.answering import Answerer, LocalAnswerer
from vlm_grpo.rollout.choice import choose_rollout, opened_samplers, rollout_for_videos
from vlm_grpo.rollout.group import Group
from vlm_grpo.tracking.console import Console


def open_model(settings: Settings, checkpoint: Checkpoint | None = None) -> tuple[ModelSource, Encoder]:
    """Where the policy's weights will come from, and its encoder. A full checkpoint stands on its own."""
    transformers.logging.disable_progress_bar()
    from_checkpoint = checkpoint is not None and not settings.use_peft
    source = locate_model(
        settings, str(checkpoint.path if checkpoint and from_checkpoint else settings.model_name_or_path)
    )
    return source, Encoder(settings, source.adapter, load_processor(settings, source), source.generation_config)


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
    load = load_for_sharding if plan.is_sharded else load_weights
    model = load(settings, source, placement)
    unused = load_unused_tensors(model, source) if world.is_main and plan.trains else {}
    resumes_in_full = checkpoint is not None and not settings.use_peft
    start = None
    if settings.beta and not settings.use_peft:
        origin = locate_model(settings, str(settings.model_name_or_path)) if resumes_in_full else source
        start = load(settings, origin, placement)
    if checkpoint and resumes_in_full and start is None:
        began_with = checkpoint.manifest.start_fingerprint
    else:
        began_with = fingerprint(model if start is None else start)
    if checkpoint:
        require_same_start(checkpoint, began_with)
    require_same_on_all_ranks(world, "model", began_with)
    # A sharded model reaches the device piece by piece.
    before_engine = replace(placement, device=torch.device("cpu")) if plan.is_sharded else placement
    policy = make_policy(settings, model, encoder, before_engine)
    if checkpoint and policy.lora:
        restore_lora(policy, checkpoint.path)
    reference = make_reference(settings, policy, start) if settings.beta else None
    # Some generic families read a layer's weight themselves.
    if start is not None and policy.shares_media and not (plan.is_sharded or settings.sync_ref_model):
        store_narrowly(start, policy.model)
    engine = start_engine(plan, (policy, reference), encoder, placement, settings, world)
    engine.unused_tensors = unused
    learner = Learner(engine, Workshare(world, encoder, settings), stop)
    if checkpoint and not settings.val_only:
        restore_training_state(learner, checkpoint.path)
    return learner, began_with


def describe_policy(policy: Policy, placement: Placement, console: Console) -> None:
    counts: Counter[str] = Counter()
    for name, weight in policy.trainable().items():
        counts[policy.adapter.part_of(name)] += weight.numel()
    precision = str(placement.dtype).removeprefix("torch.")
    console.say(f"Model: {policy.model.config.model_type} on {placement.device} in {precision}")
    console.say(
        f"Trainable: tower {counts['tower']:,}, projector {counts['projector']:,}, "
        f"language model {counts['language']:,}"
    )
    packages = policy.adapter.gpu_kernel_packages.items()
    if placement.device.type == "cuda" and (
        absent := [name for module, name in packages if not find_spec(module)]
    ):
        message = f"This model is much slower on a GPU without {' and '.join(absent)}."
        console.report(Finding("note", "kernel-fallback", message, "See `vlm-grpo env` for how to install them."))


@contextmanager
def opened_answerer(
    settings: Settings,
    source: ModelSource,
    encoder: Encoder,
    rows: Dataset,
    scorer: Scorer,
    world: World,
    stop: StopRequest,
    console: Console,
    has_video: bool,
    has_video_after_text: bool = False,
) -> Iterator[Answerer]:
    """A model that only answers rows, at policy version 0. Every rank gets all the groups."""
    settings = settings.model_copy(update={"beta": 0})
    settings = (
        rollout_for_videos(settings, encoder.adapter, console, has_video_after_text)
        if has_video
        else choose_rollout(settings, console)
    )
    plan = for_sampling_only(plan_engine(settings, world.size, console.report), settings)
    placement, stop.on_check = choose_placement(settings, console.report), world.tick
    with naming_out_of_memory(lambda: "loading"):
        engine = load_learner(settings, source, encoder, placement, None, stop, plan, world)[0].engine
    with (
        opened_samplers(settings, source, encoder, engine, world, stop, console, has_video) as samplers,
        samplers.ready(0),
    ):
        local = LocalAnswerer(rows, encoder, samplers.make(settings), scorer)
        yield _Forgetting(
            SharedAnswerer(local, rows, world, samplers.answering, settings, console), engine.policy.features
        )


@dataclass(frozen=True)
class _Forgetting:
    """No learner will come for the features of a batch, so they leave the device with it."""

    answerer: Answerer
    features: FeatureStore

    def answer(self, *arguments: Any, **keywords: Any) -> list[Group]:
        groups = self.answerer.answer(*arguments, **keywords)
        self.features.end_batch()
        return groups
