"""The fallback for models that have no family class.

The model's own forward pass gets all outputs of its processor.
"""

import inspect
import re
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from vlm_grpo.models.families.base import ModelFamily, Part

_PROJECTOR = re.compile(
    r"projector|connector|merger|resampler|aligner|qformer|embed_vision|image_newline|query_tokens"
)
_TOWER = re.compile(r"vision|visual|image_encoder")


class GenericFamily(ModelFamily):
    shares_media = False
    adds_start_token: ClassVar[bool] = True
    turn_end_tokens = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")

    @property
    def prompt_sharing_obstacle(self) -> str:
        return f"there is no model family class for {self.config.model_type}"

    def part_of(self, name: str) -> Part:
        outermost = ".".join(name.split(".")[:3])
        if "language_model" in outermost or "text_model" in outermost:
            return "language"
        return "projector" if _PROJECTOR.search(outermost) else "tower" if _TOWER.search(outermost) else "language"

    def head_inputs(self, model: Any, last: int, **inputs: Any) -> Tensor:
        """Returns the final logits, because some models scale or cap the output of their head."""
        keep = {"logits_to_keep": last} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        return model(**inputs, **keep, use_cache=False).logits[:, -last:]

    def head(self, model: Any) -> nn.Module:
        return nn.Identity()


class GenericTextFamily(GenericFamily):
    auto_class = AutoModelForCausalLM
    media_kinds = ()
    adds_start_token = False
