"""A colocated engine's share of the GPU."""

import math
from collections.abc import Callable

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, InputError

LOWER_SHARE = "Lower --vllm_gpu_memory_utilization, or make the learner smaller with --use_peft or sharding."
_RAISE_SHARE = "Raise --vllm_gpu_memory_utilization or --vllm_tensor_parallel_size, or lower --vllm_max_model_len."
_LARGEST_SHARE = 0.9
# Beside the weights: activations, CUDA graphs and a KV cache of a useful size. An estimate, not measured.
_LEAST_ROOM_GB, _ROOM_A_WEIGHT = 4.0, 0.25


def memory_share(
    settings: Settings, weights_gb: float, device_gb: float | None, report: Callable[[Finding], None]
) -> float:
    """The setting. Left at its default, it grows until it holds the weights. `weights_gb` is one GPU's part."""
    share = settings.vllm_gpu_memory_utilization
    if device_gb is None:
        return share
    needed = math.ceil(100 * (weights_gb + max(_LEAST_ROOM_GB, _ROOM_A_WEIGHT * weights_gb)) / device_gb) / 100
    if needed > share and not settings.changed("vllm_gpu_memory_utilization"):
        share = min(needed, _LARGEST_SHARE)
        message = f"vLLM gets {share:.0%} of the GPU, not the default, to hold {weights_gb:.1f} GB of weights."
        report(Finding("note", "vllm-memory-raised", message, "Set --vllm_gpu_memory_utilization to choose."))
    if weights_gb >= share * device_gb:
        message = f"vLLM's weights take {weights_gb:.1f} GB a GPU, and its share is {share * device_gb:.1f} GB."
        fix = "Raise --vllm_tensor_parallel_size, or use --rollout vllm_server."
        if needed <= _LARGEST_SHARE:
            fix = f"Set --vllm_gpu_memory_utilization {needed}, or raise --vllm_tensor_parallel_size."
        raise InputError("vllm-start-failed", message, fix)
    return share


def start_up_fix(error: Exception) -> str:
    """vLLM fails both when its share is too small for it, and when the GPU has less free than that share."""
    text = str(error).lower()
    if any(words in text for words in ("kv cache", "cache blocks", "auto-fit", "increase gpu memory")):
        return _RAISE_SHARE
    return LOWER_SHARE if "memory" in text else "Check the vllm_* settings, or use --rollout builtin."
