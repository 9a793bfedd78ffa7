"""Which engine a run gets."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.zero import Zero, read_zero
from vlm_grpo.engines.base import Engine
from vlm_grpo.findings import Failure, Finding, InputError, MissingDependency
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.policy import Policy
from vlm_grpo.ranks.process_group import backend_for
from vlm_grpo.ranks.world import World


@dataclass(frozen=True)
class EnginePlan:
    name: str = "ddp"  # or fsdp, zero2, zero3
    zero: Zero | None = None
    trains: bool = True

    @property
    def is_sharded(self) -> bool:
        return self.name != "ddp"

    def with_precision(self, settings: Settings) -> Settings:
        """DeepSpeed's file may set the precision, where the settings leave it open."""
        return (
            settings.model_copy(update={"bf16": self.zero.bf16})
            if self.zero and settings.bf16 is None
            else settings
        )


def plan_engine(settings: Settings, ranks: int, report: Callable[[Finding], None]) -> EnginePlan:
    """One rank has nobody to share with, so there an engine is used only for its offloading."""
    if not settings.deepspeed:
        if settings.engine == "fsdp" and (ranks > 1 or settings.fsdp_cpu_offload):
            return EnginePlan("fsdp")
        if settings.engine == "fsdp":
            message = "engine fsdp and the fsdp_* settings have no effect: one process has nothing to shard."
            report(Finding("note", "setting-no-effect", message, "Add --nproc_per_node, or --fsdp_cpu_offload."))
        return EnginePlan()
    reason = "one process has nothing to shard"
    try:
        zero = read_zero(settings, report)
        if ranks > 1 or zero.offloads_optimizer or zero.offloads_weights:
            _require_deepspeed(settings)
            return EnginePlan(f"zero{zero.stage}", zero)
    except Failure as failure:
        if ranks > 1:
            raise
        reason += f", and it could not be used anyway ({failure.findings[0].message.removesuffix('.')})"
    report(Finding("warning", "setting-no-effect", f"deepspeed has no effect: {reason}.", "Remove --deepspeed."))
    return EnginePlan()


def require_encodable_videos(plan: EnginePlan, settings: Settings, has_video: bool) -> None:
    """Within the model's own forward pass, rows with and without a video call the tower unequally often."""
    if plan.is_sharded and has_video and not settings.share_prompt:
        message = "A sharded model takes videos only when they are encoded apart from the text."
        raise InputError("setting-unsupported", message, "Remove --share_prompt false.")


def for_sampling_only(plan: EnginePlan, settings: Settings) -> EnginePlan:
    """With no optimizer, shards help only where the weights are not gathered anyway."""
    keeps_shards = settings.rollout != "builtin" or not settings.ds3_gather_for_generation
    return EnginePlan("fsdp" if plan.is_sharded and keeps_shards else "ddp", plan.zero, trains=False)


def start_engine(
    plan: EnginePlan,
    policies: tuple[Policy, Policy | None],
    encoder: Encoder,
    placement: Placement,
    settings: Settings,
    world: World,
) -> Engine:
    if not plan.is_sharded:
        return Engine(*policies, settings, world)
    from vlm_grpo.engines.fsdp import FsdpShards
    from vlm_grpo.engines.sharded import ShardedEngine, Sharder
    from vlm_grpo.engines.zero import ZeroShards

    samples_on_shards = not settings.ds3_gather_for_generation and plan.name != "zero2"
    if samples_on_shards and settings.rollout == "builtin" and not policies[0].shares_prompt:
        message = "Sampling without gathered weights needs shared prompts, which this model or run does not have."
        raise InputError("setting-unsupported", message, "Remove --ds3_gather_for_generation false, or use vLLM.")
    if not dist.is_initialized():
        dist.init_process_group(backend_for(placement.device), store=dist.HashStore(), rank=0, world_size=1)
    fsdp, zero = partial(FsdpShards, placement=placement, settings=settings), plan.zero
    offloads = zero.offloads_weights if zero else settings.fsdp_cpu_offload
    own: Sharder = partial(fsdp, offload=offloads, trains=plan.trains)
    if zero and plan.trains:
        own = partial(ZeroShards, placement=placement, settings=settings, zero=zero)
    # A model that only runs forward needs nothing of DeepSpeed, so FSDP shards the reference under both.
    reference = partial(fsdp, offload=offloads or settings.fsdp_reference_offload, trains=False)
    return ShardedEngine(plan.name, policies, (own, reference), encoder, placement, settings, world)


def _require_deepspeed(settings: Settings) -> None:
    if settings.optim == "adamw_bf16" and not settings.use_peft:
        message = "DeepSpeed keeps fp32 master weights, so it cannot run adamw_bf16."
        raise InputError("setting-unsupported", message, "Remove --optim, or use --engine fsdp.")
    if importlib.util.find_spec("deepspeed") is None:
        fix = "Run `pip install deepspeed`, or use --engine fsdp in its place."
        raise MissingDependency("dependency-missing", "The package deepspeed is not installed.", fix)
