"""Which engine a run gets: DDP, FSDP2 or DeepSpeed."""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.zero import Zero, read_zero
from vlm_grpo.core.findings import Failure, Finding, InputError, MissingDependency


@dataclass(frozen=True)
class EnginePlan:
    name: str = "ddp"  # or fsdp, zero2, zero3
    zero: Zero | None = None
    trains: bool = True
    sequence_parallel_size: int = 1
    expert_parallel_size: int = 1

    @property
    def is_sharded(self) -> bool:
        return self.name != "ddp"

    def with_precision(self, settings: Settings) -> Settings:
        """If the settings do not set bf16, take the precision from the DeepSpeed config."""
        return settings.with_values(bf16=self.zero.bf16) if self.zero and settings.bf16 is None else settings


def plan_engine(settings: Settings, ranks: int, report: Callable[[Finding], None]) -> EnginePlan:
    """A single rank cannot shard, so it uses FSDP or DeepSpeed only if offloading is on."""
    if not settings.deepspeed:
        per_copy = min(ranks, settings.fsdp_size or ranks)
        sizes = {"sequence_parallel_size": ranks, "expert_parallel_size": per_copy}
        sizes = {name: _dividing(name, getattr(settings, name), count, report) for name, count in sizes.items()}
        if settings.engine == "fsdp" and (ranks > 1 or settings.fsdp_cpu_offload):
            return EnginePlan("fsdp", None, True, *sizes.values())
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
        reason += f", and DeepSpeed could not be used anyway ({failure.findings[0].message.removesuffix('.')})"
    report(Finding("warning", "setting-no-effect", f"deepspeed has no effect: {reason}.", "Remove --deepspeed."))
    return EnginePlan()


def _dividing(name: str, asked: int, ranks: int, report: Callable[[Finding], None]) -> int:
    """A config that was written for more devices still runs, with the same update."""
    if (size := math.gcd(asked, ranks)) != asked:
        message = f"{name} {asked} does not divide {ranks} rank(s), so {size} is used, which needs more memory."
        report(Finding("warning", "setting-no-effect", message, f"Use a multiple of {asked} ranks."))
    return size


def require_encodable_videos(plan: EnginePlan, settings: Settings, has_video: bool) -> None:
    """In the model's own forward pass, the number of vision tower calls depends on whether a row has a video.

    Under sharding, all ranks must make the same calls.
    """
    if plan.is_sharded and has_video and not settings.share_prompt:
        message = "A sharded model accepts videos only if share_prompt encodes them separately from the text."
        raise InputError("setting-unsupported", message, "Remove --share_prompt false.")


def for_sampling_only(plan: EnginePlan, settings: Settings) -> EnginePlan:
    """Without an optimizer, sharding saves memory only if the sampler does not gather all weights."""
    keeps_shards = settings.rollout != "builtin" or not settings.ds3_gather_for_generation
    return EnginePlan("fsdp" if plan.is_sharded and keeps_shards else "ddp", plan.zero, trains=False)


def _require_deepspeed(settings: Settings) -> None:
    if settings.optim == "adamw_bf16" and not settings.use_peft:
        message = "DeepSpeed keeps fp32 master weights, so it cannot run adamw_bf16."
        raise InputError("setting-unsupported", message, "Remove --optim, or use --engine fsdp.")
    if importlib.util.find_spec("deepspeed") is None:
        fix = "Run `pip install deepspeed`, or use --engine fsdp instead."
        raise MissingDependency("dependency-missing", "The package deepspeed is not installed.", fix)
