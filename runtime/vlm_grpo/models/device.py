"""Where the model runs, and in which precision."""

import importlib
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.config.components import DeviceConfig
from vlm_grpo.core.findings import Finding, InputError, MissingDependency, RunError, describe
from vlm_grpo.models.varlen import Kernel
from vlm_grpo.models.varlen_kernels import choose_kernel, flash_attn_kernel, obstacle_to

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    attention: str | None
    varlen: Kernel | None = None


def choose_device(config: DeviceConfig) -> torch.device:
    """Returns this rank's device, and makes it the current device."""
    wanted = "cpu" if config.use_cpu else config.accelerator
    if wanted == "npu":
        importlib.import_module("torch_npu")  # registers the device and HCCL with torch
    found = None if wanted == "cpu" else torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU lacks kernels that the trainer uses.
    kind = found.type if found and found.type != "mps" else "cpu"
    if wanted not in (None, kind):
        fix = "Run `vlm-grpo env` to see which devices torch can use."
        raise MissingDependency("device-missing", f"torch finds no {wanted} device here.", fix)
    if kind == "cpu":
        return torch.device("cpu")
    count, index = torch.accelerator.device_count(), torch.accelerator.current_device_index()
    if "LOCAL_RANK" in os.environ:
        # A scheduler may make only one device visible to each rank. torchrun never does that.
        has_own = count == 1 and "TORCHELASTIC_RUN_ID" not in os.environ
        index = 0 if has_own else int(os.environ["LOCAL_RANK"])
    if index >= count:
        message = f"This node has {count} {kind} devices, and none is left for local rank {index}."
        raise InputError("device-missing", message, f"Start {count} ranks per node.")
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def use_in_this_thread(device: torch.device) -> None:
    """Every new thread starts on device 0."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def choose_placement(config: DeviceConfig, report: Callable[[Finding], None]) -> Placement:
    device = choose_device(config)
    if device.type == "cuda":
        _prepare_cuda(config)
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if config.bf16 and not has_bf16:
        raise InputError(
            "setting-unsupported", "This GPU does not support bfloat16.", "Remove --bf16 to train in fp32."
        )
    wanted = device.type != "cpu" or (config.optim == "adamw_bf16" and not config.use_peft)
    bf16 = wanted and has_bf16 if config.bf16 is None else config.bf16
    has_kernels = device.type == "cuda" and bf16
    attention = config.attn_implementation
    if attention == "flash_attention_2" and (
        obstacle := obstacle_to(flash_attn_kernel, device) if has_kernels else "it needs CUDA and bf16"
    ):
        message = f"flash_attention_2 cannot run ({obstacle}), so PyTorch's sdpa attention is used instead."
        report(
            Finding("note", "flash-attn-fallback", message, "Run `vlm-grpo env`, or remove --attn_implementation.")
        )
        attention = "sdpa"
    varlen = choose_kernel(device, report) if has_kernels and config.share_prompt else None
    return Placement(device, torch.bfloat16 if bf16 else torch.float32, attention, varlen)


def _prepare_cuda(config: DeviceConfig) -> None:
    """Changes torch defaults that assume fixed shapes.

    Nearly every image, prompt and packed row has a new shape.
    """
    # cuDNN builds an attention plan for each shape. sdpa's other kernels need none.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Segments of a fixed size would fragment the allocator's cache. But vLLM's sleep mode cannot use expandable
    # segments.
    if config.sampler != "vllm" and not any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def has_idle_host(device: torch.device) -> bool:
    """Whether the host has time for background work.

    If the model runs on the CPU, a second thread would only slow the model down.
    """
    return device.type != "cpu"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def peak_memory(device: torch.device, workers_gb: float = 0.0) -> dict[str, float]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = {"memory/host_peak_gb": host / 1e9 + workers_gb, "memory/workers_peak_gb": workers_gb}
    if device.type != "cpu":
        peaks["memory/device_peak_gb"] = torch.get_device_module(device).max_memory_allocated() / 1e9
    return peaks


def device_memory_gb(device: torch.device) -> float | None:
    """None for the CPU."""
    return (
        None
        if device.type == "cpu"
        else torch.get_device_module(device).get_device_properties().total_memory / 1e9
    )


@contextmanager
def reporting_out_of_memory(phase: Callable[[], str]) -> Iterator[None]:
    fixes = {
        "loading": "Use --engine fsdp on more ranks, --use_peft, --freeze_vision_modules or --beta 0.",
        "sync": "Sample with --rollout vllm_server, or pass --ds3_gather_for_generation false.",
        "sample": "Lower --sampling_batch_size or --max_pixels.",
        "validation": "Lower --sampling_batch_size, --val_num_generations or --max_pixels.",
    }
    otherwise = "Pass --gradient_checkpointing, or lower --per_device_train_batch_size or --logprob_chunk_size."
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = f"The device ran out of memory in the {phase()} phase ({describe(error, 200)})."
        raise RunError("out-of-memory", message, fixes.get(phase(), otherwise)) from error
