"""From a rollout's rewards to the advantage and the weight of every token.

All ranks call these functions together. Each rank computes the per-token values of the groups that it owns.
"""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vlm_grpo.algorithms import advantages as estimators
from vlm_grpo.algorithms.averaging import WHITENING_EPSILON, masked_mean
from vlm_grpo.algorithms.importance import ImportanceOptions, importance_weights
from vlm_grpo.algorithms.kl import kl_estimate
from vlm_grpo.config.components import AdvantageConfig
from vlm_grpo.models.group import Completion, Group, completions_of
from vlm_grpo.rewards.catalog import metric_name
from vlm_grpo.rollout.owners import Owners

# The replies of a group share entropies up to rounding, and the mask must treat such tokens alike.
_SAME_ENTROPY = 1e-5


_ONE_PROCESS = Owners()


def padded(rows: Sequence[Any], dtype: torch.dtype = torch.float64) -> Tensor:
    table = np.zeros((len(rows), max(map(len, rows), default=1)))
    for number, row in enumerate(rows):
        table[number, : len(row)] = row
    return torch.from_numpy(table).to(dtype)


def assign_advantages(
    groups: Sequence[Group], config: AdvantageConfig, beta: float, owners: Owners = _ONE_PROCESS
) -> dict[str, float]:
    completions, metrics = completions_of(groups), {}
    rewards = torch.tensor([[c.score.total for c in group.completions] for group in groups], dtype=torch.float64)
    if config.kl_in_reward:
        sums = owners.by_group(groups, lambda group: _kl(group.completions, config).sum(dim=1).tolist())
        kl = rewards.new_tensor(sums)
        rewards -= beta * kl
        metrics["kl"] = float(
            (kl.flatten() / kl.new_tensor([max(1, c.summary.sampled) for c in completions])).mean()
        )
    if config.adv_estimator == "reinforce_plus_plus":
        return metrics | _assign_by_token(groups, config, beta, owners)
    if config.adv_estimator == "gdpo":
        advantages = _by_reward(groups, config).flatten()
    else:
        advantages = _group_advantages_of_scored(rewards, groups, config).flatten()
    for completion, advantage in zip(completions, advantages.tolist(), strict=True):
        completion.advantage = advantage
    return metrics | {"advantage_abs": float(advantages.abs().mean())}


def _kl(completions: Sequence[Completion], config: AdvantageConfig) -> Tensor:
    old, reference = (
        padded([c.old_logprobs for c in completions]),
        padded([c.reference_logprobs for c in completions]),
    )
    return kl_estimate(old, reference, config.kl_penalty) * padded([c.loss_mask for c in completions])


def _assign_by_token(
    groups: Sequence[Group], config: AdvantageConfig, beta: float, owners: Owners
) -> dict[str, float]:
    """Reinforce++: the discounted returns, whitened over the complete step."""
    own = completions_of(owners.own(groups))
    mask = padded([c.loss_mask for c in own])
    scored = mask * padded([[c.has_reward] for c in own])
    rewards = padded([[0.0] * (len(c.token_ids) - 1) + [c.score.total] for c in own])
    rewards += padded([_turn_reward_offsets(c) for c in own]) - (
        beta * _kl(own, config) if config.kl_in_reward else 0
    )
    returns = _returns(rewards, scored, config.gamma)
    count, total = owners.sums(scored.sum(), (returns * scored).sum())
    centred = (returns - total / max(count, 1)) * scored
    (squares,) = owners.sums(centred.square().sum())
    by_token = centred / math.sqrt(squares / max(count - 1, 1) + WHITENING_EPSILON)
    _store(own, "token_advantages", by_token)
    advantages = masked_mean(by_token, mask, dim=1)
    for completion, advantage in zip(own, advantages.tolist(), strict=True):
        completion.advantage = advantage
    return {"advantage_abs": owners.sums(advantages.abs().sum())[0] / len(completions_of(groups))}


def keep_high_entropy_tokens(
    groups: Sequence[Group], entropies: Sequence[Sequence[float]], share: float, owners: Owners = _ONE_PROCESS
) -> None:
    """Set the advantage of all other tokens to 0. The threshold is a quantile of the complete step's tokens."""
    pairs = list(zip(completions_of(owners.own(groups)), entropies, strict=True))
    own = np.array([value for one, row in pairs for value in compress(row, one.weights)], np.float32)
    threshold = _highest(np.sort(own.clip(0)), share, owners) - _SAME_ENTROPY
    for one, row in pairs:
        advantages = one.token_advantages or [one.advantage] * len(row)
        one.token_advantages = [
            a if entropy >= threshold else 0.0 for a, entropy in zip(advantages, row, strict=True)
        ]


def _highest(ordered: NDArray[np.float32], share: float, owners: Owners) -> float:
    """The lowest value among the highest `share` of all ranks' values, which must not be negative.

    Such numbers have the same order as their bits, so a bisection finds it exactly, and no value leaves its rank.
    """
    wanted, bits = math.ceil(share * owners.sums(len(ordered))[0]), ordered.view(np.int32)
    low, high = 0, 2**31 - 1 if wanted else 0
    while low < high:
        middle = (low + high + 1) // 2
        (at_least,) = owners.sums(len(bits) - np.searchsorted(bits, middle))
        low, high = (middle, high) if at_least >= wanted else (low, middle - 1)
    return float(np.int32(low).view(np.float32))


def assign_loss_weights(
    groups: Sequence[Group], config: AdvantageConfig, owners: Owners = _ONE_PROCESS
) -> dict[str, float]:
    """Set each token's loss weight: its importance weight, or 0 if it is masked. Advantages are not changed."""
    own, metrics = completions_of(owners.own(groups)), {}
    lacks_rewards = not all(c.has_reward for c in completions_of(groups))
    weighs_now = config.rollout_is_threshold and not config.weighs_in_loss
    if not (weighs_now or config.mask_truncated_completions or lacks_rewards):
        return {}
    weights = mask = padded([c.loss_mask for c in own])
    if weighs_now:
        weights = weights_for_sampler(own, config)
        metrics = _weight_metrics(weights, mask, owners)
    counts = [c.has_reward and (c.finished or not config.mask_truncated_completions) for c in own]
    _store(own, "loss_weights", weights * padded([[one] for one in counts]))
    return metrics


def weights_for_sampler(completions: Sequence[Completion], config: AdvantageConfig) -> Tensor:
    """The importance weights from the sampler's log-probs to the learner's old ones."""
    options = ImportanceOptions(
        config.rollout_is_threshold,
        config.rollout_is_level,
        config.rollout_is_mode,
        config.rollout_is_mask_threshold,
        config.rollout_is_veto_threshold,
    )
    old, sampled = padded([c.old_logprobs for c in completions]), padded([c.sampler_logprobs for c in completions])
    return importance_weights(old, sampled, padded([c.loss_mask for c in completions]), options)


def metrics_of_weights_in_loss(
    groups: Sequence[Group], config: AdvantageConfig, owners: Owners
) -> dict[str, float]:
    """Call after the update. Covers the replies that the learner has scored."""
    scored = [completion for completion in completions_of(owners.own(groups)) if completion.old_logprobs]
    return _weight_metrics(weights_for_sampler(scored, config), padded([c.loss_mask for c in scored]), owners)


def _weight_metrics(weights: Tensor, mask: Tensor, owners: Owners) -> dict[str, float]:
    is_kept = weights > 0
    kept, tokens, total, squares, replies, rejected = owners.sums(
        is_kept.sum(), mask.sum(), weights.sum(), weights.square().sum(), len(mask), (~is_kept.any(dim=1)).sum()
    )
    mean = total / max(kept, 1)
    return {
        "rollout_is/mean": mean,
        "rollout_is/max": owners.mesh.world.reduce([float(weights.max()) if len(weights) else 0.0], "max")[0],
        "rollout_is/eff_sample_size": mean**2 / max(squares / max(kept, 1), 1e-30),
        "rollout_is/masked_fraction": 1 - kept / tokens,
        "rollout_is/seq_masked_fraction": rejected / replies,
    }


def gap_metrics(groups: Sequence[Group], owners: Owners = _ONE_PROCESS) -> dict[str, float]:
    """How much the learner's and the sampler's log-probs differ, over the replies that the learner has scored."""
    scored = [completion for completion in completions_of(owners.own(groups)) if completion.old_logprobs]
    mask = padded([c.loss_mask for c in scored])
    old, sampled = padded([c.old_logprobs for c in scored]), padded([c.sampler_logprobs for c in scored])
    kinds = {"sampler_gap": "abs", "sampler_kl": "kl", "sampler_k3_kl": "k3"}
    tokens, *sums = owners.sums(
        mask.sum(), *((kl_estimate(sampled, old, kind) * mask).sum() for kind in kinds.values())
    )
    return {name: total / max(tokens, 1) for name, total in zip(kinds, sums, strict=True)}


def _turn_reward_offsets(completion: Completion) -> list[float]:
    """Offsets that move each turn's reward from the last token of the episode to the last token of that turn."""
    moved = [0.0] * len(completion.token_ids)
    if completion.episode and not completion.failed:
        for span, reward in zip(completion.turn_spans, completion.episode.rewards, strict=True):
            moved[span.stop - 1] += reward
            moved[-1] -= reward
    return moved


def _returns(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Per-token returns, where observation tokens do not add to the discount.

    The sampled tokens are packed together to compute the returns, and then moved back to their positions.
    """
    order = mask.argsort(dim=1, descending=True, stable=True)
    _, returns = estimators.reinforce_advantages(rewards.gather(1, order), mask.gather(1, order), gamma)
    return torch.zeros_like(returns).scatter(1, order, returns)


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
