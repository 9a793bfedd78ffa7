"""Importance weights, which correct for differences between the sampler's log-probs and the learner's.

Each threshold is a pair: (upper bound, lower bound).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlm_grpo.algorithms.averaging import masked_mean
from vlm_grpo.algorithms.losses import MAX_LOG_RATIO


@dataclass(frozen=True)
class ImportanceOptions:
    threshold: Sequence[float]
    level: str = "token"
    mode: str = "truncate"
    mask_threshold: Sequence[float] = ()
    veto_threshold: Sequence[float] = ()


def importance_weights(
    old_logprobs: Tensor, sampler_logprobs: Tensor, mask: Tensor, options: ImportanceOptions
) -> Tensor:
    """One weight per token. A rejected token gets the weight 0."""
    gap = (old_logprobs - sampler_logprobs) * mask
    by_level = {
        "token": gap,
        "sequence": gap.sum(1, keepdim=True),
        "geometric": masked_mean(gap, mask, 1)[:, None],
    }
    weights = by_level[options.level].clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp().expand_as(gap)
    kept = mask.bool()
    if options.mode in ("mask", "both"):
        kept = kept & _within(weights, options.mask_threshold or options.threshold)
    if options.mode in ("truncate", "both"):
        weights = weights.clamp(options.threshold[1], options.threshold[0])
    if options.veto_threshold:
        kept = kept & (_within(gap.exp(), options.veto_threshold) | ~mask.bool()).all(dim=1, keepdim=True)
    return torch.where(kept, weights, 0.0)


def _within(values: Tensor, bounds: Sequence[float]) -> Tensor:
    return (values <= bounds[0]) & (values >= bounds[1])
