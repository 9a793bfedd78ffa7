"""An fp32 model that will not change keeps its matrices in bfloat16 where that loses nothing.

Most checkpoints are saved in bfloat16, so a reference takes half the memory, and gives the same numbers.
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


def store_narrowly(reference: nn.Module, trained: nn.Module) -> None:
    """Only the matrices that train: the others are the policy's own. A tied one is the embeddings' too."""
    uses = Counter(id(weight) for _, weight in reference.named_parameters(remove_duplicate=False))
    for name in [name for name, layer in reference.named_modules() if type(layer) is nn.Linear]:
        layer, twin = reference.get_submodule(name), trained.get_submodule(name)
        assert isinstance(layer, nn.Linear)
        if twin.weight.requires_grad and layer.weight.dtype == torch.float32 and uses[id(layer.weight)] == 1:
            narrow = layer.weight.detach().bfloat16()
            if torch.equal(narrow.float(), layer.weight):
                reference.set_submodule(name, NarrowLinear(layer, narrow))
