"""Gemma 3 and 4: most layers have a sliding window, and an image's tokens may all attend to each other."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_grpo.models.families.base import Features, MediaSize, ModelFamily
from vlm_grpo.models.masks import ImageAttention


class Gemma3Family(ModelFamily):
    model_types = ("gemma3",)
    tower = ("model.vision_tower",)
    projector = ("model.multi_modal_projector",)
    tower_prefix_in_files = "vision_model"
    image_spacing = "\n\n"
    turn_end_tokens = ("<end_of_turn>",)
    adds_start_token = True
    shares_sliding_windows = True

    def image_attention(self, is_sliding: bool) -> ImageAttention:
        return "later"

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize:
        crops, vision = len(inputs["pixel_values"]), self.config.vision_config
        patches_per_crop = (vision.image_size // vision.patch_size) ** 2
        return MediaSize(crops * patches_per_crop, crops * self.config.mm_tokens_per_image)

    def encoder_output(self, features: Sequence[Features]) -> Any:
        crops = torch.cat([one[0] for one in features]).unflatten(0, (-1, self.config.mm_tokens_per_image))
        return BaseModelOutputWithPooling(pooler_output=crops)


class Gemma4Family(ModelFamily):
    model_types: ClassVar[tuple[str, ...]] = ("gemma4",)
    tower: tuple[str, ...] = ("model.vision_tower",)
    projector: tuple[str, ...] = ("model.embed_vision",)
    pixel_inputs = ("pixel_values", "image_position_ids")
    turn_end_tokens = ("<turn|>",)
    reply_tag_aliases: ClassVar[dict[str, str]] = {"<|channel>": "<think>", "<channel|>": "</think>"}
    adds_start_token = True
    shares_sliding_windows = True

    def image_attention(self, is_sliding: bool) -> ImageAttention:
        return "later" if is_sliding and self._is_bidirectional else "causal"

    def placeholder_ids(self) -> set[int]:
        return super().placeholder_ids() | ({self.config.audio_token_id} - {None})

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize:
        is_real = (inputs["image_position_ids"] != -1).all(dim=-1)
        patches_per_token = self.config.vision_config.pooling_kernel_size**2 if self.has_tower else 1
        return MediaSize(is_real.numel(), int(is_real.sum()) // patches_per_token)

    def head(self, model: Any) -> nn.Module:
        cap = self.config.get_text_config().final_logit_softcapping
        return super().head(model) if cap is None else _CappedHead(super().head(model), cap)

    @property
    def _is_bidirectional(self) -> bool:
        return self.config.get_text_config().use_bidirectional_attention == "vision"


class Gemma4UnifiedFamily(Gemma4Family):
    """This family has no vision tower: patches are projected directly into the language model."""

    model_types = ("gemma4_unified",)
    tower = ()
    has_tower = False

    def image_attention(self, is_sliding: bool) -> ImageAttention:
        return "whole" if self._is_bidirectional else "causal"


class _CappedHead(nn.Module):
    def __init__(self, linear: nn.Module, cap: float) -> None:
        super().__init__()
        self.linear, self._cap = linear, cap

    def forward(self, states: Tensor) -> Tensor:
        # Call `forward` to bypass the layer's hooks, which a sharded engine runs once for the entire pass.
        return torch.tanh(self.linear.forward(states) / self._cap) * self._cap
