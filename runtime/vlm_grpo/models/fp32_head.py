"""An output head whose logits are fp32. In bfloat16, a logit near 20 is rounded to a multiple of 0.125."""

from typing import Any

import torch
from torch import Tensor, nn


class Fp32Head(nn.Linear):
    """Uses the model's own weight, whether or not that weight is tied to the embeddings."""

    def __init__(self, head: Any) -> None:
        super().__init__(head.in_features, head.out_features, bias=False, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self._copy: tuple[int, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if _takes_out_dtype(input) and input.dtype == self.weight.dtype == torch.bfloat16:
            logits = _WideningLinear.apply(input.reshape(-1, self.in_features), self.weight)
            logits = logits.view(*input.shape[:-1], self.out_features)
            return logits if self.bias is None else logits + self.bias
        if torch.is_grad_enabled():
            self._copy, weight = None, self.weight.float()
        else:  # cache the fp32 weight, or decoding would convert it for every token
            if self._copy is None or self._copy[0] != self.weight._version:
                self._copy = (self.weight._version, self.weight.float())
            weight = self._copy[1]
        return nn.functional.linear(input.float(), weight, None if self.bias is None else self.bias.float())


def _takes_out_dtype(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.version.hip


class _WideningLinear(torch.autograd.Function):
    """Multiplies bf16 factors on the tensor cores, and returns the fp32 sums without rounding them.

    A product of two bf16 values is exact in fp32, so the logits are those of an fp32 head. torch has no derivative
    for `out_dtype`. The backward pass is that of a bf16 head: it rounds the logits' gradient to bf16.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor) -> Tensor:
        # Save the weight itself and not a view, because ZeRO-3 replaces its memory before the backward pass.
        ctx.save_for_backward(states, weight)
        return torch.mm(states, weight.T, out_dtype=torch.float32)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        states, weight = ctx.saved_tensors
        gradient = gradient.to(states.dtype)
        for_states, for_weight = ctx.needs_input_grad
        return (
            # This sum runs over the vocabulary. Without `out_dtype`, cuBLAS may round its partial sums to bf16.
            torch.mm(gradient, weight, out_dtype=torch.float32).to(states.dtype) if for_states else None,
            gradient.T @ states if for_weight else None,
        )


def forget_converted_heads(model: nn.Module) -> None:
    """Drops the cached fp32 weights.

    Sharded engines need this, because they change a weight's values without changing its `_version`.
    """
    for module in model.modules():
        if isinstance(module, Fp32Head):
            module._copy = None
