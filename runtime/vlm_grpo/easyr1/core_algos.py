"""Replaces EasyR1's `verl.trainer.core_algos`. Tensors have the shape [batch, response length]."""

from collections import defaultdict
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.algorithms import advantages as estimators
from vlm_grpo.algorithms.averaging import masked_mean, token_shares
from vlm_grpo.algorithms.kl import adapted_coefficient, kl_estimate
from vlm_grpo.algorithms.losses import LossOptions, policy_loss

Estimate = Callable[..., tuple[Tensor, Tensor]]


class AdvantageEstimator(str, Enum):  # noqa: UP042 - a StrEnum would print differently from EasyR1's enum
    GAE = "gae"
    GRPO = "grpo"
    GRPO_PASSK = "grpo_passk"
    REINFORCE_PLUS_PLUS = "reinforce_plus_plus"
    REMAX = "remax"
    RLOO = "rloo"


ADV_ESTIMATOR_MAP: dict[str, Estimate] = {}


def register_adv_estimator(name: AdvantageEstimator | str) -> Callable[[Estimate], Estimate]:
    def register(function: Estimate) -> Estimate:
        estimate = ADV_ESTIMATOR_MAP[getattr(name, "value", name)] = torch.no_grad()(function)
        return estimate

    return register


def compute_advantage_return(name: AdvantageEstimator | str, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return ADV_ESTIMATOR_MAP[getattr(name, "value", name)](**kwargs)


@register_adv_estimator(AdvantageEstimator.GAE)
def compute_gae_advantage_return(
    token_level_rewards: Tensor, values: Tensor, response_mask: Tensor, gamma: float, lam: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return estimators.gae_advantages(token_level_rewards, values, response_mask, gamma, lam)


@register_adv_estimator(AdvantageEstimator.GRPO)
def compute_grpo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, eps: float = 1e-6, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return _within_groups(partial(estimators.grpo_advantages, eps=eps), token_level_rewards, response_mask, index)


@register_adv_estimator(AdvantageEstimator.GRPO_PASSK)
def compute_grpo_passk_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, eps: float = 1e-6, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return _within_groups(
        partial(estimators.pass_at_k_advantages, eps=eps), token_level_rewards, response_mask, index
    )


@register_adv_estimator(AdvantageEstimator.RLOO)
def compute_rloo_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, index: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return _within_groups(estimators.rloo_advantages, token_level_rewards, response_mask, index)


@register_adv_estimator(AdvantageEstimator.REINFORCE_PLUS_PLUS)
def compute_reinforce_plus_plus_outcome_advantage(
    token_level_rewards: Tensor, response_mask: Tensor, gamma: float, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    return estimators.reinforce_advantages(token_level_rewards, response_mask, gamma)


@register_adv_estimator(AdvantageEstimator.REMAX)
def compute_remax_outcome_advantage(
    token_level_rewards: Tensor, reward_baselines: Tensor, response_mask: Tensor, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    advantages = estimators.remax_advantages(token_level_rewards.sum(-1, keepdim=True), reward_baselines)
    return advantages * response_mask, (token_level_rewards * response_mask).flip(-1).cumsum(-1).flip(-1)


def compute_kl(log_probs: Tensor, ref_log_probs: Tensor, kl_penalty: str) -> Tensor:
    """With `kl_penalty="full"`, pass the log-probs of the complete vocabulary, on the last axis."""
    log_probs, ref_log_probs = log_probs.float(), ref_log_probs.float()
    if kl_penalty == "full":
        return (log_probs.exp() * (log_probs - ref_log_probs)).sum(-1)
    if kl_penalty not in ("kl", "abs", "mse", "low_var_kl"):
        raise NotImplementedError(f"Unknown KL penalty {kl_penalty!r}.")  # the type that EasyR1's callers catch
    return kl_estimate(log_probs, ref_log_probs, kl_penalty)


def compute_rewards(
    token_level_scores: Tensor, log_probs: Tensor, ref_log_probs: Tensor, kl_ratio: float
) -> Tensor:
    return token_level_scores - kl_ratio * kl_estimate(log_probs, ref_log_probs, "kl")


class KLController:
    def __init__(self, init_kl_coef: float) -> None:
        self.kl_coef = init_kl_coef

    def update(self, current_kl: float, n_steps: int) -> None:
        """Called after each batch. `current_kl` is the batch's mean KL, and `n_steps` is its number of replies."""


class FixedKLController(KLController):
    """Keeps the KL coefficient constant."""


class AdaptiveKLController(KLController):
    def __init__(self, init_kl_coef: float, target_kl: float, horizon: float) -> None:
        super().__init__(init_kl_coef)
        self.target, self.horizon = target_kl, horizon

    def update(self, current_kl: float, n_steps: int) -> None:
        self.kl_coef = adapted_coefficient(self.kl_coef, current_kl, self.target, n_steps, self.horizon)


def get_kl_controller(algorithm_config: Any) -> KLController:
    config = algorithm_config
    if config.kl_type == "fixed":
        return FixedKLController(config.kl_coef)
    if config.kl_type == "adaptive" and config.kl_horizon > 0:
        return AdaptiveKLController(config.kl_coef, config.kl_target, config.kl_horizon)
    raise ValueError("kl_type must be 'fixed', or 'adaptive' with a positive kl_horizon.")


def average_loss(values: Tensor, mask: Tensor, mode: str, eps: float = 1e-8) -> Tensor:
    return (values * token_shares(mask.to(values.dtype), mode, float(mask.sum()) + eps, len(mask))).sum()


def compute_policy_loss(
    old_log_probs: Tensor,
    log_probs: Tensor,
    advantages: Tensor,
    response_mask: Tensor,
    clip_ratio_low: float,
    clip_ratio_high: float,
    clip_ratio_dual: float,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
    loss_type: str = "default",
    loss_avg_mode: str = "token",
    **kwargs: Any,
) -> tuple[Tensor, dict[str, float]]:
    options = LossOptions(loss_type, clip_ratio_low, clip_ratio_high, clip_ratio_dual, tau_positive, tau_negative)
    tokens = policy_loss(log_probs, old_log_probs, advantages, response_mask, options)
    metrics = {
        "ppo_kl": masked_mean(old_log_probs - log_probs, response_mask),
        "entropy_loss": average_loss(-log_probs, response_mask, loss_avg_mode),
    }
    if loss_type not in ("cispo", "sapo"):
        metrics["pg_clipfrac_higher"] = masked_mean(tokens.clipped.float(), response_mask)
        metrics["pg_clipfrac_lower"] = masked_mean(tokens.dual_clipped.float(), response_mask)
    return average_loss(tokens.losses, response_mask, loss_avg_mode), {k: v.item() for k, v in metrics.items()}


def compute_value_loss(
    vpreds: Tensor,
    returns: Tensor,
    values: Tensor,
    response_mask: Tensor,
    cliprange_value: float,
    loss_avg_mode: str,
) -> tuple[Tensor, dict[str, float]]:
    plain = (vpreds - returns).square()
    clipped = (vpreds.clamp(values - cliprange_value, values + cliprange_value) - returns).square()
    metrics = {
        "vf_clipfrac": masked_mean((plain < clipped).float(), response_mask).item(),
        "vpred_mean": masked_mean(vpreds, response_mask).item(),
    }
    return average_loss(torch.max(plain, clipped), response_mask, loss_avg_mode) / 2, metrics


def _within_groups(
    estimator: Callable[[Tensor], Tensor], token_rewards: Tensor, mask: Tensor, index: Any
) -> tuple[Tensor, Tensor]:
    members = defaultdict(list)
    for row, group in enumerate(index.tolist() if hasattr(index, "tolist") else index):
        members[group].append(row)
    scores = token_rewards.sum(-1)
    for rows in members.values():
        if len(rows) < 2:
            raise AssertionError("This estimator needs at least two responses in each group.")
        scores[rows] = estimator(scores[rows][None])[0]
    advantages = scores[:, None] * mask
    return advantages, advantages
