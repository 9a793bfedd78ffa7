"""A vision tower's attention windows in one variable-length call. With sdpa, transformers makes one for each."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from vlm_grpo.models.varlen import Kernel, Spans, suits_width

# transformers hands the windows' bounds to a function whose name has "flash" in it.
NAME = "vlm_grpo_flash_windows"


def use_windowed_attention(model: Any, kernel: Kernel) -> None:
    vision = model.config.vision_config
    if suits_width(vision.hidden_size // vision.num_heads):
        AttentionInterface.register(NAME, partial(_attend, kernel))
        # set_attn_implementation would try to import a package of that name.
        vision._attn_implementation = NAME


def has_windowed_attention(model: Any) -> bool:
    return hasattr(model.config, "vision_config") and model.config.vision_config._attn_implementation == NAME


def _attend(
    kernel: Kernel,
    _module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    starts, longest = cu_seq_lens_q.int(), int(max_length_q)
    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    return kernel(query, key, value, Spans(starts, starts, longest, longest, causal=False), scaling)[None], None
