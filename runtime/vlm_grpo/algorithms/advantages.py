"""Advantages. The group estimators take rewards of [groups, completions]; the others, [completions, tokens]."""

import torch
from torch import Tensor

from vlm_grpo.algorithms.averaging import whiten


def centred_advantages(rewards: Tensor) -> Tensor:
    """Dr. GRPO: reward less the group's mean."""
    # Measured from the first reward, equal rewards give exactly 0; their rounded mean need not equal them.
    shifted = rewards - rewards[:, :1]
    return shifted - shifted.mean(dim=1, keepdim=True)


def grpo_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    return centred_advantages(rewards) / (rewards.std(dim=1, keepdim=True) + eps)


def pass_at_k_advantages(rewards: Tensor, eps: float = 1e-4) -> Tensor:
    """Only the best of a group gains, by its lead over the runner-up."""
    top = rewards.topk(2, dim=1)
    lead = (top.values[:, :1] - top.values[:, 1:]) / (rewards.std(dim=1, keepdim=True) + eps)
    return torch.zeros_like(rewards).scatter(1, top.indices[:, :1], lead)


def rloo_advantages(rewards: Tensor) -> Tensor:
    """Reward less the mean of the others."""
    size = rewards.shape[1]
    return centred_advantages(rewards) * size / (size - 1)


def remax_advantages(rewards: Tensor, greedy_rewards: Tensor) -> Tensor:
    return rewards - greedy_rewards[:, None]


def reinforce_advantages(token_rewards: Tensor, mask: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Reinforce++: the discounted returns whitened over the batch, and those returns."""
    returns = torch.zeros_like(token_rewards)
    following = torch.zeros_like(token_rewards[:, 0])
    for position in reversed(range(token_rewards.shape[1])):
        returns[:, position] = token_rewards[:, position] + gamma * following
        following = returns[:, position] * mask[:, position]
    return whiten(returns, mask), returns


def gae_advantages(
    token_rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Whitened advantages, and returns. Masked tokens are stepped over."""
    advantages = torch.zeros_like(token_rewards)
    next_value = running = torch.zeros_like(token_rewards[:, 0])
    for position in reversed(range(token_rewards.shape[1])):
        counts = mask[:, position].bool()
        surprise = token_rewards[:, position] + gamma * next_value - values[:, position]
        running = torch.where(counts, surprise + gamma * lam * running, running)
        next_value = torch.where(counts, values[:, position], next_value)
        advantages[:, position] = running
    return whiten(advantages, mask), advantages + values
