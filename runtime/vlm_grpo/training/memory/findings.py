"""Warnings that a run may not fit in memory, with settings that would make it fit."""

import math
from collections.abc import Callable
from typing import Any

from vlm_grpo.config.components import ColocatedVllmConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.generation.vllm.colocated import memory_share
from vlm_grpo.models.experts import expert_parallel_sizes
from vlm_grpo.models.sequence_parallel import sequence_parallel_sizes
from vlm_grpo.resolver.parallelism import check_parallelism
from vlm_grpo.training.memory.estimate import GB, Hardware, MemoryEstimate, MemoryEstimator


def describe_estimate(memory: dict[str, float]) -> str:
    """`memory` is the result of `MemoryEstimate.in_gb`."""
    device = f"{memory['device_gb']:.1f} GB on the accelerator, " if memory["device_gb"] else ""
    return f"Memory estimate: {device}{memory['host_gb']:.1f} GB on the host"


def memory_findings(estimator: MemoryEstimator, settings: Settings, hardware: Hardware) -> list[Finding]:
    estimate = estimator.estimate(settings, hardware)
    limits: list[tuple[str, Callable[[MemoryEstimate], float], float]] = [
        ("accelerator", lambda one: one.device, hardware.device_limit)
    ]
    if hardware.is_this_machine:
        limits.append(("host", lambda one: one.host, estimator.host_share(settings)))
    findings = _vllm_share_findings(estimator, settings, hardware) if estimate.vllm else []
    for name, size_of, limit in limits:
        if (needed := size_of(estimate)) > limit:
            who = "The run" if estimator.ranks == 1 else "Each rank"
            message = (
                f"{who} may need {needed / GB:.1f} GB of {name} memory, but only {limit / GB:.1f} GB can be used."
            )
            fix = _suggest_fix(estimator, settings, hardware, size_of, limit)
            findings.append(Finding("warning", "memory-forecast", message, fix))
    return findings


def _vllm_share_findings(estimator: MemoryEstimator, settings: Settings, hardware: Hardware) -> list[Finding]:
    weights_gb = estimator.vllm_weights(settings, hardware) / GB
    try:
        memory_share(ColocatedVllmConfig.of(settings), weights_gb, hardware.device_gb, lambda _: None)
    except InputError as error:
        return [Finding("warning", "memory-forecast", one.message, one.fix) for one in error.findings]
    return []


def _largest(sizes: list[int], settings: Settings, ranks: int) -> int:
    """The largest size that stays within a node."""
    return max(
        size for size in sizes if math.gcd(ranks, settings.nproc_per_node, settings.fsdp_size or 0) % size == 0
    )


def _suggest_fix(
    estimator: MemoryEstimator,
    settings: Settings,
    hardware: Hardware,
    size_of: Callable[[MemoryEstimate], float],
    limit: float,
) -> str:
    """Tries first the settings that do not change the update. A setting is suggested only if it saves memory."""

    def need(candidate: Settings) -> float:
        return size_of(estimator.estimate(candidate, hardware))

    def saves(candidate: Settings) -> bool:
        """A setting that lowers only one phase counts too, because a later setting may lower the other."""
        before, after = (estimator.estimate(one, hardware) for one in (settings, candidate))
        excess, left = size_of(before) - limit, size_of(after) - limit
        phases = ((before.update_peak, after.update_peak), (before.sampling_peak, after.sampling_peak))
        lowers_phase = any(before.peak - old < excess and new < 0.99 * old for old, new in phases)
        return left <= 0 or size_of(after) < 0.99 * size_of(before) or (lowers_phase and left <= excess)

    estimate = estimator.estimate(settings, hardware)
    on_servers = need(settings.with_values(rollout="vllm_server"))
    if estimate.gathered and on_servers <= limit:
        return (
            "The built-in sampler gathers the complete model. Sample with vLLM instead (--rollout vllm_server), "
            f"which lowers the estimate to {on_servers / GB:.1f} GB."
        )
    candidates: dict[str, Any] = {
        "engine": "fsdp",
        "gradient_checkpointing": True,
        "vision_cache_mb": 0,
        "logprob_chunk_size": 128,
        "sampling_batch_size": settings.num_generations,
        "per_device_train_batch_size": 1,
        "offload_optimizer": True,
        "expert_parallel_size": _largest(expert_parallel_sizes(estimator.model.family), settings, estimator.ranks),
        "sequence_parallel_size": _largest(
            sequence_parallel_sizes(estimator.model.family), settings, estimator.ranks
        ),
        "rollout": "builtin" if estimate.vllm else "vllm_server",
        "freeze_vision_modules": True,
        "use_peft": True,
        "load_in_4bit": True,
    }
    flags = []
    for name, value in candidates.items():
        changed = settings.with_values(**{name: value})
        is_refused = changed.load_in_4bit and (
            changed.engine == "fsdp" or changed.deepspeed or not changed.use_peft
        )
        if not (is_refused or any(check_parallelism(changed))) and saves(changed):
            settings = changed
            flags.append(f"--{name} {str(value).lower()}")
        if need(settings) <= limit:
            plan = " `vlm-grpo plan` finds the fastest settings that fit." if hardware.device_gb else ""
            return f"Pass {' '.join(flags)}, which lowers the estimate to {need(settings) / GB:.1f} GB.{plan}"
    tried = f"Even with {' '.join(flags)}, the estimate is {need(settings) / GB:.1f} GB. " if flags else ""
    return f"{tried}Lower --max_pixels or --max_completion_length, or use a smaller model."
