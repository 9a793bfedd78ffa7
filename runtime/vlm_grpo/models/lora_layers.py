"""How LoRA layers compute: in the model's precision, and in decoding with few kernels.

The adapter is never merged into the frozen weights. In bf16, merging rounds away a small update, and unmerging
does not restore the frozen weights.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear

# Layers of one module that usually get the same input. `_DecodingGroup` checks that they really do.
_SAME_INPUT = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)


class LoraLinear(lora.Linear):
    """Casts the adapter's fp32 weights to the model's precision. peft casts every input to fp32 instead."""

    @property
    def factors(self) -> tuple[Any, Any, float]:
        """The layers A and B, and the scale of their product."""
        return self.lora_A["default"], self.lora_B["default"], self.scaling["default"]

    def forward(self, x: Tensor) -> Tensor:
        down, up, scale = self.factors
        # ZeRO-3 gathers a layer's weight in a hook, so it needs peft's calls of each layer. It has already cast
        # the adapter to the model's precision.
        if self.disable_adapters or down._forward_pre_hooks:
            return super().forward(x)
        rows = x.reshape(-1, x.shape[-1])  # autograd would copy the gradient of a view that changes in place
        result = self.base_layer(rows)
        result.addmm_(linear(rows, down.weight.to(x.dtype)), (up.weight * scale).to(x.dtype).T)
        return result.view(*x.shape[:-1], result.shape[-1])


def compute_in_model_precision(model: nn.Module) -> None:
    """Changes the class of each layer that peft has added. Weights, their names and saved files stay peft's."""
    for layer in model.modules():
        if type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear:
            layer.__class__ = LoraLinear


@contextmanager
def grouped_adapters(modules: Iterable[tuple[str, nn.Module]], dtype: torch.dtype) -> Iterator[None]:
    """Speeds up the decoding steps of the LoRA layers among `modules`. Use this only without gradients.

    The adapters are copied on entry, so a recorded step must not be replayed after the context ends.
    """
    groups: dict[tuple[Any, ...], list[Any]] = defaultdict(list)
    for name, layer in modules:
        # The weights of an inference copy are not contiguous while they are placeholders.
        if (
            isinstance(layer, LoraLinear)
            and not layer.disable_adapters
            and layer.factors[0].weight.is_contiguous()
        ):
            parent, _, own = name.rpartition(".")
            siblings = next((names for names in _SAME_INPUT if own in names), own)
            groups[parent, siblings, layer.in_features].append(layer)
    try:
        for layers in groups.values():
            group = _DecodingGroup(layers, dtype)
            for index, layer in enumerate(layers):
                vars(layer)["forward"] = partial(group.forward, index)
        yield
    finally:
        for layers in groups.values():
            for layer in layers:
                vars(layer).pop("forward", None)


class _DecodingGroup:
    """LoRA layers with the same input. One product with their stacked A matrices serves all of them.

    If the frozen layers are plain, a second product gives all the adapters' outputs, and each frozen layer adds
    its product to those in place. The whole group then costs two more kernels than it does without LoRA. A frozen
    layer with a kernel of its own cannot add in place, so there each adapter needs its own second product.
    """

    @torch.no_grad()
    def __init__(self, layers: Sequence[LoraLinear], dtype: torch.dtype) -> None:
        self._layers = layers
        downs, ups, scales = zip(*(layer.factors for layer in layers), strict=True)
        bases = [layer.base_layer for layer in layers]
        self._down = torch.cat([down.weight for down in downs]).to(dtype)
        self._ups = [(up.weight * scale).to(dtype) for up, scale in zip(ups, scales, strict=True)]
        self._adds_in_place = all(type(base) is nn.Linear and "forward" not in vars(base) for base in bases)
        self._widths = [up.shape[0 if self._adds_in_place else 1] for up in self._ups]
        if self._adds_in_place:
            self._ups = [torch.block_diag(*self._ups)]
            biases = [self._down.new_zeros(b.out_features) if b.bias is None else b.bias for b in bases]
            self._bias = None if all(base.bias is None for base in bases) else torch.cat(biases)
        self._input: Tensor | None = None
        self._unused: dict[int, Tensor] = {}  # each layer's part of the shared products for `_input`

    def forward(self, index: int, x: Tensor) -> Tensor:
        layer = self._layers[index]
        if x.ndim != 3 or x.shape[1] != 1:  # a prefill, which computes exactly as the learner does
            return LoraLinear.forward(layer, x)
        rows = x[:, 0]
        if x is not self._input or index not in self._unused:
            self._input, self._unused = x, dict(enumerate(self._shared_products(rows).split(self._widths, dim=1)))
        part = self._unused.pop(index)
        if not self._unused:
            self._input = None
        if self._adds_in_place:
            return part.addmm_(rows, layer.base_layer.weight.T)[:, None]
        return layer.base_layer(rows).addmm_(part, self._ups[index].T)[:, None]

    def _shared_products(self, rows: Tensor) -> Tensor:
        hidden = linear(rows, self._down)
        return linear(hidden, self._ups[0], self._bias) if self._adds_in_place else hidden
