"""Families without an adapter. Their own forward pass gets all that their processor returns."""

import inspect
import re
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from vlm_grpo.models.adapter import Adapter, Part

_PROJECTOR = re.compile(
    r"projector|connector|merger|resampler|aligner|qformer|embed_vision|image_newline|query_tokens"
)
_TOWER = re.compile(r"vision|visual|image_encoder")


class GenericAdapter(Adapter):
    shares_media = False
    adds_start_token: ClassVar[bool] = True
    turn_end_tokens = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>")

    @property
    def prompt_sharing_obstacle(self) -> str:
        return f"no adapter is written for {self.config.model_type}"

    def part_of(self, name: str) -> Part:
        outermost = ".".join(name.split(".")[:3])
        if "language_model" in outermost or "text_model" in outermost:
            return "language"
        return "projector" if _PROJECTOR.search(outermost) else "tower" if _TOWER.search(outermost) else "language"

    def head_inputs(self, model: Any, last: int, **inputs: Any) -> Tensor:
        """The logits themselves, since some families scale or cap what their head gives."""
        keep = {"logits_to_keep": last} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        return model(**inputs, **keep, use_cache=False).logits[:, -last:]

    def head(self, model: Any) -> nn.Module:
        return nn.Identity()


class GenericTextAdapter(GenericAdapter):
    auto_class = AutoModelForCausalLM
    media_kinds = ()
    adds_start_token = False
