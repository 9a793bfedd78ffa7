"""A forecast of peak memory, from the model's shapes and the longest row. No weight is loaded."""

import copy
import math
from collections import Counter
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.config.schema import Settings
from vlm_grpo.diagnostics.environment import host_memory_bytes
from vlm_grpo.engines.choice import EnginePlan, plan_engine
from vlm_grpo.engines.fsdp import layers_of
from vlm_grpo.findings import Finding
from vlm_grpo.models.adapter import Adapter
from vlm_grpo.models.device import Placement, device_memory_gb
from vlm_grpo.models.encoding import Prompt
from vlm_grpo.models.lora import lora_targets
from vlm_grpo.preflight.sharding import Sizes, holdings

_GB = 1e9
_RUNTIME_HOST = 1.0 * _GB  # the interpreter, torch and transformers
_RUNTIME_DEVICE = 1.0 * _GB  # the driver's context and the kernels' workspaces
_HEADROOM = 0.9  # of a device, since fragmentation takes the rest


@dataclass(frozen=True)
class Forecast:
    """In bytes, for one rank. `sampling` and the two update entries are never held together."""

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
        """Accelerator, then host. Weights pass through the host on their way to a device."""
        host = _RUNTIME_HOST + self.pixels + self.feature_cache
        if on_accelerator:
            device = _RUNTIME_DEVICE + self.model_side - self.offloaded
            return device, host + max(self.weights + self.reference, self.offloaded)
        return 0.0, host + self.model_side


class Forecaster:
    def __init__(self, adapter: Adapter, worst: Prompt, num_rows: int, plan: EnginePlan, ranks: int) -> None:
        self._adapter, self._worst, self._num_rows, self.plan, self.ranks = adapter, worst, num_rows, plan, ranks
        with torch.device("meta"):
            self._model = adapter.auto_class.from_config(adapter.config)
        self._sizes: Counter[str] = Counter()
        for name, weight in self._model.named_parameters():
            self._sizes[adapter.part_of(name)] += weight.numel()
        self._layers = [sum(weight.numel() for weight in layer.parameters()) for layer in layers_of(self._model)]

    def on_ranks(self, ranks: int, settings: Settings) -> "Forecaster":
        """For the same run on another number of ranks."""
        other = copy.copy(self)
        other.ranks, other.plan = ranks, plan_engine(settings, ranks, lambda _: None)
        return other

    def fits(self, settings: Settings, placement: Placement) -> bool:
        """In the device's memory, which on the CPU is the host's."""
        device_gb = device_memory_gb(placement.device)
        device, host = self.forecast(settings, placement.dtype == torch.bfloat16).totals(device_gb is not None)
        return host <= self.host_share(settings) if device_gb is None else device <= device_gb * _GB * _HEADROOM

    def host_share(self, settings: Settings) -> float:
        return host_memory_bytes() / min(self.ranks, settings.nproc_per_node)

    def forecast(self, settings: Settings, bf16: bool) -> Forecast:
        width = 2 if bf16 else 4
        text, adapter = self._adapter.config.get_text_config(), self._adapter
        trained = self._trainable(settings)
        total = self._sizes.total()
        sizes = Sizes(total, trained.total(), total - sum(self._layers), max(self._layers, default=0))
        plan = self.plan if self.plan.zero else plan_engine(settings, self.ranks, lambda _: None)
        prompts = math.ceil((settings.prompts_per_step or 1) / self.ranks)
        prompt, reply, group = len(self._worst), settings.max_completion_length, settings.num_generations
        if self._worst.example.env:  # an observation is taken to be as long as the prompt
            longest = min(
                settings.max_episode_length or math.inf, getattr(text, "max_position_embeddings", math.inf)
            )
            reply = int(min(settings.most_turns * (reply + prompt), longest)) - prompt
        completions = prompts * group
        batch = min(settings.per_device_train_batch_size or group, completions)
        shared = settings.share_prompt and not adapter.prompt_sharing_obstacle
        if settings.pack_max_length:
            cost = reply + (prompt / group if shared else prompt)
            batch = max(1, min(batch, int(settings.pack_max_length / cost)))
        batch = batch if shared else min(batch, group)
        prompts_in_batch = max(1, batch // group) if shared else batch
        tokens = prompts_in_batch * prompt + batch * reply
        layers, layer_configs = text.num_hidden_layers, list(text.per_layer_config)  # Gemma 4's layers differ
        keys = fmean(map(_key_width, layer_configs))
        # Each completion's attention keeps a copy of its prompt's keys and values.
        a_layer = tokens * max(map(_kept_by_a_layer, layer_configs)) + (2 * batch * prompt * keys if shared else 0)
        sampled = min(completions, max(group, settings.sampling_batch_size)) if shared else group
        cached_tokens = (sampled // group if shared else sampled) * prompt + sampled * reply
        chunked = adapter.shares_media
        head_tokens = min(settings.logprob_chunk_size, batch * reply) if chunked else batch * reply
        pixels = sum(
            t.nbytes for name, t in self._worst.inputs.items() if "pixel" in name and isinstance(t, Tensor)
        )
        image_tokens = sum(int((self._worst.token_ids == token).sum()) for token in adapter.placeholder_ids())
        trains_vision = trained["tower"] + trained["projector"] > 0
        vision = self._vision_activations(settings, trained["tower"] > 0) * width
        shares_media = settings.share_prompt and adapter.shares_media
        keeps_features = shares_media and (not trains_vision or settings.beta > 0)
        return Forecast(
            **vars(holdings(sizes, settings, plan, self.ranks, bf16)),
            sampling=cached_tokens * layers * keys * (4 + width) + sampled * text.vocab_size * 16,
            activations=width * _over_layers(a_layer, tokens * text.hidden_size, layers, settings)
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
        for name in lora_targets(self._model, self._adapter, settings):
            sizes[self._adapter.part_of(name)] += settings.lora_r * sum(
                self._model.get_submodule(name).weight.shape
            )
        return sizes

    def _vision_activations(self, settings: Settings, tower_trains: bool) -> float:
        vision, pixels = getattr(self._adapter.config, "vision_config", None), self._worst.inputs
        values = sum(
            t.numel() for name, t in pixels.items() if name.startswith("pixel_values") and isinstance(t, Tensor)
        )
        if not vision or not values:
            return 0.0
        side = getattr(vision, "patch_size", 14)
        patch = 3 * (math.prod(side) if isinstance(side, (list, tuple)) else side**2)
        patches = values / patch / getattr(vision, "temporal_patch_size", 1)
        a_layer = patches * _kept_by_a_layer(vision)
        layers = getattr(vision, "depth", None) or getattr(vision, "num_hidden_layers", 24)
        return _over_layers(a_layer, patches * _hidden_size(vision), layers, settings) if tower_trains else a_layer


def forecast_memory(
    forecaster: Forecaster, settings: Settings, device_gb: float | None, bf16: bool
) -> tuple[dict[str, float], list[Finding]]:
    """`device_gb` is the accelerator's memory, or None for a run on the CPU."""
    forecast = forecaster.forecast(settings, bf16)
    device, host = forecast.totals(device_gb is not None)
    report = {"device_gb": device, "host_gb": host, **{f"{k}_gb": v for k, v in vars(forecast).items()}}
    findings = []
    host_share = forecaster.host_share(settings)
    limits = (("accelerator", device, (device_gb or 0) * _GB * _HEADROOM), ("host", host, host_share))
    for side, (name, needed, limit) in enumerate(limits):
        if needed > limit:
            who = "The run" if forecaster.ranks == 1 else "Each rank"
            message = (
                f"{who} may need {needed / _GB:.1f} GB of {name} memory, and {limit / _GB:.1f} GB can be used."
            )
            fix = _remedy(forecaster, settings, bf16, device_gb is not None, side, limit)
            findings.append(Finding("warning", "memory-forecast", message, fix))
    return {name: round(size / _GB, 3) for name, size in report.items()}, findings


def _remedy(
    forecaster: Forecaster, settings: Settings, bf16: bool, on_accelerator: bool, side: int, limit: float
) -> str:
    """Settings that keep the update come first. Each is named only if it helps."""

    def need(candidate: Settings) -> float:
        return forecaster.forecast(candidate, bf16).totals(on_accelerator)[side]

    on_vllm = settings.model_copy(update={"rollout": "vllm_server"})
    if need(on_vllm) <= limit < need(settings):
        return (
            f"Sampling gathers the whole model. With vLLM (--rollout vllm_server) {need(on_vllm) / _GB:.1f} GB do."
        )
    remedies: dict[str, Any] = {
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
    for name, value in remedies.items():
        changed = settings.model_copy(update={name: value})
        if need(changed) < 0.99 * need(settings):
            settings = changed
            flags.append(f"--{name} {str(value).lower()}")
        if need(settings) <= limit:
            return f"{' '.join(flags)} would need {need(settings) / _GB:.1f} GB."
    tried = f"Even {' '.join(flags)} needs {need(settings) / _GB:.1f} GB. " if flags else ""
    return f"{tried}Lower --max_pixels or --max_completion_length, or use a smaller model."


def _hidden_size(config: Any) -> int:
    return getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 1024)


def _key_width(layer: Any) -> int:
    heads = layer.num_attention_heads
    head_width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * head_width


def _kept_by_a_layer(config: Any) -> int:
    """Values a token that autograd keeps: the norms' and attention's inputs, and the MLP's inner tensors."""
    hidden = _hidden_size(config)
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 0
    expert = (getattr(config, "moe_intermediate_size", None) or 0) * chosen
    return 10 * hidden + 4 * (expert or getattr(config, "intermediate_size", None) or 4 * hidden)


def _over_layers(a_layer: float, its_input: float, layers: int, settings: Settings) -> float:
    return layers * its_input + 2 * a_layer if settings.gradient_checkpointing else (layers + 1) * a_layer
