"""AdamW straight on bfloat16 weights, carrying each update's rounding error into the next (Kahan summation)."""

from collections.abc import Iterable
from typing import Any

import torch


class CompensatedAdamW(torch.optim.Optimizer):
    """12 bytes a weight with its gradient, against 18 with master weights.

    The second moment stays in fp32: bfloat16 cannot hold a decay of 0.001 a step, so it would never fall.
    """

    grad_scale: torch.Tensor | None = None  # divides the gradients, as in fused AdamW

    def __init__(self, groups: Iterable[dict[str, Any]], betas: tuple[float, float], eps: float) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": betas, "eps": eps, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            (beta1, beta2), rate = group["betas"], group["lr"]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state["step"] = torch.zeros((), device=weight.device)
                    state["exp_avg"], state["compensation"] = torch.zeros_like(weight), torch.zeros_like(weight)
                    state["exp_avg_sq"] = torch.zeros_like(weight, dtype=torch.float32)
                step, gradient = state["step"].add_(1), weight.grad.float()
                if self.grad_scale is not None:
                    gradient.div_(self.grad_scale)
                mean = state["exp_avg"].float().lerp_(gradient, 1 - beta1)
                square = state["exp_avg_sq"].lerp_(gradient.square_(), 1 - beta2)
                state["exp_avg"].copy_(mean)
                direction = mean.div_(1 - beta1**step).div_(
                    (square / (1 - beta2**step)).sqrt_().add_(group["eps"])
                )
                exact = weight.float().add_(state["compensation"])
                exact.mul_(1 - rate * group["weight_decay"]).sub_(direction, alpha=rate)
                weight.copy_(exact)
                state["compensation"].copy_(exact.sub_(weight))
