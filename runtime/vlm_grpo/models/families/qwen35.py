"""Qwen3.5, 3.6 and 3.8, which have one model_type. Three of every four layers use linear attention."""

from typing import Any, ClassVar

from vlm_grpo.models.families.qwen import STACKED_EXPERTS, GridFamily
from vlm_grpo.models.recurrent import use_planned_recurrence


class Qwen35Family(GridFamily):
    model_types = ("qwen3_5", "qwen3_5_moe")
    video_starts_with_text = True
    unconverted_in_files = STACKED_EXPERTS
    gpu_kernel_packages: ClassVar[dict[str, str]] = {
        "fla": "flash-linear-attention",
        "causal_conv1d": "causal-conv1d",
    }

    @property
    def prompt_sharing_obstacle(self) -> None:
        return None

    def prepare_model(self, model: Any) -> None:
        super().prepare_model(model)
        use_planned_recurrence(model)
