"""Per-token losses. They take fp32 tensors of one shape, and leave the averaging to the caller."""

import torch
from torch import Tensor

# exp(20) is large enough to be clipped by anything and small enough not to overflow.
MAX_LOG_RATIO = 20.0


def clipped_policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip_low: float, clip_high: float
) -> tuple[Tensor, Tensor]:
    """PPO's loss, and where its clip took the gradient away."""
    ratio = (logprobs - old_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - clip_low, 1 + clip_high)
    is_clipped = clipped > unclipped
    return torch.where(is_clipped, clipped, unclipped), is_clipped


def k3_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """An estimate of KL(policy, reference) that is never negative."""
    difference = (reference_logprobs - logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return difference.expm1() - difference
