"""What each rank holds of the weights and the training state, in bytes."""

from dataclasses import dataclass

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_rollout
from vlm_grpo.engines.choice import EnginePlan


@dataclass(frozen=True)
class Sizes:
    """Counts of values."""

    model: int
    trained: int
    outside_layers: int  # embeddings, head and projector, which stay gathered through a pass
    largest_layer: int


@dataclass(frozen=True)
class Holdings:
    weights: float
    reference: float
    optimizer: float  # gradients, master weights and moments
    gathered: float = 0.0  # while the built-in sampler runs, less what is free then
    in_flight: float = 0.0  # gathered layers and their gradients, in an update
    offloaded: float = 0.0  # the part of the first three that lies on the host


def holdings(sizes: Sizes, settings: Settings, plan: EnginePlan, ranks: int, bf16: bool) -> Holdings:
    width, trained = 2.0 if bf16 else 4.0, float(sizes.trained)
    full = 0 if settings.use_peft else trained
    is_compensated = bf16 and settings.optim == "adamw_bf16"
    weights = sizes.model * width + (trained - full) * 4
    if not plan.is_sharded:
        optimizer = trained * 12 + (full * (-2 if is_compensated else 4) if bf16 else 0)
        reference = full * width if settings.beta else 0
        return Holdings(weights, reference, optimizer, offloaded=settings.offload_optimizer * trained * 8)
    zero = plan.zero
    shards = ranks if zero else min(ranks, settings.fsdp_size or ranks)
    reference = sizes.model * width / shards if settings.beta and full else 0
    gathers = wanted_rollout(settings) == "builtin" and settings.ds3_gather_for_generation and plan.name != "zero2"
    gathered = gathers * weights
    # A whole gradient is copied to fp32 for the sum over ranks.
    in_flight = (sizes.outside_layers + 2 * sizes.largest_layer) * (width + (width + 4) * bool(full))
    if zero:
        # Masters apart from the weights, two moments, the gradients, and their flat copy for the step.
        optimizer, weights = trained * 20 / shards, weights / (shards if zero.stage == 3 else 1)
        offloaded = zero.offloads_optimizer * optimizer + zero.offloads_weights * (weights + reference)
        freed = 0 if zero.offloads_optimizer else trained * 4 / shards
        return Holdings(weights, reference, optimizer, max(0, gathered - freed), in_flight, offloaded)
    gradients = trained * (2 if is_compensated else 4) / shards
    weights = (weights + (0 if is_compensated else full * (4 - width))) / shards  # the shards are the masters
    optimizer = gradients + trained * 8 / shards
    in_flight += 0 if settings.fsdp_full_shard else sizes.model * width
    offloaded = settings.offload_optimizer * (optimizer - gradients) + settings.fsdp_reference_offload * reference
    if settings.fsdp_cpu_offload:
        return Holdings(weights, reference, optimizer, gathered, in_flight, weights + reference + optimizer)
    return Holdings(weights, reference, optimizer, max(0, gathered - gradients), in_flight, offloaded)
