from typing import Any, ClassVar

from vlm_grpo.data.boxes import ANSWER_MARKERS
from vlm_grpo.models.families.qwen import GridFamily


class Glm4vFamily(GridFamily):
    model_types: ClassVar[tuple[str, ...]] = ("glm4v",)
    projector: tuple[str, ...] = ("model.visual.merger", "model.visual.downsample")
    # GLM's chat template has no end-of-turn token: a reply ends where the next role begins.
    turn_end_tokens = ("<|user|>", "<|observation|>")
    media_kinds = ("image",)
    box_syntax = "box_tokens"
    answer_markers = ANSWER_MARKERS
    takes_task_templates: ClassVar[bool] = False

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        # GLM's pixel limits count an image once for each frame of a temporal patch.
        frames = processor.image_processor.temporal_patch_size
        return super().limit_pixels(
            processor, min_pixels and min_pixels * frames, max_pixels and max_pixels * frames
        )


class Glm4vMoeFamily(Glm4vFamily):
    """GLM-4.5V and GLM-4.6V."""

    model_types = ("glm4v_moe",)
    # Saved runs of this family used these two values, and can resume only with the same values.
    projector = ("model.visual.merger",)
    takes_task_templates = True
