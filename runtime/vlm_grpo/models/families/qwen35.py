"""Qwen3.5."""

from typing import ClassVar

from vlm_grpo.models.families.qwen import STACKED_EXPERTS, GridFamily


class Qwen35Family(GridFamily):
    """Linear-attention layers carry state from token to token, so this family shares images but not prompts."""

    model_types = ("qwen3_5", "qwen3_5_moe")
    video_starts_with_text = True
    unconverted_in_files = STACKED_EXPERTS
    gpu_kernel_packages: ClassVar[dict[str, str]] = {
        "fla": "flash-linear-attention",
        "causal_conv1d": "causal-conv1d",
    }
