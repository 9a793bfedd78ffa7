"""Advantage estimators.

The group estimators take rewards of shape [groups, replies]. The others take the shape [replies, tokens].
"""

import torch
from torch import Tensor

from vlm_grpo.algorithms.averaging import whiten


def centred_advantages(rewards: Tensor) -> Tensor:
    """Dr. GRPO: the reward minus the group's mean."""
    # The floating-point mean of equal rewards can differ from them. After this shift, they give exactly 0.
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)


def grpo_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    return centred_advantages(rewards) / (rewards.std(dim=1, keepdim=True) + eps)


def gdpo_advantages(rewards: Tensor, weights: Tensor, eps: float = 1e-4) -> Tensor:
    """GDPO: standardise each reward within its group, add them by weight, and standardise the sums over the step.

    `rewards` has the shape [groups, replies, rewards]. It is NaN where a reward does not apply to a reply.
    """
    # As in `centred_advantages`, this shift makes equal rewards give exactly 0.
    shifted = rewards - rewards.nan_to_num(-torch.inf).amax(dim=1, keepdim=True)
    centred = shifted - shifted.nanmean(dim=1, keepdim=True)
    count = (~rewards.isnan()).sum(dim=1, keepdim=True)
    deviation = (centred.square().nansum(dim=1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()
    sums = (centred / (deviation + eps) * weights).nansum(dim=2)
    # The mean of the sums is already 0.
    scored = (~rewards.isnan()).any(dim=2).sum()
    return sums / ((sums.square().sum() / (scored - 1).clamp(min=1)).sqrt() + eps)


def pass_at_k_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    """Only the best reply of a group gets an advantage: its normalised lead over the second best."""
    top = rewards.topk(2, dim=1)
    lead = (top.values[:, :1] - top.values[:, 1:]) / (rewards.std(dim=1, keepdim=True) + eps)
    return torch.zeros_like(rewards).scatter(1, top.indices[:, :1], lead)


def rloo_advantages(rewards: Tensor) -> Tensor:
    """The reward minus the mean of the group's other rewards."""
    size = rewards.shape[1]
    return centred_advantages(rewards) * size / (size - 1)


def remax_advantages(rewards: Tensor, greedy_rewards: Tensor) -> Tensor:
    return rewards - greedy_rewards[:, None]


def reinforce_advantages(token_rewards: Tensor, mask: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Reinforce++. Returns the discounted returns twice: whitened over the batch (the advantages), and raw."""
    returns = torch.zeros_like(token_rewards)
    next_return = torch.zeros_like(token_rewards[:, 0])
    for position in reversed(range(token_rewards.shape[1])):
        returns[:, position] = token_rewards[:, position] + gamma * next_return
        next_return = returns[:, position] * mask[:, position]
    return whiten(returns, mask), returns


def gae_advantages(
    token_rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Returns (whitened advantages, returns). Masked tokens are skipped."""
    advantages = torch.zeros_like(token_rewards)
    next_value = running = torch.zeros_like(token_rewards[:, 0])
    for position in reversed(range(token_rewards.shape[1])):
        is_valid = mask[:, position].bool()
        td_error = token_rewards[:, position] + gamma * next_value - values[:, position]
        running = torch.where(is_valid, td_error + gamma * lam * running, running)
        next_value = torch.where(is_valid, values[:, position], next_value)
        advantages[:, position] = running
    return whiten(advantages, mask), advantages + values
