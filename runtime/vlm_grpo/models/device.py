"""Where the model runs, and in which precision."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import Finding, InputError, RunError, describe


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    attention: str | None


def choose_placement(settings: Settings, report: Callable[[Finding], None]) -> Placement:
    accelerator = None if settings.use_cpu else torch.accelerator.current_accelerator(check_available=True)
    # Apple's GPU lacks kernels that the trainer uses.
    device = accelerator if accelerator and accelerator.type != "mps" else torch.device("cpu")
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    if settings.bf16 and not has_bf16:
        raise InputError("setting-unsupported", "This GPU has no bfloat16.", "Remove --bf16, to train in fp32.")
    wanted = device.type != "cpu" or (settings.optim == "adamw_bf16" and not settings.use_peft)
    bf16 = wanted and has_bf16 if settings.bf16 is None else settings.bf16
    attention = settings.attn_implementation
    if attention == "flash_attention_2" and (obstacle := _flash_attention_obstacle(device, bf16)):
        message = f"flash_attention_2 cannot run ({obstacle}), so PyTorch's sdpa does."
        report(Finding("note", "flash-attn-fallback", message, "See `vlm-grpo env`, or remove the flag."))
        attention = "sdpa"
    return Placement(device, torch.bfloat16 if bf16 else torch.float32, attention)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize()


def peak_memory(device: torch.device) -> dict[str, float]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = {"memory/host_peak_gb": host / 1e9}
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
def naming_out_of_memory(phase: Callable[[], str]) -> Iterator[None]:
    fixes = {
        "loading": "Use --use_peft, --freeze_vision_modules, --optim adamw_bf16 or --beta 0.",
        "sample": "Lower --sampling_batch_size or --max_pixels.",
        "validation": "Lower --sampling_batch_size, --val_num_generations or --max_pixels.",
    }
    otherwise = "Pass --gradient_checkpointing, or lower --per_device_train_batch_size or --logprob_chunk_size."
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = f"The device ran out of memory in the {phase()} phase ({describe(error, 200)})."
        raise RunError("out-of-memory", message, fixes.get(phase(), otherwise)) from error


def _flash_attention_obstacle(device: torch.device, bf16: bool) -> str | None:
    if device.type != "cuda" or not bf16:
        return "it needs CUDA and bf16"
    try:
        __import__("flash_attn")  # loads the compiled extension, which is what fails
    except (ImportError, OSError) as error:
        return describe(error, 150)
    return None
