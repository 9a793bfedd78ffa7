from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_grpo.models.families.base import Features, MediaSize, ModelFamily


class InternVLFamily(ModelFamily):
    """The -hf checkpoints."""

    model_types = ("internvl",)
    tower = ("model.vision_tower",)
    projector = ("model.multi_modal_projector",)
    turn_end_tokens = ("<|im_end|>",)
    box_frame = "norm1000"
    takes_task_templates = False
    tile_limit = "max_patches"

    def media_size(self, kind: str, inputs: Mapping[str, Tensor]) -> MediaSize:
        tokens = len(inputs["pixel_values"]) * self.config.image_seq_length
        return MediaSize(round(tokens / self.config.downsample_ratio**2), tokens)

    def encoder_output(self, features: Sequence[Features]) -> Any:
        tiles = torch.cat([one[0] for one in features]).unflatten(0, (-1, self.config.image_seq_length))
        return BaseModelOutputWithPooling(pooler_output=tiles)
