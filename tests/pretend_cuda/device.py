"""Switches the pretend device on. It is never switched off again, so each run needs its own process."""

from contextlib import contextmanager

import torch
import torch.utils.checkpoint
from torch.nn.attention.bias import CausalBias

from tests.pretend_cuda.cuda_api import replace_cuda_api
from tests.pretend_cuda.functions import DeviceFunctions
from tests.pretend_cuda.kernels import register_flash_attention
from tests.pretend_cuda.operators import OperatorRules
from tests.pretend_cuda.placement import unobserved
from tests.pretend_cuda.record import Monitor


@contextmanager
def pretend_device():
    """Yields the Record.

    torch's modes are per thread, so other threads see every tensor on the CPU and are not checked.
    """
    monitor = Monitor()
    functions = DeviceFunctions(monitor)
    replace_cuda_api(monitor)
    _keep_on_in_backward(functions)
    _adapt_checkpointing()
    _adapt_causal_bias()
    library = register_flash_attention(monitor)
    with functions, OperatorRules(monitor):
        yield monitor.record
    del library


def _keep_on_in_backward(functions):
    """Keeps the function mode on during the backward pass.

    torch turns the mode off inside every call that the mode handles, including `backward`. But hooks and
    checkpointed layers run Python code there. Both `backward` and `grad` enter autograd through
    `_engine_run_backward`.
    """
    run_backward = torch.autograd._engine_run_backward

    def run_with_mode(*args, **kwargs):
        with functions:
            return run_backward(*args, **kwargs)

    torch.autograd._engine_run_backward = run_with_mode


def _adapt_checkpointing():
    """Makes activation checkpointing ignore devices.

    Checkpointing saves the random state of its inputs' device, which needs the CUDA driver. It also compares the
    devices of the original and recomputed tensors, and reads some of those devices while the mode is off.
    """
    checkpoint = torch.utils.checkpoint
    checkpoint._infer_device_type = lambda *inputs: "cpu"
    checkpoint._allowed_determinism_checks_to_fns["default"] = lambda x: {"shape": x.shape, "dtype": x.dtype}


def _adapt_causal_bias():
    """CausalBias is a Tensor subclass that cannot be constructed under a dispatch mode. It holds no values."""

    def new(cls, *args, **kwargs):
        with unobserved():
            return torch.Tensor._make_subclass(cls, torch.empty(0))

    CausalBias.__new__ = new
