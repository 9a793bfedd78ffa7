"""Per-token losses, for fp32 tensors of shape [replies, tokens]. The caller averages them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlm_grpo.algorithms.averaging import masked_mean

# exp(20) is far outside any useful clip range, and small enough not to overflow.
MAX_LOG_RATIO = 20.0
LOSS_TYPES = ("default", "gspo", "gspo_token", "cispo", "sapo")


@dataclass(frozen=True)
class LossOptions:
    loss_type: str = "default"
    clip_low: float = 0.2
    clip_high: float = 0.2
    clip_dual: float | None = None
    tau_positive: float = 1.0
    tau_negative: float = 1.05
    log_ratio_bounds: tuple[float, float] = (-MAX_LOG_RATIO, MAX_LOG_RATIO)


class TokenLosses(NamedTuple):
    losses: Tensor
    clipped: Tensor  # True where the ratio was clipped
    dual_clipped: Tensor


def policy_loss(
    logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, mask: Tensor, options: LossOptions
) -> TokenLosses:
    if options.loss_type not in LOSS_TYPES:
        raise ValueError(f"Unknown loss type {options.loss_type!r}: use one of {', '.join(LOSS_TYPES)}.")
    log_ratio = logprobs - old_logprobs
    if options.loss_type in ("gspo", "gspo_token"):
        mean = masked_mean(log_ratio, mask, dim=1)[:, None]
        log_ratio = (
            mean.expand_as(logprobs)
            if options.loss_type == "gspo"
            else mean.detach() + (logprobs - logprobs.detach())
        )
    ratio = log_ratio.clamp(*options.log_ratio_bounds).exp()
    bounded = ratio.clamp(1 - options.clip_low, 1 + options.clip_high)
    all_false = torch.zeros_like(ratio, dtype=torch.bool)
    if options.loss_type == "cispo":
        return TokenLosses(-advantages * logprobs * bounded.detach(), bounded != ratio, all_false)
    if options.loss_type == "sapo":
        tau = torch.where(advantages >= 0, options.tau_positive, options.tau_negative)
        return TokenLosses(-advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1)), all_false, all_false)
    clipped = -advantages * bounded > -advantages * ratio
    losses = -advantages * torch.where(clipped, bounded, ratio)
    if options.clip_dual is None:
        return TokenLosses(losses, clipped, all_false)
    dual_clipped = (advantages < 0) & (losses > -advantages * options.clip_dual)
    return TokenLosses(torch.where(dual_clipped, -advantages * options.clip_dual, losses), clipped, dual_clipped)
