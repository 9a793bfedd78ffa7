"""The peak memory of one rank, from the model's shapes and the longest row."""

import bisect
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

import torch

from vlm_grpo.config.components import ColocatedVllmConfig
from vlm_grpo.config.engine_plan import EnginePlan, plan_engine
from vlm_grpo.config.fields import CPU_SAMPLING_BATCH_SIZE
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.findings import InputError
from vlm_grpo.core.host import host_memory_bytes
from vlm_grpo.generation.vllm.colocated import memory_share
from vlm_grpo.models.device import Placement, device_memory_gb
from vlm_grpo.training.memory.passes import logits_memory, sampling_memory, tower_memory, update_memory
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
        """Weights are loaded on the host before they move to a device."""
        host = _RUNTIME_HOST + self.pixels + self.feature_cache
        if self.on_accelerator:
            return host + max(self.weights + self.reference, self.offloaded)
        return host + self.peak + self.offloaded

    def in_gb(self) -> dict[str, float]:
        sizes = {"device": self.device, "host": self.host, "peak": self.peak, **vars(self)}
        del sizes["decoded_replies"], sizes["on_accelerator"]
        return {f"{name}_gb": round(size / GB, 3) for name, size in sizes.items()}


@dataclass(frozen=True)
class MemoryEstimator:
    model: ModelShape
    row: RowShape
    num_rows: int
    plan: EnginePlan
    ranks: int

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
        model, row, work, width = self.model, self.row, self.workload(settings), 2 if hardware.bf16 else 4
        trained, total, plan = model.trained(settings), model.parts.total(), self.plan_for(settings)
        layers, quantised = model.layer_sizes, sum(model.linear_sizes) * settings.load_in_4bit
        sizes = Sizes(total, trained.total(), total - sum(layers), max(layers, default=0), quantised)
        state = model_memory(sizes, settings, plan, self.ranks, hardware.bf16)
        resident = state.weights + state.reference + state.optimizer - state.gradients - state.offloaded
        trains_vision = trained["tower"] + trained["projector"] > 0
        row_features = work.shares_media * row.image_tokens * model.features_per_token * width
        features = work.prompts * row_features
        dequantised = max(model.linear_sizes, default=0) * width * settings.load_in_4bit

        frozen_tower = tower_memory(model, row, settings, width, trains=False)
        before_sampling = resident + state.gathered + features + dequantised
        replies, sampling = self._builtin_sampler(
            settings, hardware, work, hardware.tensor_limit - before_sampling
        )
        sampling = sampling and max(sampling, frozen_tower * (1 if work.shares_media else work.group))
        vllm = self.vllm_memory(settings, hardware)

        tower = tower_memory(model, row, settings, width, trains=trained["tower"] > 0)
        kept, backward = update_memory(model, work, settings, width)
        kept += 0 if work.shares_media else work.batch_replies * tower
        logits = logits_memory(model, work, settings, width)
        # The gradient of the head or of the embeddings, before it is added to the accumulated gradient.
        trains_head = not (settings.use_peft or plan.is_sharded) and trained["language"] > 0
        head_gradient = trains_head * model.vocabulary * model.hidden * width
        language = kept + max(backward + dequantised, logits + head_gradient, 2 * head_gradient)
        passes = max(language, tower)
        # In an update of a single pass, the gradients appear while the activations are freed.
        is_single_pass = work.batches <= settings.updates_per_pass and not plan.is_sharded
        if is_single_pass and not settings.gradient_checkpointing:
            passes = max(language + 2 * head_gradient - state.gradients, tower, head_gradient)
        update_peak = resident + state.gradients + state.in_flight + passes
        update_peak += features * (2 if trains_vision and settings.beta else 1)

        keeps_features = not trains_vision or settings.beta > 0
        return MemoryEstimate(
            **vars(state),
            sampling=sampling,
            vllm=vllm,
            activations=kept + backward,
            logits=logits,
            vision_update=tower * work.shares_media,
            pixels=2 * row.pixel_bytes * work.prompts,
            feature_cache=keeps_features * min(settings.vision_cache_mb << 20, self.num_rows * row_features),
            resident=resident,
            sampling_peak=before_sampling + sampling if sampling else resident + vllm,
            update_peak=update_peak + (0 if settings.vllm_enable_sleep_mode else vllm),
            decoded_replies=replies,
            on_accelerator=hardware.device_gb is not None,
        )

    def _builtin_sampler(
        self, settings: Settings, hardware: Hardware, work: Workload, free: float
    ) -> tuple[int, float]:
        """The number of replies that are decoded together, and their memory."""
        if wanted_sampler(settings) != "builtin" and (hardware.device_gb or settings.rollout):
            return 0, 0.0
        width = 2 if hardware.bf16 else 4

        def memory(groups: int) -> float:
            return sampling_memory(self.model, work, groups * work.group, width, 4)

        if settings.sampling_batch_size or hardware.device_gb is None:
            groups = (settings.sampling_batch_size or CPU_SAMPLING_BATCH_SIZE) // work.group
        else:
            groups = bisect.bisect_right(range(1, work.prompts + 1), free, key=memory)
        groups = max(1, min(groups, work.prompts))
        return groups * work.group, memory(groups)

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
