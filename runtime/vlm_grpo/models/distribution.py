"""The policy's distribution over the next token. The sampler, the learner and the reference all use it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TokenDistribution:
    temperature: float
    placeholder_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    min_length: int = 0

    def logprobs(self, logits: Tensor, reply_positions: Tensor) -> Tensor:
        """fp32 log-probabilities, from logits [tokens, vocabulary] and each token's position in its reply."""
        scaled = logits.to(torch.float32, copy=True)
        if self.temperature != 1:
            scaled.div_(self.temperature)
        # Fill one column at a time. A list of indices would be copied from the host, which a CUDA graph forbids.
        for token in self.placeholder_ids:
            scaled[:, token].fill_(-torch.inf)
        for token in self.end_ids if self.min_length else ():
            scaled[:, token].masked_fill_(reply_positions < self.min_length, -torch.inf)
        return scaled.log_softmax(dim=-1)

    def score(
        self, tokens: Tensor, logits: Tensor, reply_positions: Tensor, with_entropy: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        """The log-probability of one given token per row, and each row's entropy. Both are differentiable."""
        return _TokenScores.apply(logits, tokens[:, None], reply_positions, self, with_entropy)


class _TokenScores(torch.autograd.Function):
    """Overwrites the saved log-probs with the gradient. Plain autograd would allocate six tensors of that size."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        tokens: Tensor,
        reply_positions: Tensor,
        distribution: TokenDistribution,
        with_entropy: bool,
    ) -> tuple[Tensor, Tensor | None]:
        logprobs = distribution.logprobs(logits, reply_positions)
        # A masked token gives 0 times infinity, which counts as 0.
        entropy = -logprobs.exp().mul_(logprobs).nansum(dim=1) if with_entropy else None
        ctx.save_for_backward(logprobs, tokens, entropy)
        ctx.set_materialize_grads(False)
        ctx.temperature, ctx.dtype = distribution.temperature, logits.dtype
        return logprobs.gather(1, tokens)[:, 0], entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor, entropy_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        logprobs, tokens, entropy = ctx.saved_tensors
        gradient = gradient[:, None] / ctx.temperature
        factor = -gradient
        if entropy_gradient is not None:  # the entropy H has the gradient -p (log p + H)
            factor = logprobs.nan_to_num(torch.nan, neginf=0).add_(entropy[:, None])
            factor.mul_(-entropy_gradient[:, None] / ctx.temperature).sub_(gradient)
        return logprobs.exp_().mul_(factor).scatter_add_(1, tokens, gradient).to(ctx.dtype), None, None, None, None
