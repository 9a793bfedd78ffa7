"""From a rollout's rewards to the advantage and the weight of every token."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.algorithms import advantages as estimators
from vlm_grpo.algorithms.averaging import masked_mean
from vlm_grpo.algorithms.importance import ImportanceOptions, importance_weights
from vlm_grpo.algorithms.kl import kl_estimate
from vlm_grpo.config.components import AdvantageConfig
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.rewards.catalog import metric_name

# The replies of a group share entropies up to rounding, and the mask must treat such tokens alike.
_SAME_ENTROPY = 1e-5


def padded(rows: Sequence[Any], dtype: torch.dtype = torch.float64) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


def assign_advantages(groups: Sequence[Group], config: AdvantageConfig, beta: float) -> dict[str, float]:
    completions, metrics = completions_of(groups), {}
    mask = padded([c.loss_mask for c in completions])
    rewards = padded([[0.0] * (len(c.token_ids) - 1) + [c.score.total] for c in completions])
    if config.kl_in_reward:
        old, reference = (
            padded([c.old_logprobs for c in completions]),
            padded([c.reference_logprobs for c in completions]),
        )
        kl = kl_estimate(old, reference, config.kl_penalty) * mask
        rewards -= beta * kl
        metrics["kl"] = float(masked_mean(kl, mask, dim=1).mean())
    if config.adv_estimator == "reinforce_plus_plus":
        scored = mask * padded([[c.has_reward] for c in completions])
        token_rewards = rewards + padded([_turn_reward_offsets(c) for c in completions])
        by_token = (
            _by_token(token_rewards, scored, config.gamma) * scored if scored.sum() > 1 else torch.zeros_like(mask)
        )
        _store(completions, "token_advantages", by_token)
        advantages = masked_mean(by_token, mask, dim=1)
    elif config.adv_estimator == "gdpo":
        advantages = _by_reward(groups, config).flatten()
    else:
        advantages = _group_advantages_of_scored(
            rewards.sum(dim=1).view(len(groups), -1), groups, config
        ).flatten()
    for completion, advantage in zip(completions, advantages.tolist(), strict=True):
        completion.advantage = advantage
    return metrics | {"advantage_abs": float(advantages.abs().mean())}


def keep_high_entropy_tokens(groups: Sequence[Group], entropies: Sequence[Sequence[float]], share: float) -> None:
    """Set the advantage of all other tokens to 0. The threshold is a quantile of the complete step's tokens."""
    completions = completions_of(groups)
    pairs = list(zip(completions, entropies, strict=True))
    ranked = sorted((value for one, row in pairs for value in compress(row, one.weights)), reverse=True)
    threshold = ranked[math.ceil(share * len(ranked)) - 1] - _SAME_ENTROPY if ranked else 0.0
    for one, row in pairs:
        advantages = one.token_advantages or [one.advantage] * len(row)
        one.token_advantages = [
            a if entropy >= threshold else 0.0 for a, entropy in zip(advantages, row, strict=True)
        ]


def assign_loss_weights(groups: Sequence[Group], config: AdvantageConfig) -> dict[str, float]:
    """Set each token's loss weight: its importance weight, or 0 if it is masked. Advantages are not changed."""
    completions, metrics = completions_of(groups), {}
    weights = mask = padded([c.loss_mask for c in completions])
    if config.rollout_is_threshold:
        options = ImportanceOptions(
            config.rollout_is_threshold,
            config.rollout_is_level,
            config.rollout_is_mode,
            config.rollout_is_mask_threshold,
            config.rollout_is_veto_threshold,
        )
        old, sampled = (
            padded([c.old_logprobs for c in completions]),
            padded([c.sampler_logprobs for c in completions]),
        )
        weights = importance_weights(old, sampled, mask, options)
        kept = weights > 0
        mean = masked_mean(weights, kept.double())
        metrics = {
            "rollout_is/mean": float(mean),
            "rollout_is/max": float(weights.max()),
            "rollout_is/eff_sample_size": float(mean**2 / masked_mean(weights**2, kept.double()).clamp(min=1e-30)),
            "rollout_is/masked_fraction": float(1 - kept.sum() / mask.sum()),
            "rollout_is/seq_masked_fraction": float((~kept.any(dim=1)).double().mean()),
        }
    if config.mask_truncated_completions:
        weights = weights * padded([[c.finished] for c in completions])
    if not all(c.has_reward for c in completions):
        weights = weights * padded([[c.has_reward] for c in completions])
    if weights is not mask:
        _store(completions, "loss_weights", weights)
    return metrics


def gap_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """How much the learner's and the sampler's log-probs differ, over the replies that the learner has scored."""
    scored = [completion for completion in completions_of(groups) if completion.old_logprobs]
    mask = padded([c.loss_mask for c in scored])
    old, sampled = padded([c.old_logprobs for c in scored]), padded([c.sampler_logprobs for c in scored])
    estimators_by_name = {"sampler_gap": "abs", "sampler_kl": "kl", "sampler_k3_kl": "k3"}
    return {
        name: float(masked_mean(kl_estimate(sampled, old, kind), mask))
        for name, kind in estimators_by_name.items()
    }


def _turn_reward_offsets(completion: Completion) -> list[float]:
    """Offsets that move each turn's reward from the last token of the episode to the last token of that turn."""
    moved = [0.0] * len(completion.token_ids)
    if completion.episode and not completion.failed:
        for span, reward in zip(completion.turn_spans, completion.episode.rewards, strict=True):
            moved[span.stop - 1] += reward
            moved[-1] -= reward
    return moved


def _by_token(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Per-token advantages, where observation tokens do not add to the discount.

    The sampled tokens are packed together to compute the returns, and then moved back to their positions.
    """
    order = mask.argsort(dim=1, descending=True, stable=True)
    advantages, _ = estimators.reinforce_advantages(rewards.gather(1, order), mask.gather(1, order), gamma)
    return torch.zeros_like(advantages).scatter(1, order, advantages)


def _by_reward(groups: Sequence[Group], config: AdvantageConfig) -> Tensor:
    names = [metric_name(reward) for reward in config.reward_funcs]
    weights = dict(zip(names, config.reward_weights or [1.0] * len(names), strict=True))
    weights = {"env": 1.0, "overlong": config.overlong_penalty_factor} | weights
    rewards = [
        [
            [c.score.parts.get(name, math.nan) if c.has_reward else math.nan for name in weights]
            for c in g.completions
        ]
        for g in groups
    ]
    by_reward = torch.tensor(rewards, dtype=torch.float64)
    return estimators.gdpo_advantages(
        by_reward, by_reward.new_tensor([*weights.values()]), config.advantage_epsilon
    )


def _group_advantages_of_scored(rewards: Tensor, groups: Sequence[Group], config: AdvantageConfig) -> Tensor:
    """Failed episodes and unscored replies get no advantage and are left out of their group's baseline."""
    if rewards.shape[1] == 1 and config.adv_estimator != "remax":  # distillation allows groups of one reply
        return torch.zeros_like(rewards)
    advantages = _by_group(rewards, groups, config)
    for index, group in enumerate(groups):
        scored = [number for number, completion in enumerate(group.completions) if completion.has_reward]
        if len(scored) < len(group.completions):
            advantages[index] = 0
            if len(scored) >= (1 if config.adv_estimator == "remax" else 2):
                advantages[index, scored] = _by_group(rewards[None, index, scored], [group], config)[0]
    return advantages


def _by_group(rewards: Tensor, groups: Sequence[Group], config: AdvantageConfig) -> Tensor:
    match config.adv_estimator:
        case "grpo":
            return estimators.grpo_advantages(rewards, config.advantage_epsilon)
        case "grpo_passk":
            return estimators.pass_at_k_advantages(rewards, config.advantage_epsilon)
        case "dr_grpo":
            return estimators.centred_advantages(rewards)
        case "rloo":
            return estimators.rloo_advantages(rewards)
        case "remax":
            return estimators.remax_advantages(rewards, rewards.new_tensor([g.greedy_reward for g in groups]))
    raise NotImplementedError(f"The estimator {config.adv_estimator} has no case in _by_group.")


def _store(completions: Sequence[Completion], field: str, rows: Tensor) -> None:
    for completion, row in zip(completions, rows.tolist(), strict=True):
        setattr(completion, field, row[: len(completion.token_ids)])
