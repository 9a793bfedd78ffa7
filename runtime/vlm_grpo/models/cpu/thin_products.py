"""Linear layers for the few rows of a decoding step, in fp32 on the CPU."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.core.findings import Finding, describe
from vlm_grpo.models.cpu.tape import call_on_tape

MAX_ROWS = 64  # with more rows, BLAS is faster even though it copies the weight
MIN_WEIGHT = 1 << 16  # a weight with fewer elements stays in the CPU cache, where that copy is cheap
_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC")

Kernel = Callable[[int, int, int, int, int, int, int], None]


@contextmanager
def thin_products(model: nn.Module, report: Callable[[Finding], None]) -> Iterator[None]:
    """Runs suitable linear layers on the kernel. Use this only for passes without gradients."""
    layers: list[Any] = [layer for layer in model.modules() if _is_supported(layer)]
    kernel = compiled_kernel() if layers else None
    if isinstance(kernel, str):
        message = f"The CPU decoding kernel cannot be built ({kernel}), so sampling takes up to twice as long."
        report(Finding("note", "kernel-fallback", message, "Install gcc, or set CC to a compiler with OpenMP."))
        kernel = None
    for layer in layers:
        vars(layer)["forward"] = partial(_forward, kernel, layer.weight, layer.bias)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]


@cache
def compiled_kernel() -> Kernel | str:
    """The kernel, or the reason why it cannot be built.

    Compiling takes under a second, so the binary is not cached on disk.
    """
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, "thin_products.so")
            command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, str(_SOURCE), "-o", library]
            built = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
            if built.returncode:
                return f"{command[0]} failed: {built.stderr.strip()[:150]}"
            kernel = ctypes.CDLL(library).thin_product
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return describe(error, 150)
    kernel.argtypes, kernel.restype = [*[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 3, ctypes.c_int], None
    return kernel


def _is_supported(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or "forward" in vars(layer) or type(layer.weight) is not nn.Parameter:
        return False
    weight = layer.weight
    return (
        weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_WEIGHT and weight.is_contiguous()
    )


def _forward(kernel: Kernel | None, weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    (outputs, width), (*batch, input_width) = weight.shape, inputs.shape
    rows = inputs.numel() // width
    # The kernel takes raw pointers and does not validate them.
    if not 0 < rows <= MAX_ROWS or input_width != width or inputs.dtype != torch.float32 or not inputs.is_cpu:
        return nn.functional.linear(inputs, weight, bias)
    if kernel:
        inputs, product = inputs.contiguous(), torch.empty(*batch, outputs, dtype=torch.float32)
        call_on_tape(partial(_multiply, kernel, rows, width, outputs), inputs, weight, product)
    else:  # MKL is faster with the operands in this order
        product = (weight @ inputs.reshape(rows, width).T).T.contiguous().view(*batch, outputs)
    return product if bias is None else product.add_(bias)


def _multiply(kernel: Kernel, rows: int, width: int, outputs: int, x: Tensor, weight: Tensor, y: Tensor) -> None:
    kernel(x.data_ptr(), weight.data_ptr(), y.data_ptr(), rows, width, outputs, torch.get_num_threads())
