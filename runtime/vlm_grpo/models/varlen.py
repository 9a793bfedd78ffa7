"""A packed row as sequences for a variable-length kernel: one call a layer, with no padding and no mask.

Each prompt is a sequence, and so is each completion, whose keys are its prompt's and then its own.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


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
    """Whether every card that has these kernels takes heads this wide, backward as well."""
    return width % 8 == 0 and width <= 128


def shared_prompt_spans(
    segments: Sequence[tuple[int, Sequence[int]]], device: torch.device
) -> tuple[Spans, Tensor]:
    """From each prompt's length and its completions'. Also returns the place in the row of every key."""
    queries, keys, places, start = [], [], [], 0
    for prompt, tails in segments:
        shared = torch.arange(start, start := start + prompt)
        places.append(shared)
        queries += [prompt, *tails]
        keys += [prompt, *(prompt + tail for tail in tails)]
        for tail in tails:
            places += [shared, torch.arange(start, start := start + tail)]
    query_starts, key_starts = (
        torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
        for lengths in (queries, keys)
    )
    return Spans(query_starts, key_starts, max(queries), max(keys)), torch.cat(places).to(device)


def attend_shared_prompts(
    kernel: Kernel,
    spans: Spans,
    key_places: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
) -> Tensor:
    """From [1, heads, tokens, width] to [1, tokens, heads, width]."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if len(key_places) > len(key):
        # By way of fp32, in which the gradients of a prompt's copies then add up.
        key, value = (tensor.float().index_select(0, key_places).to(query.dtype) for tensor in (key, value))
    return kernel(query.contiguous(), key.contiguous(), value.contiguous(), spans, scale)[None]
