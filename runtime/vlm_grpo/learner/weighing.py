"""From a rollout's rewards to the advantage and the weight of every token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlm_grpo.algorithms import advantages as estimators
from vlm_grpo.algorithms.averaging import masked_mean
from vlm_grpo.algorithms.importance import ImportanceOptions, importance_weights
from vlm_grpo.algorithms.kl import kl_estimate
from vlm_grpo.config.schema import Settings
from vlm_grpo.rollout.group import Completion, Group, completions_of


def padded(rows: Sequence[Any], dtype: torch.dtype = torch.float64) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=dtype) for row in rows], batch_first=True)


def assign_advantages(groups: Sequence[Group], settings: Settings, beta: float) -> dict[str, float]:
    completions, metrics = completions_of(groups), {}
    mask = padded([c.loss_mask for c in completions])
    rewards = padded([[0.0] * (len(c.token_ids) - 1) + [c.score.total] for c in completions])
    if settings.kl_in_reward:
        old, reference = (
            padded([c.old_logprobs for c in completions]),
            padded([c.reference_logprobs for c in completions]),
        )
        kl = kl_estimate(old, reference, settings.kl_penalty) * mask
        rewards -= beta * kl
        metrics["kl"] = float(masked_mean(kl, mask, dim=1).mean())
    if settings.adv_estimator == "reinforce_plus_plus":
        scored = mask * padded([[c.has_reward] for c in completions])
        paid = rewards + padded([_paid_earlier(c) for c in completions])
        by_token = _by_token(paid, scored, settings.gamma) * scored if scored.sum() > 1 else torch.zeros_like(mask)
        _store(completions, "token_advantages", by_token)
        advantages = masked_mean(by_token, mask, dim=1)
    else:
        advantages = _among_the_scored(rewards.sum(dim=1).view(len(groups), -1), groups, settings).flatten()
    for completion, advantage in zip(completions, advantages.tolist(), strict=True):
        completion.advantage = advantage
    return metrics | {"advantage_abs": float(advantages.abs().mean())}


def assign_loss_weights(groups: Sequence[Group], settings: Settings) -> dict[str, float]:
    """Importance weights, and zeros for what is rejected. Advantages stay as they are."""
    completions, metrics = completions_of(groups), {}
    weights = mask = padded([c.loss_mask for c in completions])
    if settings.rollout_is_threshold:
        options = ImportanceOptions(
            settings.rollout_is_threshold,
            settings.rollout_is_level,
            settings.rollout_is_mode,
            settings.rollout_is_mask_threshold,
            settings.rollout_is_veto_threshold,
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
    if settings.mask_truncated_completions:
        weights = weights * padded([[c.finished] for c in completions])
    if not all(c.has_reward for c in completions):
        weights = weights * padded([[c.has_reward] for c in completions])
    if weights is not mask:
        _store(completions, "loss_weights", weights)
    return metrics


def gap_metrics(groups: Sequence[Group]) -> dict[str, float]:
    """How far the learner's log-probs lie from the sampler's, over the completions that it has scored."""
    scored = [completion for completion in completions_of(groups) if completion.old_logprobs]
    mask = padded([c.loss_mask for c in scored])
    old, sampled = padded([c.old_logprobs for c in scored]), padded([c.sampler_logprobs for c in scored])
    estimators_by_name = {"sampler_gap": "abs", "sampler_kl": "kl", "sampler_k3_kl": "k3"}
    return {
        name: float(masked_mean(kl_estimate(sampled, old, kind), mask))
        for name, kind in estimators_by_name.items()
    }


def _paid_earlier(completion: Completion) -> list[float]:
    """Moves each turn's reward from the episode's last token to the turn's own."""
    moved = [0.0] * len(completion.token_ids)
    if completion.episode and not completion.failed:
        for span, reward in zip(completion.turn_spans, completion.episode.rewards, strict=True):
            moved[span.stop - 1] += reward
            moved[-1] -= reward
    return moved


def _by_token(rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Returns pass over observations, undiscounted: the sampled tokens are moved together, and back."""
    order = mask.argsort(dim=1, descending=True, stable=True)
    advantages, _ = estimators.reinforce_advantages(rewards.gather(1, order), mask.gather(1, order), gamma)
    return torch.zeros_like(advantages).scatter(1, order, advantages)


def _among_the_scored(rewards: Tensor, groups: Sequence[Group], settings: Settings) -> Tensor:
    """Failed episodes and unscored replies get no advantage and are left out of their group's baseline."""
    advantages = _by_group(rewards, groups, settings)
    for index, group in enumerate(groups):
        scored = [number for number, completion in enumerate(group.completions) if completion.has_reward]
        if len(scored) < len(group.completions):
            advantages[index] = 0
            if len(scored) >= (1 if settings.adv_estimator == "remax" else 2):
                advantages[index, scored] = _by_group(rewards[None, index, scored], [group], settings)[0]
    return advantages


def _by_group(rewards: Tensor, groups: Sequence[Group], settings: Settings) -> Tensor:
    match settings.adv_estimator:
        case "grpo_passk":
            return estimators.pass_at_k_advantages(rewards, settings.advantage_epsilon)
        case "dr_grpo":
            return estimators.centred_advantages(rewards)
        case "rloo":
            return estimators.rloo_advantages(rewards)
        case "remax":
            return estimators.remax_advantages(rewards, rewards.new_tensor([g.greedy_reward for g in groups]))
    return estimators.grpo_advantages(rewards, settings.advantage_epsilon)


def _store(completions: Sequence[Completion], field: str, rows: Tensor) -> None:
    for completion, row in zip(completions, rows.tolist(), strict=True):
        setattr(completion, field, row[: len(completion.token_ids)])
