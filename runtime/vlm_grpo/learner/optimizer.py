"""AdamW on fp32 master weights. Applied plainly to bfloat16, an update of 1e-6 would round away."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.learner.compensated_adamw import CompensatedAdamW
from vlm_grpo.models.weights_sample import sample_of


@dataclass(frozen=True)
class Update:
    grad_norm: float
    share_changed: float
    non_finite: tuple[str, ...] = ()  # weights whose gradient is not finite

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class PendingTensor:
    """A tensor that may have to be gathered. All ranks call `fetch`, in the same order."""

    shape: Sequence[int]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]

    @staticmethod
    def of(tensor: Tensor) -> "PendingTensor":
        return PendingTensor(tensor.shape, tensor.dtype, tensor.detach)


class AnyOptimizer(Protocol):
    def step(self, learning_rate: float) -> Update: ...

    def zero_grad(self) -> None: ...

    def whole_state(self) -> dict[str, PendingTensor]:
        """By weight name, so that it does not depend on the engine or the number of ranks."""

    def load_state(self, tensors: dict[str, Tensor]) -> None: ...


def is_compensated(settings: Settings, dtypes: Iterable[torch.dtype]) -> bool:
    return settings.optim == "adamw_bf16" and all(dtype == torch.bfloat16 for dtype in dtypes)


def decay_groups(weights: Collection[Tensor], settings: Settings) -> list[dict[str, Any]]:
    vector_decay = settings.weight_decay if settings.decay_biases_and_norms else 0.0
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": vector_decay},
    ]
    return [group for group in groups if group["params"]]


def require_known_weights(tensors: Iterable[str], trained: Collection[str]) -> None:
    for key in (key for key in tensors if key.partition("/")[2] not in trained):
        raise ValueError(f"the optimizer's state names weights that do not train, such as {key}")


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], settings: Settings) -> None:
        self._weights = dict(weights)
        self._max_grad_norm = settings.max_grad_norm
        self._offloads = settings.offload_optimizer
        compensated = is_compensated(settings, (weight.dtype for weight in weights.values()))
        self.masters: dict[str, Tensor] = {}  # an fp32 or a compensated weight is its own master
        for name, weight in weights.items():
            self.masters[name] = (
                weight if compensated or weight.dtype == torch.float32 else weight.detach().float()
            )
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
        kind: Any = CompensatedAdamW if compensated else partial(torch.optim.AdamW, fused=True)
        betas = (settings.adam_beta1, settings.adam_beta2)
        self._adam = kind(decay_groups(self.masters.values(), settings), betas=betas, eps=settings.adam_epsilon)

    @torch.no_grad()
    def step(self, learning_rate: float) -> Update:
        """Apply the accumulated gradients and clear them. Non-finite ones change nothing."""
        gradients = self._gradients()
        norm = self._norm(gradients)
        if not norm.isfinite():
            self.zero_grad()
            return Update(float(norm), 0.0, tuple(name for name, g in gradients.items() if not g.isfinite().all()))
        clips = self._max_grad_norm and norm > self._max_grad_norm
        # Fused AdamW divides by this as it reads the gradients, which is how GradScaler drives it.
        self._adam.grad_scale = (norm + 1e-6) / self._max_grad_norm if clips else None
        before = torch.cat(list(self.samples().values()))
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        if self._offloads:
            self._step_one_by_one(gradients)
        else:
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
            samples[name] = sample_of(master).float() + (
                0 if carried is None else sample_of(carried).to(master.device)
            )
        return samples

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, master in self.masters.items():
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state.get(master, {}).items()}
            if master is not self._weights[name]:
                tensors[f"master/{name}"] = master
        return tensors

    def whole_state(self) -> dict[str, PendingTensor]:
        return {key: PendingTensor.of(tensor) for key, tensor in self.state().items()}

    @torch.no_grad()
    def load_state(self, tensors: dict[str, Tensor]) -> None:
        require_known_weights(tensors, self.masters)
        for key, whole in tensors.items():
            kind, _, name = key.partition("/")
            master, value = self.masters[name], whole if kind == "step" else self._own_part(name, whole)
            if kind == "master":
                master.copy_(value)
            else:
                device = "cpu" if self._offloads and kind != "step" else master.device
                self._adam.state[master][kind] = value.to(device, copy=True)
        self._publish()

    def _own_part(self, name: str, whole: Tensor) -> Tensor:
        return whole

    def _gradients(self) -> dict[str, Tensor]:
        gradients = {}
        for name, master in self.masters.items():
            # AdamW skips a weight without a gradient, so the update would depend on which work was skipped.
            master.grad = gradients[name] = torch.zeros_like(master) if master.grad is None else master.grad
        return gradients

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients.values()).float()

    def _step_one_by_one(self, gradients: dict[str, Tensor]) -> None:
        """Only one weight's moments are on the device at a time. AdamW skips those that have no gradient."""
        self._adam.zero_grad()
        for name, master in self.masters.items():
            state, master.grad = self._adam.state[master], gradients[name]
            state |= {key: value.to(master.device) for key, value in state.items()}
            self._adam.step()
            state |= {key: value.cpu() for key, value in state.items() if key != "step"}
            master.grad = None

    def _publish(self) -> None:
        for name, master in self.masters.items():
            if master is not self._weights[name]:
                self._weights[name].copy_(master)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Micro-batches add up in fp32."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None
