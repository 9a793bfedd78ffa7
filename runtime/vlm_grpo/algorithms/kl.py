"""Estimates of KL(policy, reference) from the sampled tokens, and the rule that adapts the KL coefficient."""

from torch import Tensor

from vlm_grpo.algorithms.losses import MAX_LOG_RATIO

_MAX_LOW_VARIANCE_KL = 10.0
_MAX_CORRECTION = 0.2


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: str) -> Tensor:
    difference = logprobs - reference_logprobs
    if estimator == "kl":
        return difference
    if estimator == "abs":
        return difference.abs()
    if estimator == "mse":
        return difference.square() / 2
    if estimator not in ("k3", "low_var_kl"):
        raise ValueError(f"Unknown KL estimator {estimator!r}.")
    exponent = (-difference).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    k3 = exponent.expm1() - exponent
    return k3 if estimator == "k3" else k3.clamp(max=_MAX_LOW_VARIANCE_KL)


def adapted_coefficient(coefficient: float, kl: float, target: float, completions: int, horizon: float) -> float:
    """The adaptive KL controller of Ziegler et al.

    The factor is at least 0.1. Otherwise a batch much larger than the horizon could flip the coefficient's sign.
    """
    error = min(max(kl / target - 1, -_MAX_CORRECTION), _MAX_CORRECTION)
    return coefficient * max(1 + error * completions / horizon, 0.1)
