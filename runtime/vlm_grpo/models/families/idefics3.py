from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from vlm_grpo.models.families.base import MediaSize, ModelFamily


class Idefics3Family(ModelFamily):
    """SmolVLM and Idefics3."""

    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)
    tower = ("model.vision_model",)
    projector = ("model.connector",)
    pixel_inputs = ("pixel_values", "pixel_attention_mask")
    media_axis = 1
    turn_end_tokens = ("<end_of_utterance>",)

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize:
        _, tiles, _, height, width = inputs["pixel_values"].shape
        side = self.config.vision_config.patch_size
        patches = tiles * (height // side) * (width // side)
        return MediaSize(patches, patches // self.config.scale_factor**2)


class SmolVLM2Family(Idefics3Family):
    """SmolVLM2 also accepts one video per prompt, and reads its frames as images."""

    model_types = ("smolvlm",)
    media_kinds = ("image", "video")
    frames_are_images = True

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]] | None:
        return [{name: encoded[name] for name in self.pixel_inputs}] if kind == "video" else None
