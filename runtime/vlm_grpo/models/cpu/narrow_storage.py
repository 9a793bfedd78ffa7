"""Stores the matrices of a frozen fp32 model in bfloat16, if the conversion is exact.

Most checkpoints are saved in bfloat16. The reference model then takes half the memory and computes the same
results.
"""

from collections import Counter

import torch
from torch import Tensor, nn


class NarrowLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, weight: Tensor) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight, self.bias = nn.Parameter(weight, requires_grad=False), layer.bias

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight.float(), self.bias)


def store_in_bf16(reference: nn.Module, trained: nn.Module) -> None:
    """Converts only the matrices that the policy trains, because the reference shares the others with the policy.

    A tied matrix is not converted, because the embeddings use it too.
    """
    uses = Counter(id(weight) for _, weight in reference.named_parameters(remove_duplicate=False))
    for name in [name for name, layer in reference.named_modules() if type(layer) is nn.Linear]:
        layer, other = reference.get_submodule(name), trained.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        if other.weight.requires_grad and layer.weight.dtype == torch.float32 and uses[id(layer.weight)] == 1:
            narrow = layer.weight.detach().bfloat16()
            if torch.equal(narrow.float(), layer.weight):
                reference.set_submodule(name, NarrowLinear(layer, narrow))
