"""Whether vLLM can sample here."""

import os
from importlib.metadata import PackageNotFoundError, version

import torch

from vlm_grpo.core.findings import describe
from vlm_grpo.models.families.base import ModelFamily

SUPPORTED = "0.35"
VIDEO_FIX = "Use --rollout builtin, or --rollout vllm with a Qwen-VL model."
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}


def video_obstacle(rollout: str | None, family: ModelFamily, follow_text: bool = False) -> str | None:
    """Why this sampler cannot take videos. `follow_text` means that a video follows text on the same line."""
    if rollout == "vllm_server":
        return "a vLLM server would choose different frames from the learner"
    if rollout == "vllm" and family.frames_are_images:
        return f"vLLM takes no video for {family.config.model_type}"
    if rollout == "vllm" and follow_text and family.video_starts_with_text:
        return "vLLM tokenises the text before a <video> differently unless a line break separates them"
    return None


def vllm_obstacle(device: torch.device) -> str | None:
    """Why vLLM cannot run beside a learner on this device. Sending weights to servers needs vLLM too."""
    no_device = "there is no accelerator" if device.type == "cpu" else None
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        return no_device or "it is not installed"
    if not installed.startswith(f"{SUPPORTED}."):
        return no_device or f"it is release {installed}, and the supported one is {SUPPORTED}"
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    try:
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        if current_platform.device_type != device.type:
            return no_device or f"it has no support for this {device.type} device"
        load_general_plugins()
    except (ImportError, OSError) as error:
        return no_device or f"it does not import ({describe(error, 200)})"
    return None
