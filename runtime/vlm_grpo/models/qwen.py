"""The Qwen-VL families: images of any size, and positions on three axes (M-RoPE)."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from PIL import Image
from torch import Tensor

from vlm_grpo.models.adapter import Adapter

_POSITION_INPUTS = ("input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts")


class GridAdapter(Adapter):
    """A family whose processor cuts each image into a grid of patches and joins them all in one tensor."""

    tower = ("model.visual",)
    projector: tuple[str, ...] = ("model.visual.merger",)
    turn_end_tokens: ClassVar[tuple[str, ...]] = ("<|im_end|>",)

    def limit_pixels(self, processor: Any, min_pixels: int | None, max_pixels: int | None) -> bool:
        size = processor.image_processor.size
        longest = max_pixels or max(size["longest_edge"], min_pixels or 0)
        size["shortest_edge"], size["longest_edge"] = min_pixels or min(size["shortest_edge"], longest), longest
        return True

    def split_images(
        self, processor: Any, encoded: Mapping[str, Tensor], images: Sequence[Image.Image]
    ) -> list[dict[str, Tensor]]:
        grids = encoded["image_grid_thw"]
        patches = encoded["pixel_values"].split(grids.prod(-1).tolist())
        return [{"pixel_values": p, "image_grid_thw": grid[None]} for p, grid in zip(patches, grids, strict=True)]

    def positions(self, model: Any, encoded: Mapping[str, Tensor]) -> Tensor:
        inputs = {name: encoded[name] for name in _POSITION_INPUTS if name in encoded}
        return model.base_model.get_rope_index(**inputs)[0][:, 0]


class Qwen25VLAdapter(GridAdapter):
    model_types = ("qwen2_5_vl",)
