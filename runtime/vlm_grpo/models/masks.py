"""Attention patterns: causal, sliding windows, and images whose tokens all attend to each other."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

# Which tokens of its own image an image token attends to. "causal": the earlier tokens in its window. "later":
# also the later tokens. "whole": also the later tokens, and the earlier tokens outside its window.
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

        `is_image` is [..., queries]. `earlier` tokens precede the queries. No image may cross that boundary.
        """
        count, device = is_image.shape[-1], is_image.device
        positions = torch.arange(earlier, earlier + count, device=device).expand_as(is_image)
        first = positions - (self.window or earlier + count) + 1
        last = positions
        if self.images != "causal":
            next_text = positions.masked_fill(is_image, earlier + count).flip(-1).cummin(-1).values.flip(-1)
            last = torch.where(is_image, next_text - 1, positions)
        if self.images == "whole":
            previous_text = positions.masked_fill(is_image, earlier - 1).cummax(-1).values
            first = torch.minimum(first, previous_text + 1)
        keys = torch.arange(earlier + count, device=device)
        return (keys >= first[..., None]) & (keys <= last[..., None])


CAUSAL = AttentionPattern()


def is_among(token_ids: Tensor, wanted: Collection[int]) -> Tensor:
    return torch.isin(token_ids, token_ids.new_tensor(list(wanted)))


def attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """`query`, `key` and `value` are [batch, heads, tokens, width]. `mask` is [batch, queries, keys]."""
    # CUDA's fused kernel for masks does not support grouped heads, so sdpa would build the full score matrix.
    group = query.shape[1] // key.shape[1]
    key, value = (tensor.repeat_interleave(group, dim=1) for tensor in (key, value))
    return scaled_dot_product_attention(query, key, value, attn_mask=mask[:, None], scale=scale)


# Causal attention in which the queries are the last tokens of the keys.


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """`query`, `key` and `value` are [batch, heads, tokens, width]."""
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.is_cuda and not _has_flash_kernel(query):
        # CUDA's other fused kernel does not support grouped heads, so sdpa would build the full score matrix.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        grouped = False
    if query.shape[2] == key.shape[2]:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    causal = causal_lower_right(query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, attn_mask=causal, scale=scale, enable_gqa=grouped)


def _has_flash_kernel(query: Tensor) -> bool:
    return query.dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()
