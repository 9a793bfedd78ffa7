"""Linear layers for the few rows of a decoding step on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_MAX_ROWS = 64


class ThinProducts(TorchFunctionMode):
    """Computes W @ x.T in place of x @ W.T, which MKL does faster when x has few rows."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not torch.nn.functional.linear or kwargs or args[0].shape[:-1].numel() > _MAX_ROWS:
            return func(*args, **(kwargs or {}))
        inputs, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        outputs = (weight @ inputs.reshape(-1, inputs.shape[-1]).T).T.contiguous().view(*inputs.shape[:-1], -1)
        return outputs if bias is None else outputs + bias
