"""Causal attention in which the queries are the last tokens of the keys."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention


def attend_causally(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """All are [batch, heads, tokens, width]."""
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.is_cuda and not _has_flash_kernel(query):
        # CUDA's other fused kernel takes no grouped heads, and sdpa would fall back on a matrix of all scores.
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
        grouped = False
    if query.shape[2] == key.shape[2]:
        return scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=grouped)
    causal = causal_lower_right(query.shape[2], key.shape[2])
    return scaled_dot_product_attention(query, key, value, attn_mask=causal, scale=scale, enable_gqa=grouped)


def _has_flash_kernel(query: Tensor) -> bool:
    return query.dtype != torch.float32 and torch.backends.cuda.is_flash_attention_available()
