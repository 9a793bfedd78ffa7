from collections.abc import Sequence
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlm_grpo.models.families.base import Features, ModelFamily


class InternVLFamily(ModelFamily):
    """The -hf checkpoints."""

    model_types = ("internvl",)
    tower = ("model.vision_tower",)
    projector = ("model.multi_modal_projector",)
    turn_end_tokens = ("<|im_end|>",)
    box_frame = "norm1000"
    takes_task_templates = False
    tile_limit = "max_patches"

    def encoder_output(self, features: Sequence[Features]) -> Any:
        tiles = torch.cat([one[0] for one in features]).unflatten(0, (-1, self.config.image_seq_length))
        return BaseModelOutputWithPooling(pooler_output=tiles)
