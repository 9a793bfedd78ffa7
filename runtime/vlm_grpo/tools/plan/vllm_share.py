"""Colocated vLLM's share of a GPU, and whether vLLM would be faster than the built-in sampler."""

import math
from dataclasses import replace
from typing import Any

from vlm_grpo.config.components import ColocatedVllmConfig
from vlm_grpo.config.schema import Settings
from vlm_grpo.config.vllm_settings import wanted_sampler
from vlm_grpo.core.findings import Finding, InputError
from vlm_grpo.generation.vllm.colocated import memory_share
from vlm_grpo.tools.plan.cost import VLLM_WORKSPACE, sampling_seconds, vllm_cache
from vlm_grpo.training.memory.estimate import GB, Hardware, MemoryEstimator

# The time model is rough, and vLLM must be installed. So vLLM is chosen only if it is this many times faster.
VLLM_MARGIN = 1.3


def vllm_share(estimator: MemoryEstimator, settings: Settings, hardware: Hardware) -> float | None:
    """The share that caches all replies of a step, or else all that the learner leaves free.

    None if that is less than vLLM needs to start.
    """
    assert hardware.device_gb
    settings, device = settings.with_values(rollout="vllm"), hardware.device_gb * GB
    estimate, work = estimator.estimate(settings, hardware), estimator.workload(settings)
    weights = estimator.vllm_weights(settings, hardware)
    raised = replace(ColocatedVllmConfig.of(settings), vllm_gpu_memory_utilization=0, memory_share_is_default=True)
    try:
        least = memory_share(raised, weights / GB, hardware.device_gb, lambda _: None)
    except InputError:
        return None
    taken = estimate.resident if settings.vllm_enable_sleep_mode else estimate.update_peak - estimate.vllm
    free = math.floor(100 * (hardware.tensor_limit - taken) / device) / 100
    cache = work.replies * vllm_cache(estimator.model, work, work.reply)
    enough = math.ceil(100 * (weights + VLLM_WORKSPACE + cache) / device) / 100
    return min(free, max(least, enough)) if free >= least else None


def vllm_advice(estimator: MemoryEstimator, settings: Settings, hardware: Hardware) -> list[Finding]:
    if (
        not hardware.device_gb
        or settings.rollout
        or wanted_sampler(settings) != "builtin"
        or settings.load_in_4bit
    ):
        return []
    if (share := vllm_share(estimator, settings, hardware)) is None:
        return []
    values: dict[str, Any] = {"use_vllm": True, "vllm_gpu_memory_utilization": share}
    builtin, vllm = (
        sampling_seconds(estimator, one, hardware, estimator.estimate(one, hardware))
        for one in (settings, settings.with_values(**values))
    )
    if builtin < VLLM_MARGIN * vllm:
        return []
    work = estimator.workload(settings)
    message = (
        f"Each rank samples {work.replies:,} replies of up to {work.reply:,} tokens per step. By a rough "
        "estimate, vLLM would be faster than the built-in sampler, unless the replies are far shorter than that."
    )
    fix = f"Pass --use_vllm --vllm_gpu_memory_utilization {share}. To hide this note, pass --rollout builtin."
    return [Finding("note", "vllm-faster", message, fix)]
