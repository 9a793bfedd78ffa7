"""Finds the fastest settings that fit. What the model learns is changed only if nothing else fits."""

import itertools
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.models.experts import expert_parallel_sizes
from vlm_grpo.models.sequence_parallel import sequence_parallel_sizes
from vlm_grpo.resolver.rules import check_settings
from vlm_grpo.tools.plan.cost import sampling_seconds, update_seconds
from vlm_grpo.tools.plan.vllm_share import VLLM_MARGIN, vllm_share
from vlm_grpo.training.memory.estimate import Hardware, MemoryEstimate, MemoryEstimator

Values = dict[str, Any]

_LORA_LEARNING_RATE = 1e-5
# In the order in which they are tried: from the smallest change in learning to the largest.
_LEARNING_CHANGES: tuple[Values, ...] = (
    {},
    {"optim": "adamw_bf16"},
    {"freeze_vision_modules": True},
    {"freeze_vision_modules": True, "optim": "adamw_bf16"},
    {"use_peft": True},
    {"use_peft": True, "load_in_4bit": True},
)
EFFECTS_ON_LEARNING = {
    "optim": "AdamW keeps no fp32 master weights, and keeps its first moment in bf16",
    "freeze_vision_modules": "the vision tower and the projector do not train",
    "use_peft": "a LoRA adapter trains instead of the model's weights",
    "load_in_4bit": "the frozen language model is rounded to 4 bits, which changes its replies",
    "learning_rate": "LoRA needs a higher learning rate than full training",
}


@dataclass(frozen=True)
class Candidate:
    settings: Settings
    estimate: MemoryEstimate
    fits: bool
    seconds: float


@dataclass(frozen=True)
class Search:
    estimator: MemoryEstimator
    hardware: Hardware
    fixed: Collection[str]  # the names of settings that must keep their values

    def best(self, settings: Settings) -> Candidate:
        """If no candidate fits, returns the one that needs the least memory."""
        tried = [self._candidate(settings)]
        for learning in self._learning_options(settings):
            for split in self._sequence_options(learning):
                found = [self._candidate(one) for one in self._speed_options(split) if _is_valid(one)]
                if fitting := [one for one in found if one.fits]:
                    return min(fitting, key=lambda one: one.seconds)
                tried += found
        return min(tried, key=lambda one: (round(one.estimate.peak, -8), one.seconds))

    def _candidate(self, settings: Settings) -> Candidate:
        estimator, hardware = self.estimator, self.hardware
        estimate = estimator.estimate(settings, hardware)
        fits = estimate.device <= hardware.device_limit
        if estimate.vllm:
            fits &= estimate.vllm > estimator.vllm_weights(settings, hardware)
        sampling = sampling_seconds(estimator, settings, hardware, estimate) * (
            VLLM_MARGIN if estimate.vllm else 1
        )
        return Candidate(settings, estimate, fits, sampling + update_seconds(estimator, settings, estimate))

    def _learning_options(self, settings: Settings) -> Iterator[Settings]:
        for change in _LEARNING_CHANGES:
            change = {name: value for name, value in change.items() if getattr(settings, name) != value}
            if change.keys() & set(self.fixed) or ("optim" in change and not self._can_skip_masters(settings)):
                continue
            if "freeze_vision_modules" in change and not self._can_freeze_vision(settings):
                continue
            if "load_in_4bit" in change and not self.estimator.model.quantizable:
                continue
            if "use_peft" in change and "learning_rate" not in self.fixed:
                change["learning_rate"] = max(settings.learning_rate, _LORA_LEARNING_RATE)
            yield settings.with_values(**change)

    def _sequence_options(self, settings: Settings) -> list[Settings]:
        """Splitting sequences is never faster, so each size is tried only if the smaller ones do not fit."""
        if "sequence_parallel_size" in self.fixed:
            return [settings]
        sizes = self._within_a_node(sequence_parallel_sizes(self.estimator.model.family), settings)
        return [settings.with_values(sequence_parallel_size=size) for size in sizes]

    def _within_a_node(self, sizes: list[int], settings: Settings) -> list[int]:
        """Both kinds of parallelism exchange tokens in every layer, which is too slow between nodes."""
        ranks = math.gcd(settings.nproc_per_node, settings.fsdp_size or 0)
        return [size for size in sizes if ranks % size == 0]

    def _can_freeze_vision(self, settings: Settings) -> bool:
        names = [name for name in ("freeze_vision_tower", "freeze_projector") if name in self.fixed]
        return not settings.freeze_language_model and all(getattr(settings, name) for name in names)

    def _can_skip_masters(self, settings: Settings) -> bool:
        return self.hardware.bf16 and not (settings.use_peft or settings.deepspeed)

    def _speed_options(self, settings: Settings) -> Iterator[Settings]:
        """The options of each setting are listed with the simplest first, because the first wins a tie."""
        group, prompts = settings.num_generations, self.estimator.workload(settings).prompts
        parts = sorted({math.ceil(group / count) for count in range(1, group + 1)}, reverse=True)
        chooses_engine = not (settings.deepspeed or settings.fsdp_cpu_offload)
        unsharded = None if settings.engine == "fsdp" else settings.engine
        divided = self._within_a_node(expert_parallel_sizes(self.estimator.model.family), settings)
        options: dict[str, list[Any]] = {
            "engine": [unsharded, "fsdp"][: 1 + (self.estimator.ranks > 1)] if chooses_engine else [],
            "expert_parallel_size": sorted({1, divided[-1]}),
            "gradient_checkpointing": [False, True],
            "offload_optimizer": [] if settings.deepspeed else [False, True],
            "logprob_chunk_size": [512, 128],
            "sampling_batch_size": [None, group],
            "per_device_train_batch_size": [*parts, *(group * count for count in (2, 4, 8) if count <= prompts)],
        }
        options = {name: values for name, values in options.items() if values and name not in self.fixed}
        for values in itertools.product(*options.values()):
            yield from self._sampler_options(settings.with_values(**dict(zip(options, values, strict=True))))

    def _sampler_options(self, settings: Settings) -> Iterator[Settings]:
        sampler = wanted_sampler(settings)
        is_fixed = settings.rollout is not None or "use_vllm" in self.fixed or sampler == "vllm_server"
        if is_fixed and sampler != "vllm":
            yield settings
            return
        builtin = settings.with_values(use_vllm=False)
        if not is_fixed:
            yield builtin
            if settings.load_in_4bit:  # vLLM would hold the weights in bf16
                return
            # use_vllm falls back to the built-in sampler. If that sampler does not fit, vLLM is required instead.
            fits = self.estimator.fits(builtin, self.hardware)
            settings = builtin.with_values(**{"use_vllm": True} if fits else {"rollout": "vllm"})
        for size in self._tensor_parallel_sizes(settings):
            option = settings.with_values(vllm_tensor_parallel_size=size)
            if "vllm_gpu_memory_utilization" in self.fixed:
                yield option
            elif share := vllm_share(self.estimator, option, self.hardware):
                yield option.with_values(vllm_gpu_memory_utilization=share)
            elif is_fixed:
                yield option

    def _tensor_parallel_sizes(self, settings: Settings) -> list[int]:
        if "vllm_tensor_parallel_size" in self.fixed:
            return [settings.vllm_tensor_parallel_size]
        common = math.gcd(settings.nproc_per_node, *(layer.heads for layer in self.estimator.model.layers))
        return [size for size in (1, 2, 4, 8) if common % size == 0]


def _is_valid(settings: Settings) -> bool:
    return not any(finding.level == "error" for finding in check_settings(settings))
