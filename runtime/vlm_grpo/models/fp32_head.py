"""An output head that multiplies in fp32. In bfloat16, a logit near 20 is rounded to a multiple of 0.125."""

from typing import Any

import torch
from torch import Tensor, nn


class Fp32Head(nn.Linear):
    """Its weight stays the model's own, tied or not."""

    def __init__(self, head: Any) -> None:
        super().__init__(head.in_features, head.out_features, bias=False, device="meta")
        self.weight, self.bias = head.weight, head.bias
        self._copy: tuple[int, Tensor] | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            self._copy, weight = None, self.weight.float()
        else:  # decoding would otherwise convert it for every token
            if self._copy is None or self._copy[0] != self.weight._version:
                self._copy = (self.weight._version, self.weight.float())
            weight = self._copy[1]
        return nn.functional.linear(input.float(), weight, None if self.bias is None else self.bias.float())


def forget_converted_heads(model: nn.Module) -> None:
    """For engines, which change a weight's values without changing its version."""
    for module in model.modules():
        if isinstance(module, Fp32Head):
            module._copy = None
