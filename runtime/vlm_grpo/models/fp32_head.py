"""An output head that multiplies in fp32. In bfloat16, a logit near 20 is rounded to a multiple of 0.125."""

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
        if torch.is_grad_enabled():
            self._copy, weight = None, self.weight.float()
        else:  # cache the fp32 weight, or decoding would convert it for every token
            if self._copy is None or self._copy[0] != self.weight._version:
                self._copy = (self.weight._version, self.weight.float())
            weight = self._copy[1]
        return nn.functional.linear(input.float(), weight, None if self.bias is None else self.bias.float())


def forget_converted_heads(model: nn.Module) -> None:
    """Drops the cached fp32 weights.

    Sharded engines need this, because they change a weight's values without changing its `_version`.
    """
    for module in model.modules():
        if isinstance(module, Fp32Head):
            module._copy = None
