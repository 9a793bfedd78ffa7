"""The peak memory of one rank, from the model's shapes and the longest row."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch

from vlm_grpo.config.components import ColocatedVllmConfig
from vlm_grpo.config.engine_plan import EnginePlan, plan_engine
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.host import host_memory_bytes
from vlm_grpo.generation.vllm.colocated import memory_share
from vlm_grpo.models.device import Placement, device_memory_gb
from vlm_grpo.models.media_batches import patches_like_tokens
from vlm_grpo.training.memory.passes import (
    logits_memory,
    optimizer_step_memory,
    rows_per_vision_pass,
    tower_memory,
    update_memory,
)
from vlm_grpo.training.memory.sampler import SamplerMemory
from vlm_grpo.training.memory.shapes import ModelShape, RowShape
from vlm_grpo.training.memory.state import Sizes, model_memory
from vlm_grpo.training.memory.workload import Workload

GB = 1e9
_RUNTIME_HOST = 1.0 * GB  # the interpreter, torch and transformers
_RUNTIME_DEVICE = 1.0 * GB  # the driver's context and the kernels' workspaces
_HEADROOM = 0.9  # the usable share of a device's memory; the rest is lost to fragmentation


@dataclass(frozen=True)
class Hardware:
    device_gb: float | None  # None for a run on the CPU
    bf16: bool
    is_this_machine: bool = False  # if False, the size of the host's memory is not known

    @classmethod
    def of(cls, placement: Placement) -> Self:
        return cls(device_memory_gb(placement.device), placement.dtype == torch.bfloat16, is_this_machine=True)

    @property
    def device(self) -> torch.device:
        return torch.device("cpu" if self.device_gb is None else "cuda")

    @property
    def width(self) -> int:
        """Bytes per value."""
        return 2 if self.bf16 else 4

    @property
    def device_limit(self) -> float:
        return (self.device_gb or 0) * GB * _HEADROOM

    @property
    def tensor_limit(self) -> float:
        """The bytes that tensors may take on the accelerator."""
        return max(0.0, self.device_limit - _RUNTIME_DEVICE)


@dataclass(frozen=True)
class MemoryEstimate:
    """Memory of one rank, in bytes. Sampling and the update never hold their memory at the same time."""

    weights: float
    reference: float
    optimizer: float
    gradients: float
    gathered: float
    in_flight: float
    offloaded: float
    sampling: float  # the built-in sampler's cache and passes
    vllm: float  # colocated vLLM, while it samples
    activations: float
    logits: float
    vision_update: float
    pixels: float
    feature_cache: float
    loading: float  # the weights on the host, before they are quantized or move to the device
    # The tensors on the device between steps, and at the peak of each phase.
    resident: float
    sampling_peak: float
    update_peak: float
    decoded_replies: int  # how many replies the built-in sampler decodes together
    on_accelerator: bool

    @property
    def peak(self) -> float:
        """The figure that the metric memory/device_peak_gb measures, plus the memory of colocated vLLM."""
        return max(self.sampling_peak, self.update_peak)

    @property
    def device(self) -> float:
        return _RUNTIME_DEVICE + self.peak if self.on_accelerator else 0.0

    @property
    def host(self) -> float:
        host = _RUNTIME_HOST + self.pixels + self.feature_cache
        if self.on_accelerator:
            return host + max(self.loading, self.offloaded)
        return host + max(self.loading, self.peak + self.offloaded)

    def in_gb(self) -> dict[str, float]:
        sizes = {"device": self.device, "host": self.host, "peak": self.peak, **vars(self)}
        del sizes["decoded_replies"], sizes["on_accelerator"]
        return {f"{name}_gb": round(size / GB, 3) for name, size in sizes.items()}


@dataclass(frozen=True)
class _Update:
    peak: float  # including the gradients
    activations: float
    logits: float
    vision: float


@dataclass(frozen=True)
class MemoryEstimator:
    model: ModelShape
    row: RowShape
    num_rows: int
    plan: EnginePlan
    ranks: int
    teacher: ModelShape | None = None

    def on_ranks(self, ranks: int, settings: Settings) -> Self:
        """An estimator for the same run on a different number of ranks."""
        return replace(self, ranks=ranks, plan=plan_engine(settings, ranks, lambda _: None))

    def fits(self, settings: Settings, hardware: Hardware) -> bool:
        """Whether the run fits in the device's memory. On the CPU, that is this rank's share of host memory."""
        estimate = self.estimate(settings, hardware)
        if hardware.device_gb is None:
            return estimate.host <= self.host_share(settings)
        return estimate.device <= hardware.device_limit

    def host_share(self, settings: Settings) -> float:
        return host_memory_bytes() / min(self.ranks, settings.nproc_per_node)

    def plan_for(self, settings: Settings) -> EnginePlan:
        return self.plan if self.plan.zero else plan_engine(settings, self.ranks, lambda _: None)

    def workload(self, settings: Settings) -> Workload:
        return Workload.of(settings, self.model, self.row, self.ranks)

    def estimate(self, settings: Settings, hardware: Hardware) -> MemoryEstimate:
        model, row, work = self.model, self.row, self.workload(settings)
        trained, total, layers = model.trained(settings), model.parts.total(), model.layer_sizes
        in_4_bits = model.quantizable if settings.load_in_4bit else []
        largest = model.largest_gathered(self.plan_for(settings).expert_parallel_size)
        sizes = Sizes(total, trained.total(), total - sum(layers), largest, sum(in_4_bits))
        sizes = replace(sizes, teacher=self.teacher.parts.total() if self.teacher else 0)
        state = model_memory(sizes, settings, self.plan_for(settings), self.ranks, hardware.bf16)
        resident = state.weights + state.reference + state.optimizer - state.gradients - state.offloaded
        trains_vision = trained["tower"] + trained["projector"] > 0
        # A rank holds the features and the pixels of its complete team.
        row_features = work.team * work.shares_media * row.image_tokens * model.features_per_token * hardware.width
        # Both phases hold the step's image features, and one 4-bit layer at a time in the model's precision.
        base = resident + work.prompts * row_features + max(in_4_bits, default=0) * hardware.width

        # Decoding uses a copy of the LoRA adapter, which is padded to join the matrices of several layers.
        before_sampling = base + state.gathered + settings.use_peft * 2 * trained.total() * hardware.width
        replies, sampling = self._builtin_sampler(settings, hardware, work, resident + state.gathered)
        vllm = self.vllm_memory(settings, hardware)

        update = self._update(settings, hardware, work, state.gradients)
        reference_features = work.prompts * row_features * bool(trains_vision and settings.beta)
        update_peak = base + reference_features + state.in_flight + update.peak
        keeps_features = not trains_vision or settings.beta > 0
        return MemoryEstimate(
            **vars(state),
            sampling=sampling,
            vllm=vllm,
            activations=update.activations,
            logits=update.logits,
            vision_update=update.vision,
            pixels=(1 + work.team + settings.max_staleness) * row.pixel_bytes * work.prompts,
            feature_cache=keeps_features * min(settings.vision_cache_mb << 20, self.num_rows * row_features),
            loading=total * hardware.width if in_4_bits else state.weights + state.reference,
            resident=resident,
            sampling_peak=before_sampling + sampling if replies else resident + vllm,
            update_peak=update_peak + (0 if settings.vllm_enable_sleep_mode else vllm),
            decoded_replies=replies,
            on_accelerator=hardware.device_gb is not None,
        )

    def _update(self, settings: Settings, hardware: Hardware, work: Workload, gradients: float) -> _Update:
        model, width, trained = self.model, hardware.width, self.model.trained(settings)
        kept, backward = update_memory(model, work, settings, width)
        if work.shares_media:
            rows = rows_per_vision_pass(self.row, work.prompts, hardware.device)
            trained_rows = min(
                rows, patches_like_tokens(model.family, work.batch_tokens // work.team) // max(1, self.row.patches)
            )
            vision = max(
                tower_memory(model, self.row, rows, settings, width),
                tower_memory(model, self.row, max(1, trained_rows), settings, width, trained["tower"] > 0),
            )
        else:
            vision = 0.0
            kept += tower_memory(model, self.row, work.batch_replies, settings, width, trained["tower"] > 0)
        logits = logits_memory(model, work, settings, width)
        # Each chunk of logits makes a gradient of the head, which autograd adds to those of the earlier chunks.
        is_sharded = self.plan_for(settings).is_sharded
        head = (trained["language"] > 0 and not settings.use_peft) * model.vocabulary * model.hidden * width
        start = kept + max(logits + 2 * head, backward + head * model.is_tied)
        if work.batches <= settings.updates_per_pass and not is_sharded:
            # In an update of a single pass, the gradients appear only while the activations are freed.
            peak = max(start, gradients + max(vision, head, backward * settings.gradient_checkpointing))
        else:
            peak = gradients + max(start, vision)
        if not is_sharded:
            is_compensated = hardware.bf16 and settings.optim == "adamw_bf16"
            peak = max(peak, gradients + optimizer_step_memory(model, settings, is_compensated))
        return _Update(peak, kept + backward, logits, vision)

    def _builtin_sampler(
        self, settings: Settings, hardware: Hardware, work: Workload, held: float
    ) -> tuple[int, float]:
        """The number of replies that are decoded together, and their memory. `held` is taken when it starts."""
        # On the CPU, use_vllm falls back to the built-in sampler.
        if wanted_sampler(settings) != "builtin" and (hardware.device_gb or settings.rollout):
            return 0, 0.0
        free = None if hardware.device_gb is None else hardware.device_gb * GB - _RUNTIME_DEVICE - held
        sampler = SamplerMemory(self.model, self.row, work, settings, hardware.width, hardware.device)
        replies = sampler.replies(free)
        return replies, sampler.memory(replies)

    def vllm_weights(self, settings: Settings, hardware: Hardware) -> float:
        """Colocated vLLM's own copy of the weights, per GPU."""
        is_fp32 = settings.vllm_dtype == "float32" or (settings.vllm_dtype == "auto" and not hardware.bf16)
        parallel = math.gcd(settings.vllm_tensor_parallel_size, self.ranks)
        return self.model.parts.total() * (4 if is_fp32 else 2) / parallel

    def vllm_memory(self, settings: Settings, hardware: Hardware) -> float:
        if wanted_sampler(settings) != "vllm" or hardware.device_gb is None:
            return 0.0
        weights = self.vllm_weights(settings, hardware)
        with suppress(InputError):  # the share cannot hold the weights, which `memory_findings` reports
            config = ColocatedVllmConfig.of(settings)
            return GB * hardware.device_gb * memory_share(config, weights / GB, hardware.device_gb, lambda _: None)
        return weights
