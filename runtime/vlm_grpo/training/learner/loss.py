"""The loss of one micro-batch, and the metrics that are averaged in the same way."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlm_grpo.algorithms.averaging import token_shares
from vlm_grpo.algorithms.kl import kl_estimate
from vlm_grpo.algorithms.losses import LossOptions, policy_loss
from vlm_grpo.config.components import LossConfig
from vlm_grpo.models.group import Completion
from vlm_grpo.models.logprobs import TokenScores
from vlm_grpo.training.learner.advantages import padded

# Limits the effect of a token that one of the two models finds almost impossible.
_MAX_TEACHER_GAP = 10.0


def loss_terms(
    completions: Sequence[Completion],
    scores: TokenScores,
    counts: tuple[int, int],
    config: LossConfig,
    beta: float | None,
    importance: Tensor | None = None,
) -> dict[str, Tensor]:
    """`counts` holds the tokens and the replies of the complete update. With `beta` None, there is no KL term.

    `importance` holds importance weights that the replies' own weights do not include yet.
    """
    logprobs = scores.logprobs

    def tensor(rows: Sequence[Any]) -> Tensor:
        return padded(rows, torch.float32).to(logprobs.device)

    weights = tensor([c.weights for c in completions])
    mask = (weights > 0).float()
    weights = weights if importance is None else weights * importance.to(weights)
    shares = token_shares(mask, config.loss_avg_mode, *counts)
    if config.supervised:
        assert scores.entropies is not None
        return {"loss": -(logprobs * shares).sum(), "entropy": (scores.entropies * shares).sum()}
    terms = {}
    old_logprobs = tensor([c.old_logprobs for c in completions])
    advantages = tensor([c.token_advantages or [c.advantage] * len(c.token_ids) for c in completions])
    if config.teacher_model:
        gaps = old_logprobs - tensor([c.teacher_logprobs for c in completions])
        terms["teacher_kl"] = (gaps * shares).sum()
        advantages = advantages - config.teacher_kl_coef * gaps.clamp(-_MAX_TEACHER_GAP, _MAX_TEACHER_GAP)
    tokens = policy_loss(logprobs, old_logprobs, advantages, mask, _options(config))
    terms["loss"] = (tokens.losses * weights * shares).sum()
    terms["clip_ratio"] = ((tokens.clipped | tokens.dual_clipped) * shares).sum()
    if beta is not None:
        kl = kl_estimate(logprobs, tensor([c.reference_logprobs for c in completions]), config.kl_penalty)
        terms["kl"] = (kl * shares).sum()
        terms["loss"] = terms["loss"] + beta * terms["kl"]
    if config.entropy_coef:
        assert scores.entropies is not None
        terms["loss"] = terms["loss"] - config.entropy_coef * (scores.entropies * shares).sum()
    return terms


def _options(config: LossConfig) -> LossOptions:
    return LossOptions(
        config.loss_type,
        config.epsilon,
        config.epsilon_high,
        config.clip_ratio_dual,
        config.tau_positive,
        config.tau_negative,
        (config.log_prob_diff_min, config.log_prob_diff_max),
    )
