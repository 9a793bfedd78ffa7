from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from vlm_grpo.models.adapter import Adapter


class Idefics3Adapter(Adapter):
    """SmolVLM and Idefics3."""

    model_types: ClassVar[tuple[str, ...]] = ("idefics3",)
    tower = ("model.vision_model",)
    projector = ("model.connector",)
    pixel_inputs = ("pixel_values", "pixel_attention_mask")
    turn_end_tokens = ("<end_of_utterance>",)


class SmolVLM2Adapter(Idefics3Adapter):
    """It also takes one video, whose frames it reads as images."""

    model_types = ("smolvlm",)
    media_kinds = ("image", "video")
    frames_are_images = True

    def split_media(self, kind: str, encoded: Mapping[str, Tensor]) -> list[dict[str, Tensor]] | None:
        return [{name: encoded[name] for name in self.pixel_inputs}] if kind == "video" else None
