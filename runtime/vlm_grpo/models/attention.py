"""The attention function for shared prompts.

Each forward pass supplies a plan that says which tokens attend to which.
"""

from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface

from vlm_grpo.models.families.base import ModelFamily
from vlm_grpo.models.masks import AttentionPattern
from vlm_grpo.models.recurrent import DeltaRule

# No mask function is registered under this name, so transformers builds no mask for it.
NAME = "vlm_grpo_shared_prompt"


class AttentionPlan(Protocol):
    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, pattern: AttentionPattern
    ) -> Tensor:
        """From [batch, heads, tokens, width] to [batch, tokens, heads, width]."""

    def recur(self, layer: int, rule: DeltaRule, inputs: Tensor) -> Tensor:
        """Runs a linear-attention layer's rule. From [batch, tokens, inputs] to [batch, tokens, heads, width]."""


def use_planned_attention(model: Any, family: ModelFamily) -> None:
    """Switch the language model to planned attention. The vision tower keeps its own kernel."""
    AttentionInterface.register(NAME, _planned_attention)
    has_text_config = "text_config" in model.config.sub_configs
    model.set_attn_implementation({"text_config": NAME} if has_text_config else NAME)
    if model.config.get_text_config()._attn_implementation != NAME:
        raise RuntimeError(f"{type(model).__name__} did not accept the shared-prompt attention function.")
    for module in model.modules():
        if hasattr(module, "layer_idx"):
            module.vlm_grpo_image_attention = {
                sliding: family.image_attention(sliding) for sliding in (False, True)
            }


def _planned_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    unsupported = [name for name in ("softcap", "s_aux") if options.get(name) is not None]
    if unsupported or attention_mask is not None:
        raise RuntimeError(
            f"Shared-prompt attention cannot apply {unsupported or 'a mask'}; pass --share_prompt false."
        )
    pattern = AttentionPattern(sliding_window, module.vlm_grpo_image_attention[sliding_window is not None])
    return attention_plan.attend(module.layer_idx, query, key, value, scaling, pattern), None
