"""AdamW on fp32 master weights. Applied plainly to bfloat16, an update of 1e-6 would round away."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.learner.compensated_adamw import CompensatedAdamW
from vlm_grpo.models.weights_sample import sample_of

_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq", "compensation")


@dataclass(frozen=True)
class Update:
    grad_norm: float
    share_changed: float
    non_finite: tuple[str, ...] = ()  # weights whose gradient is not finite

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], settings: Settings) -> None:
        self._weights = dict(weights)
        self._max_grad_norm = settings.max_grad_norm
        compensated = settings.optim == "adamw_bf16" and all(w.dtype == torch.bfloat16 for w in weights.values())
        self.masters: dict[str, Tensor] = {}  # an fp32 or a compensated weight is its own master
        for name, weight in weights.items():
            self.masters[name] = (
                weight if compensated or weight.dtype == torch.float32 else weight.detach().float()
            )
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
        vector_decay = settings.weight_decay if settings.decay_biases_and_norms else 0.0
        groups: list[dict[str, Any]] = [
            {"params": [m for m in self.masters.values() if m.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [m for m in self.masters.values() if m.ndim <= 1], "weight_decay": vector_decay},
        ]
        kind: Any = CompensatedAdamW if compensated else partial(torch.optim.AdamW, fused=True)
        betas = (settings.adam_beta1, settings.adam_beta2)
        self._adam = kind([group for group in groups if group["params"]], betas=betas, eps=settings.adam_epsilon)

    @torch.no_grad()
    def step(self, learning_rate: float) -> Update:
        """Apply the accumulated gradients and clear them. Non-finite ones change nothing."""
        gradients = {}
        for name, master in self.masters.items():
            # AdamW skips a weight without a gradient, so the update would depend on which work was skipped.
            master.grad = gradients[name] = torch.zeros_like(master) if master.grad is None else master.grad
        norm = nn.utils.get_total_norm(gradients.values()).float()
        if not norm.isfinite():
            self.zero_grad()
            return Update(float(norm), 0.0, tuple(name for name, g in gradients.items() if not g.isfinite().all()))
        if self._max_grad_norm and norm > self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(self.masters.values(), self._max_grad_norm, norm)
        before = torch.cat(list(self.samples().values()))
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        self._adam.step()
        self.zero_grad()
        self._publish()
        return Update(float(norm), float((torch.cat(list(self.samples().values())) != before).float().mean()))

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def samples(self) -> dict[str, Tensor]:
        """A few values of each weight, at the precision in which updates add up."""
        samples = {}
        for name, master in self.masters.items():
            carried = self._adam.state.get(master, {}).get("compensation")
            samples[name] = sample_of(master).float() + (0 if carried is None else sample_of(carried))
        return samples

    def state(self) -> dict[str, Tensor]:
        """By weight name, so that it does not depend on how the weights are ordered or placed."""
        tensors: dict[str, Tensor] = {}
        for name, master in self.masters.items():
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state.get(master, {}).items()}
            if master is not self._weights[name]:
                tensors[f"master/{name}"] = master
        return tensors

    @torch.no_grad()
    def load_state(self, tensors: dict[str, Tensor]) -> None:
        for name, master in self.masters.items():
            if f"master/{name}" in tensors:
                master.copy_(tensors.pop(f"master/{name}"))
            keys = [key for key in _STATE_KEYS if f"{key}/{name}" in tensors]
            if keys:
                self._adam.state[master] = {
                    k: tensors.pop(f"{k}/{name}").to(master.device, copy=True) for k in keys
                }
        if tensors:
            raise ValueError(
                f"the optimizer's state names weights that do not train, such as {next(iter(tensors))}"
            )
        self._publish()

    def _publish(self) -> None:
        for name, master in self.masters.items():
            if master is not self._weights[name]:
                self._weights[name].copy_(master)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Micro-batches add up in fp32."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
