"""Runs a packed row on a variable-length attention kernel: one call per layer, with no padding and no mask.

Each prompt is one sequence, and so is each completion. A completion's keys are its prompt's keys, followed by its
own.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface


@dataclass(frozen=True)
class Spans:
    # int32, from 0 to the total: where each sequence's queries and keys start.
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int
    causal: bool = True  # a sequence's last query sees its last key


# Query, key, value and the result are [tokens, heads, width]. The last argument is the scale.
Kernel = Callable[[Tensor, Tensor, Tensor, Spans, float | None], Tensor]


def suits_width(width: int) -> bool:
    """Whether every GPU that has these kernels supports this head dimension, in the backward pass too."""
    return width % 8 == 0 and width <= 128


def shared_prompt_spans(
    segments: Sequence[tuple[int, Sequence[int]]], device: torch.device
) -> tuple[Spans, Tensor]:
    """Builds the spans from the lengths of each prompt and its completions.

    Also returns the index in the row of every key.
    """
    queries, keys, key_indices, start = [], [], [], 0
    for prompt, tails in segments:
        shared = torch.arange(start, start := start + prompt)
        key_indices.append(shared)
        queries += [prompt, *tails]
        keys += [prompt, *(prompt + tail for tail in tails)]
        for tail in tails:
            key_indices += [shared, torch.arange(start, start := start + tail)]
    query_starts, key_starts = (
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (queries, keys)
    )
    return Spans(query_starts, key_starts, max(queries), max(keys)), torch.cat(key_indices).to(device)


def attend_shared_prompts(
    kernel: Kernel,
    spans: Spans,
    key_indices: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Tensor:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if len(key_indices) > len(key):
        # Copy the keys and values in fp32, so that the gradients of a prompt's copies are summed in fp32.
        key, value = (tensor.float().index_select(0, key_indices).to(query.dtype) for tensor in (key, value))
    return kernel(query.contiguous(), key.contiguous(), value.contiguous(), spans, scale)[None]


# A vision tower's attention windows in one variable-length call.
# With sdpa, transformers makes one call per window.

# transformers passes the window boundaries only to an attention function with "flash" in its name.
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
