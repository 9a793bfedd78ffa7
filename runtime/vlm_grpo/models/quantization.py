"""QLoRA's frozen weights: bitsandbytes' NF4 format, with one fp32 scale per 64 weights (4.5 bits per weight).

A checkpoint holds only the adapter, so resuming, evaluating and exporting quantize the base model again. They must
get the same weights on every machine. So weights are always quantized on the CPU and from their bf16 values. The
scales are not quantized, because that takes a mean whose rounding depends on the number of threads.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.core.findings import InputError, MissingDependency, describe
from vlm_grpo.models.families.base import ModelFamily

QUANT_TYPE, BLOCK_SIZE = "nf4", 64
_MIN_OUTPUTS = 64  # a narrower layer is a gate, which saves almost no memory and is sensitive to rounding


@cache
def bitsandbytes() -> Any:
    try:
        import bitsandbytes
    except (ImportError, OSError, RuntimeError) as error:
        message = (
            f"A 4-bit base model needs the package bitsandbytes, which cannot be imported ({describe(error)})"
        )
        fix = "Run `pip install bitsandbytes`, or install vlm-grpo with the extra `qlora`."
        raise MissingDependency("dependency-missing", message, fix) from error
    return bitsandbytes


class QuantizedLinear(nn.Module):
    """A frozen linear layer in 4 bits.

    bitsandbytes' own Linear4bit is not used. On some CPUs, its first pass without gradients repacks the weight
    into a format that has no backward pass.
    """

    scales: Tensor

    def __init__(self, weight: Tensor, bias: nn.Parameter | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        self.dtype = weight.dtype
        packed, state = bitsandbytes().functional.quantize_4bit(
            weight.detach().bfloat16(), blocksize=BLOCK_SIZE, quant_type=QUANT_TYPE
        )
        self.packed, self.bias = nn.Parameter(packed, requires_grad=False), bias
        self.register_buffer("scales", state.absmax, persistent=False)

    @property
    def weight(self) -> Tensor:
        """The values that this layer multiplies by, in a new tensor."""
        return bitsandbytes().functional.dequantize_4bit(self.packed, self._state())

    def forward(self, input: Tensor) -> Tensor:
        return bitsandbytes().matmul_4bit(input, self.packed, self._state(), bias=self.bias)

    def _state(self) -> Any:
        shape = torch.Size((self.out_features, self.in_features))
        return bitsandbytes().functional.QuantState(
            self.scales, shape, blocksize=BLOCK_SIZE, quant_type=QUANT_TYPE, dtype=self.dtype
        )


def rounded_to_4_bits(weight: Tensor) -> Tensor:
    return QuantizedLinear(weight).weight


def quantizable_layers(model: Any, family: ModelFamily) -> list[str]:
    """The language model's linear layers, without the head. Call this before LoRA renames any layer."""
    head = model.get_output_embeddings()
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    names = [
        name
        for name, layer in model.named_modules()
        if type(layer) is nn.Linear and layer is not head and family.part_of(name) == "language"
        if uses[id(layer.weight)] == 1 and layer.in_features % BLOCK_SIZE == 0
        if layer.out_features >= _MIN_OUTPUTS
    ]
    if not names:
        message = f"load_in_4bit finds no linear layer in this model with a multiple of {BLOCK_SIZE} inputs."
        raise InputError("setting-unsupported", message, "Remove --load_in_4bit.")
    return names


def quantize(model: nn.Module, names: Iterable[str]) -> None:
    """Replaces these layers of a model on the CPU. Where a layer has an adapter, its frozen part is replaced."""
    for name in names:
        path = f"{name}.base_layer" if hasattr(model.get_submodule(name), "base_layer") else name
        layer: Any = model.get_submodule(path)
        model.set_submodule(path, QuantizedLinear(layer.weight, layer.bias))


def quantized_layers(model: nn.Module) -> dict[str, QuantizedLinear]:
    """By the names that the layers have without LoRA."""
    return {
        name.removesuffix(".base_layer"): layer
        for name, layer in model.named_modules()
        if isinstance(layer, QuantizedLinear)
    }


def count_weights(model: Any) -> int:
    """Unlike `num_parameters`, this counts both of the weights that each packed byte holds."""
    return model.num_parameters() + sum(layer.packed.numel() for layer in quantized_layers(model).values())
