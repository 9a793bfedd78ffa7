from typing import Any

from vlm_grpo.models.qwen import GridAdapter


class Glm4vAdapter(GridAdapter):
    model_types = ("glm4v",)
    projector = ("model.visual.merger", "model.visual.downsample")
    # Its template has no end-of-turn token: a reply ends where the next role begins.
    turn_end_tokens = ("<|user|>", "<|observation|>")
    media_kinds = ("image",)
    box_syntax = "box_tokens"
    takes_task_templates = False

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        # Its limits count an image once for each frame of a temporal patch.
        frames = processor.image_processor.temporal_patch_size
        return super().limit_pixels(
            processor, min_pixels and min_pixels * frames, max_pixels and max_pixels * frames
        )
