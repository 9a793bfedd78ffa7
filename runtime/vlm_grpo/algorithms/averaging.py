"""Averages over tokens, for tensors of shape [replies, tokens]."""

from torch import Tensor

_EPS = WHITENING_EPSILON = 1e-8


def masked_mean(values: Tensor, mask: Tensor, dim: int | None = None) -> Tensor:
    return (values * mask).sum(dim) / mask.sum(dim).clamp(min=_EPS)


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    centred = values - masked_mean(values, mask)
    variance = (centred.square() * mask).sum() / (mask.sum() - 1).clamp(min=1)
    return centred / (variance + _EPS).sqrt() * mask


def token_shares(mask: Tensor, mode: str, tokens: float, completions: float) -> Tensor:
    """Each token's share of the loss.

    `tokens` and `completions` are counted over the complete update, so the result does not depend on how the
    update is split into micro-batches.
    """
    if mode == "token":
        return mask / max(tokens, 1)
    if mode == "seq":
        return mask / mask.sum(dim=1, keepdim=True).clamp(min=1) / max(completions, 1)
    raise ValueError(f"Unknown averaging {mode!r}: use 'token' or 'seq'.")
