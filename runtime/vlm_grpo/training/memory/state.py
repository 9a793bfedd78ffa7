"""What each rank holds of the weights and the training state, in bytes."""

from dataclasses import dataclass

from vlm_grpo.config.engine_plan import EnginePlan
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.models.quantization import BLOCK_SIZE

NF4_BYTES = 0.5 + 4 / BLOCK_SIZE  # 4 bits per weight, and an fp32 scale per block


@dataclass(frozen=True)
class Sizes:
    """Numbers of parameters."""

    model: int
    trained: int
    outside_layers: int  # embeddings, head and projector, which stay gathered during a pass
    largest_layer: int
    quantized: int = 0
    teacher: int = 0


@dataclass(frozen=True)
class ModelMemory:
    weights: float
    reference: float  # and the teacher
    optimizer: float  # gradients, master weights and moments
    gradients: float  # the part of `optimizer` that is on the device only during an update
    gathered: float = 0.0  # weights gathered for the built-in sampler
    in_flight: float = 0.0  # gathered layers and their gradients, during an update
    offloaded: float = 0.0  # the part of `weights`, `reference` and `optimizer` that is in host memory


def model_memory(sizes: Sizes, settings: Settings, plan: EnginePlan, ranks: int, bf16: bool) -> ModelMemory:
    width, trained = 2.0 if bf16 else 4.0, float(sizes.trained)
    full = 0 if settings.use_peft else trained
    is_compensated = bf16 and settings.optim == "adamw_bf16" and not settings.use_peft
    gradients = trained * (2 if is_compensated else 4)
    weights = (sizes.model - sizes.quantized) * width + sizes.quantized * NF4_BYTES + (trained - full) * 4
    if not plan.is_sharded:
        # Two fp32 moments. Without master weights: a moment in fp32, a moment in bf16, and the rounding error.
        optimizer = gradients + trained * 8 + (full * 4 if bf16 and not is_compensated else 0)
        reference = (sizes.teacher + (full if settings.beta else 0)) * width
        offloaded = settings.offload_optimizer * trained * 8
        return ModelMemory(weights, reference, optimizer, gradients, offloaded=offloaded)
    zero = plan.zero
    shards = ranks if zero else min(ranks, settings.fsdp_size or ranks)
    reference = (sizes.teacher + (sizes.model if settings.beta and full else 0)) * width / shards
    gathers = wanted_sampler(settings) == "builtin" and settings.ds3_gather_for_generation and plan.name != "zero2"
    gathered = gathers * weights
    # An unsharded gradient is copied to fp32 for the sum over ranks.
    in_flight = (sizes.outside_layers + 2 * sizes.largest_layer) * (width + (width + 4) * bool(full))
    if zero:
        # 20 bytes per trained parameter: a separate master weight, two moments, the gradient, and the flat copy of
        # the gradient that the optimizer step uses.
        optimizer, weights = trained * 20 / shards, weights / (shards if zero.stage == 3 else 1)
        offloaded = zero.offloads_optimizer * optimizer + zero.offloads_weights * (weights + reference)
        gradients = 0 if zero.offloads_optimizer else trained * 4 / shards
        return ModelMemory(weights, reference, optimizer, gradients, gathered, in_flight, offloaded)
    gradients /= shards
    weights = (weights + (0 if is_compensated else full * (4 - width))) / shards  # shards are master weights
    optimizer = gradients + trained * 8 / shards
    in_flight += 0 if settings.fsdp_full_shard else sizes.model * width
    if settings.fsdp_cpu_offload:
        return ModelMemory(weights, reference, optimizer, 0, gathered, in_flight, weights + reference + optimizer)
    offloaded = settings.offload_optimizer * (optimizer - gradients) + settings.fsdp_reference_offload * reference
    return ModelMemory(weights, reference, optimizer, gradients, gathered, in_flight, offloaded)
