"""An estimate of peak memory, from the model's shapes and the longest row. No weights are loaded."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.components import AdapterConfig
from vlm_grpo.config.engine_plan import EnginePlan, plan_engine
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.findings import Finding
from vlm_grpo.distributed.fsdp import layers_of
from vlm_grpo.models.device import Placement, device_memory_gb
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.lora import lora_targets
from vlm_grpo.tools.diagnostics.environment import host_memory_bytes

_GB = 1e9
_RUNTIME_HOST = 1.0 * _GB  # the interpreter, torch and transformers
_RUNTIME_DEVICE = 1.0 * _GB  # the driver's context and the kernels' workspaces
_HEADROOM = 0.9  # the usable share of a device's memory; the rest is lost to fragmentation


@dataclass(frozen=True)
class MemoryEstimate:
    """Memory of one rank, in bytes.

    Sampling, the language model's update (`activations` and `logits`) and `vision_update` never hold their memory
    at the same time.
    """

    weights: float
    reference: float
    optimizer: float
    gathered: float
    in_flight: float
    offloaded: float
    sampling: float
    activations: float
    logits: float
    vision_update: float
    pixels: float
    feature_cache: float

    @property
    def model_side(self) -> float:
        updating = self.in_flight + max(self.activations + self.logits, self.vision_update)
        return self.weights + self.reference + self.optimizer + max(self.gathered + self.sampling, updating)

    def totals(self, on_accelerator: bool) -> tuple[float, float]:
        """Returns (accelerator bytes, host bytes). Weights are loaded on the host before they move to a device."""
        host = _RUNTIME_HOST + self.pixels + self.feature_cache
        if on_accelerator:
            device = _RUNTIME_DEVICE + self.model_side - self.offloaded
            return device, host + max(self.weights + self.reference, self.offloaded)
        return 0.0, host + self.model_side


class MemoryEstimator:
    def __init__(self, family: ModelFamily, worst: Prompt, num_rows: int, plan: EnginePlan, ranks: int) -> None:
        self._family, self._worst, self._num_rows, self.plan, self.ranks = family, worst, num_rows, plan, ranks
        with torch.device("meta"):
            self._model = family.auto_class.from_config(family.config)
        self._sizes: Counter[str] = Counter()
        for name, weight in self._model.named_parameters():
            self._sizes[family.part_of(name)] += weight.numel()
        self._layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(self._model)]

    def on_ranks(self, ranks: int, settings: Settings) -> "MemoryEstimator":
        """An estimator for the same run on a different number of ranks."""
        other = copy.copy(self)
        other.ranks, other.plan = ranks, plan_engine(settings, ranks, lambda _: None)
        return other

    def fits(self, settings: Settings, placement: Placement) -> bool:
        """Whether the run fits in the device's memory. On the CPU, that is this rank's share of host memory."""
        device_gb = device_memory_gb(placement.device)
        device, host = self.estimate(settings, placement.dtype == torch.bfloat16).totals(device_gb is not None)
        return host <= self.host_share(settings) if device_gb is None else device <= device_gb * _GB * _HEADROOM

    def host_share(self, settings: Settings) -> float:
        return host_memory_bytes() / min(self.ranks, settings.nproc_per_node)

    def estimate(self, settings: Settings, bf16: bool) -> MemoryEstimate:
        width = 2 if bf16 else 4
        text, family = self._family.config.get_text_config(), self._family
        trained = self._trainable(settings)
        total = self._sizes.total()
        sizes = Sizes(total, trained.total(), total - sum(self._layers), max(self._layers, default=0))
        plan = self.plan if self.plan.zero else plan_engine(settings, self.ranks, lambda _: None)
        prompts = math.ceil((settings.prompts_per_step or 1) / self.ranks)
        prompt, reply, group = len(self._worst), settings.max_completion_length, settings.num_generations
        if self._worst.example.env:  # an observation is assumed to be as long as the prompt
            longest = min(
                settings.max_episode_length or math.inf, getattr(text, "max_position_embeddings", math.inf)
            )
            reply = int(min(settings.effective_max_turns * (reply + prompt), longest)) - prompt
        completions = prompts * group
        batch = min(settings.per_device_train_batch_size or group, completions)
        shared = settings.share_prompt and not family.prompt_sharing_obstacle
        if settings.pack_max_length:
            cost = reply + (prompt / group if shared else prompt)
            batch = max(1, min(batch, int(settings.pack_max_length / cost)))
        batch = batch if shared else min(batch, group)
        prompts_in_batch = max(1, batch // group) if shared else batch
        tokens = prompts_in_batch * prompt + batch * reply
        layers, layer_configs = text.num_hidden_layers, list(text.per_layer_config)  # Gemma 4's layers differ
        keys = fmean(map(_key_width, layer_configs))
        # With a shared prompt, attention keeps a copy of the prompt's keys and values for each reply.
        per_layer = tokens * max(map(_activations_per_token, layer_configs)) + (
            2 * batch * prompt * keys if shared else 0
        )
        sampled = min(completions, max(group, settings.sampling_batch_size or 128)) if shared else group
        cached_tokens = (sampled // group if shared else sampled) * prompt + sampled * reply
        chunked = family.shares_media
        head_tokens = min(settings.logprob_chunk_size, batch * reply) if chunked else batch * reply
        pixels = sum(
            t.nbytes for name, t in self._worst.inputs.items() if "pixel" in name and isinstance(t, Tensor)
        )
        image_tokens = sum(int((self._worst.token_ids == token).sum()) for token in family.placeholder_ids())
        trains_vision = trained["tower"] + trained["projector"] > 0
        vision = self._vision_activations(settings, trained["tower"] > 0) * width
        shares_media = settings.share_prompt and family.shares_media
        keeps_features = shares_media and (not trains_vision or settings.beta > 0)
        return MemoryEstimate(
            **vars(model_memory(sizes, settings, plan, self.ranks, bf16)),
            sampling=cached_tokens * layers * keys * (4 + width) + sampled * text.vocab_size * 16,
            activations=width * _activations_of_all_layers(per_layer, tokens * text.hidden_size, layers, settings)
            + (0 if shares_media else batch * vision),
            logits=head_tokens * text.vocab_size * 16,  # fp32 logits and log-probs, and a gradient of each
            vision_update=vision if shares_media else 0,
            pixels=2 * pixels * prompts,
            feature_cache=keeps_features
            * min(settings.vision_cache_mb << 20, self._num_rows * image_tokens * text.hidden_size * width),
        )

    def _trainable(self, settings: Settings) -> Counter[str]:
        if not settings.use_peft:
            return Counter({part: size for part, size in self._sizes.items() if part not in settings.frozen_parts})
        sizes: Counter[str] = Counter()
        for name in lora_targets(self._model, self._family, AdapterConfig.of(settings)):
            sizes[self._family.part_of(name)] += settings.lora_r * sum(
                self._model.get_submodule(name).weight.shape
            )
        return sizes

    def _vision_activations(self, settings: Settings, tower_trains: bool) -> float:
        vision, pixels = getattr(self._family.config, "vision_config", None), self._worst.inputs
        values = sum(
            t.numel() for name, t in pixels.items() if name.startswith("pixel_values") and isinstance(t, Tensor)
        )
        if not vision or not values:
            return 0.0
        side = getattr(vision, "patch_size", 14)
        patch = 3 * (math.prod(side) if isinstance(side, (list, tuple)) else side**2)
        patches = values / patch / getattr(vision, "temporal_patch_size", 1)
        per_layer = patches * _activations_per_token(vision)
        layers = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 24)
        return (
            _activations_of_all_layers(per_layer, patches * _hidden_size(vision), layers, settings)
            if tower_trains
            else per_layer
        )


def estimate_memory(
    estimator: MemoryEstimator, settings: Settings, device_gb: float | None, bf16: bool
) -> tuple[dict[str, float], list[Finding]]:
    """`device_gb` is the accelerator's memory, or None for a run on the CPU."""
    estimate = estimator.estimate(settings, bf16)
    device, host = estimate.totals(device_gb is not None)
    report = {"device_gb": device, "host_gb": host, **{f"{k}_gb": v for k, v in vars(estimate).items()}}
    findings = []
    host_share = estimator.host_share(settings)
    limits = (("accelerator", device, (device_gb or 0) * _GB * _HEADROOM), ("host", host, host_share))
    for side, (name, needed, limit) in enumerate(limits):
        if needed > limit:
            who = "The run" if estimator.ranks == 1 else "Each rank"
            message = (
                f"{who} may need {needed / _GB:.1f} GB of {name} memory, but only {limit / _GB:.1f} GB can be "
                "used."
            )
            fix = _suggest_fix(estimator, settings, bf16, device_gb is not None, side, limit)
            findings.append(Finding("warning", "memory-forecast", message, fix))
    return {name: round(size / _GB, 3) for name, size in report.items()}, findings


def _suggest_fix(
    estimator: MemoryEstimator, settings: Settings, bf16: bool, on_accelerator: bool, side: int, limit: float
) -> str:
    """Tries first the settings that do not change the update. A setting is suggested only if it saves memory."""

    def need(candidate: Settings) -> float:
        return estimator.estimate(candidate, bf16).totals(on_accelerator)[side]

    on_vllm = settings.with_values(rollout="vllm_server")
    if need(on_vllm) <= limit < need(settings):
        return (
            "The built-in sampler gathers the complete model. Sample with vLLM instead (--rollout vllm_server), "
            f"which lowers the estimate to {need(on_vllm) / _GB:.1f} GB."
        )
    candidates: dict[str, Any] = {
        "engine": "fsdp",
        "gradient_checkpointing": True,
        "vision_cache_mb": 0,
        "logprob_chunk_size": 128,
        "sampling_batch_size": settings.num_generations,
        "per_device_train_batch_size": 1,
        "fsdp_cpu_offload": True,
        "rollout": "vllm_server",
        "freeze_vision_modules": True,
        "use_peft": True,
    }
    flags = []
    for name, value in candidates.items():
        changed = settings.with_values(**{name: value})
        if need(changed) < 0.99 * need(settings):
            settings = changed
            flags.append(f"--{name} {str(value).lower()}")
        if need(settings) <= limit:
            return f"Pass {' '.join(flags)}, which lowers the estimate to {need(settings) / _GB:.1f} GB."
    tried = f"Even with {' '.join(flags)}, the estimate is {need(settings) / _GB:.1f} GB. " if flags else ""
    return f"{tried}Lower --max_pixels or --max_completion_length, or use a smaller model."


def _hidden_size(config: Any) -> int:
    return getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 1024)


def _key_width(layer: Any) -> int:
    heads = layer.num_attention_heads
    head_width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * head_width


def _activations_per_token(config: Any) -> int:
    """Values per token that autograd keeps in one layer: norm and attention inputs, and the MLP's tensors."""
    hidden = _hidden_size(config)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    expert = (getattr(config, "moe_intermediate_size", None) or 0) * chosen
    return 10 * hidden + 4 * (expert or getattr(config, "intermediate_size", None) or 4 * hidden)


def _activations_of_all_layers(per_layer: float, layer_input: float, layers: int, settings: Settings) -> float:
    return layers * layer_input + 2 * per_layer if settings.gradient_checkpointing else (layers + 1) * per_layer


# What each rank holds of the weights and the training state, in bytes.


@dataclass(frozen=True)
class Sizes:
    """Numbers of parameters."""

    model: int
    trained: int
    outside_layers: int  # embeddings, head and projector, which stay gathered during a pass
    largest_layer: int


@dataclass(frozen=True)
class ModelMemory:
    weights: float
    reference: float
    optimizer: float  # gradients, master weights and moments
    gathered: float = 0.0  # weights gathered for the built-in sampler, minus the memory that is free at that time
    in_flight: float = 0.0  # gathered layers and their gradients, during an update
    offloaded: float = 0.0  # the part of `weights`, `reference` and `optimizer` that is in host memory


def model_memory(sizes: Sizes, settings: Settings, plan: EnginePlan, ranks: int, bf16: bool) -> ModelMemory:
    width, trained = 2.0 if bf16 else 4.0, float(sizes.trained)
    full = 0 if settings.use_peft else trained
    is_compensated = bf16 and settings.optim == "adamw_bf16"
    weights = sizes.model * width + (trained - full) * 4
    if not plan.is_sharded:
        optimizer = trained * 12 + (full * (-2 if is_compensated else 4) if bf16 else 0)
        reference = full * width if settings.beta else 0
        return ModelMemory(weights, reference, optimizer, offloaded=settings.offload_optimizer * trained * 8)
    zero = plan.zero
    shards = ranks if zero else min(ranks, settings.fsdp_size or ranks)
    reference = sizes.model * width / shards if settings.beta and full else 0
    gathers = wanted_sampler(settings) == "builtin" and settings.ds3_gather_for_generation and plan.name != "zero2"
    gathered = gathers * weights
    # An unsharded gradient is copied to fp32 for the sum over ranks.
    in_flight = (sizes.outside_layers + 2 * sizes.largest_layer) * (width + (width + 4) * bool(full))
    if zero:
        # 20 bytes per trained parameter: a separate master weight, two moments, the gradient, and the flat copy of
        # the gradient that the optimizer step uses.
        optimizer, weights = trained * 20 / shards, weights / (shards if zero.stage == 3 else 1)
        offloaded = zero.offloads_optimizer * optimizer + zero.offloads_weights * (weights + reference)
        freed = 0 if zero.offloads_optimizer else trained * 4 / shards
        return ModelMemory(weights, reference, optimizer, max(0, gathered - freed), in_flight, offloaded)
    gradients = trained * (2 if is_compensated else 4) / shards
    weights = (weights + (0 if is_compensated else full * (4 - width))) / shards  # shards are master weights
    optimizer = gradients + trained * 8 / shards
    in_flight += 0 if settings.fsdp_full_shard else sizes.model * width
    offloaded = settings.offload_optimizer * (optimizer - gradients) + settings.fsdp_reference_offload * reference
    if settings.fsdp_cpu_offload:
        return ModelMemory(weights, reference, optimizer, gathered, in_flight, weights + reference + optimizer)
    return ModelMemory(weights, reference, optimizer, max(0, gathered - gradients), in_flight, offloaded)
