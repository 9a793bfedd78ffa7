"""Attention that is not plainly causal: sliding windows, and images whose tokens all see each other."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

# What an image's token sees of its own image, besides the earlier tokens in its window. "later": the later
# tokens too. "whole": also the earlier ones that have left the window.
ImageAttention = Literal["causal", "later", "whole"]


@dataclass(frozen=True)
class AttentionPattern:
    window: int | None = None  # a token sees this many tokens, itself included
    images: ImageAttention = "causal"

    def is_causal_for(self, longest: int, has_images: bool) -> bool:
        """Whether plain causal attention gives the same result on sequences of up to this length."""
        return (self.window is None or self.window >= longest) and (self.images == "causal" or not has_images)

    def mask(self, is_image: Tensor, earlier: int = 0) -> Tensor:
        """[..., queries, earlier + queries], true where a query sees a key.

        `is_image` is [..., queries]. The queries follow `earlier` tokens, and no image spans that border.
        """
        count, device = is_image.shape[-1], is_image.device
        places = torch.arange(earlier, earlier + count, device=device).expand_as(is_image)
        first = places - (self.window or earlier + count) + 1
        last = places
        if self.images != "causal":
            next_text = places.masked_fill(is_image, earlier + count).flip(-1).cummin(-1).values.flip(-1)
            last = torch.where(is_image, next_text - 1, places)
        if self.images == "whole":
            previous_text = places.masked_fill(is_image, earlier - 1).cummax(-1).values
            first = torch.minimum(first, previous_text + 1)
        keys = torch.arange(earlier + count, device=device)
        return (keys >= first[..., None]) & (keys <= last[..., None])


CAUSAL = AttentionPattern()


def is_among(token_ids: Tensor, wanted: Collection[int]) -> Tensor:
    return torch.isin(token_ids, token_ids.new_tensor(list(wanted)))


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """The first three are [batch, heads, tokens, width], and the mask is [batch, queries, keys]."""
    # CUDA's fused kernel for masks takes no grouped heads, and sdpa would fall back on a matrix of all scores.
    group = query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(group, dim=1) for tensor in (key, value))
    return scaled_dot_product_attention(query, key, value, attn_mask=mask[:, None], scale=scale)
