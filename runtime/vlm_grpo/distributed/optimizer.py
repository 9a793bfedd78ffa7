"""AdamW on fp32 master weights. If applied directly to bfloat16, an update of 1e-6 would be lost to rounding."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vlm_grpo.config.components import OptimizerConfig
from vlm_grpo.distributed.pinned import PinnedTensors
from vlm_grpo.models.weights_sample import sample_of

_MOMENT_BYTES = 8  # per parameter, for both kinds of AdamW


@dataclass(frozen=True)
class Update:
    grad_norm: float
    share_changed: float
    non_finite: tuple[str, ...] = ()  # weights whose gradient is not finite

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class Shard:
    """The consecutive rows of a tensor that this rank holds."""

    rows: Tensor
    first_row: int
    is_first_copy: bool  # with hybrid sharding, several ranks hold the same rows


@runtime_checkable
class ReadsRows(Protocol):
    """Stored tensors of which a part can be read."""

    def rows(self, name: str, wanted: range) -> Tensor: ...


@dataclass(frozen=True)
class PendingTensor:
    """A tensor that may have to be gathered. All ranks call `fetch`, in the same order."""

    shape: Sequence[int]
    dtype: torch.dtype
    fetch: Callable[[], Tensor]
    shard: Shard | None = None  # if set, a rank can save its part without calling `fetch`

    @staticmethod
    def of(tensor: Tensor) -> "PendingTensor":
        return PendingTensor(tensor.shape, tensor.dtype, tensor.detach)


class AnyOptimizer(Protocol):
    def step(self, learning_rate: float) -> Update: ...

    def zero_grad(self) -> None: ...

    def full_state(self) -> dict[str, PendingTensor]:
        """The state, keyed by weight name so that it does not depend on the engine or the number of ranks."""

    def load_state(self, tensors: Mapping[str, Tensor]) -> None: ...


def is_compensated(config: OptimizerConfig, dtypes: Iterable[torch.dtype]) -> bool:
    return config.optim == "adamw_bf16" and all(dtype == torch.bfloat16 for dtype in dtypes)


def decay_groups(weights: Collection[Tensor], config: OptimizerConfig) -> list[dict[str, Any]]:
    vector_decay = config.weight_decay if config.decay_biases_and_norms else 0.0
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": vector_decay},
    ]
    return [group for group in groups if group["params"]]


def require_known_weights(tensors: Iterable[str], trained: Collection[str]) -> None:
    for key in (key for key in tensors if key.partition("/")[2] not in trained):
        raise ValueError(f"the optimizer state includes weights that are not trained, such as {key}")


class Optimizer:
    def __init__(self, weights: Mapping[str, nn.Parameter], config: OptimizerConfig) -> None:
        self._weights = dict(weights)
        self._max_grad_norm = config.max_grad_norm
        # The moments of weights that are on the host need no offloading.
        offloads = config.offload_optimizer and any(weight.device.type != "cpu" for weight in weights.values())
        moment_bytes = _MOMENT_BYTES * sum(weight.numel() for weight in weights.values())
        self._offloaded = PinnedTensors(moment_bytes) if offloads else None
        compensated = is_compensated(config, (weight.dtype for weight in weights.values()))
        self.masters: dict[str, Tensor] = {}  # an fp32 or a compensated weight is its own master
        for name, weight in weights.items():
            self.masters[name] = (
                weight if compensated or weight.dtype == torch.float32 else weight.detach().float()
            )
            if self.masters[name] is not weight:
                weight.register_post_accumulate_grad_hook(partial(_move_gradient, self.masters[name]))
        kind: Any = CompensatedAdamW if compensated else partial(torch.optim.AdamW, fused=True)
        betas = (config.adam_beta1, config.adam_beta2)
        self._adam = kind(decay_groups(self.masters.values(), config), betas=betas, eps=config.adam_epsilon)

    @torch.no_grad()
    def step(self, learning_rate: float) -> Update:
        """Apply the accumulated gradients and clear them. If a gradient is not finite, skip the update."""
        gradients = self._gradients()
        norm = self._norm(gradients)
        if not norm.isfinite():
            self.zero_grad()
            return Update(float(norm), 0.0, tuple(name for name, g in gradients.items() if not g.isfinite().all()))
        clips = self._max_grad_norm and norm > self._max_grad_norm
        # Fused AdamW divides the gradients by `grad_scale` as it reads them. GradScaler uses the same attribute.
        self._adam.grad_scale = (norm + 1e-6) / self._max_grad_norm if clips else None
        before = torch.cat(list(self.samples().values()))
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        if self._offloaded:
            self._step_in_buckets(gradients, self._offloaded)
        else:
            self._adam.step()
        self.zero_grad()
        self._copy_masters_to_weights()
        return Update(float(norm), float((torch.cat(list(self.samples().values())) != before).float().mean()))

    def zero_grad(self) -> None:
        self._adam.zero_grad()

    def samples(self) -> dict[str, Tensor]:
        """A few values of each weight, at the precision in which updates accumulate."""
        samples = {}
        for name, master in self.masters.items():
            compensation = self._adam.state.get(master, {}).get("compensation")
            samples[name] = sample_of(master).float() + (
                0 if compensation is None else sample_of(compensation).to(master.device)
            )
        return samples

    def state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, master in self.masters.items():
            tensors |= {f"{key}/{name}": value for key, value in self._adam.state.get(master, {}).items()}
            if master is not self._weights[name]:
                tensors[f"master/{name}"] = master
        return tensors

    def full_state(self) -> dict[str, PendingTensor]:
        return {key: PendingTensor.of(tensor) for key, tensor in self.state().items()}

    @torch.no_grad()
    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        require_known_weights(tensors, self.masters)
        for key in tensors:
            kind, _, name = key.partition("/")
            master, value = self.masters[name], tensors[key] if kind == "step" else self._own_part(key, tensors)
            if kind == "master":
                master.copy_(value)
            elif self._offloaded and kind != "step":
                self._adam.state[master][kind] = self._offloaded.store(key, value)
            else:
                self._adam.state[master][kind] = value.to(master.device, copy=True)
        if self._offloaded:
            torch.accelerator.synchronize()
        self._copy_masters_to_weights()

    def _own_part(self, key: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors[key]

    def _gradients(self) -> dict[str, Tensor]:
        gradients = {}
        for name, master in self.masters.items():
            # AdamW skips a weight that has no gradient. Without these zeros, the update would depend on which
            # passes were skipped.
            master.grad = gradients[name] = torch.zeros_like(master) if master.grad is None else master.grad
        return gradients

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients.values()).float()

    def _step_in_buckets(self, gradients: dict[str, Tensor], offloaded: PinnedTensors) -> None:
        """Keeps the moments of only one bucket of weights on the device at a time.

        Each call of AdamW updates one bucket, because AdamW skips weights that have no gradient. The copies and
        the updates run in order on one stream, and the host waits only at the end.
        """
        self._adam.zero_grad()
        names = {master: name for name, master in self.masters.items()}
        for bucket in _buckets(self.masters.values()):
            for master in bucket:
                state, master.grad = self._adam.state[master], gradients[names[master]]
                state |= {key: _on_device_like(master, state[key]) for key in _moment_keys(state)}
            self._adam.step()
            for master in bucket:
                state, master.grad = self._adam.state[master], None
                state |= {
                    key: offloaded.store(f"{key}/{names[master]}", state[key]) for key in _moment_keys(state)
                }
        torch.accelerator.synchronize()

    def _copy_masters_to_weights(self) -> None:
        for name, master in self.masters.items():
            if master is not self._weights[name]:
                self._weights[name].copy_(master)


def _moment_keys(state: Mapping[str, Tensor]) -> list[str]:
    return [key for key in state if key != "step"]


def _on_device_like(master: Tensor, moment: Tensor) -> Tensor:
    """Fused AdamW needs a moment to have the strides of its weight."""
    return torch.empty_like(master, dtype=moment.dtype).copy_(moment, non_blocking=True)


def _move_gradient(master: Tensor, weight: Tensor) -> None:
    """Accumulates the gradients of the micro-batches in fp32."""
    assert weight.grad is not None
    master.grad = weight.grad.float() if master.grad is None else master.grad.add_(weight.grad)
    weight.grad = None


class CompensatedAdamW(torch.optim.Optimizer):
    """AdamW directly on bfloat16 weights. Each update's rounding error is added to the next (Kahan summation).

    This needs 12 bytes per parameter, including the gradient. AdamW with master weights needs 18.
    The second moment stays in fp32: in bfloat16, a decay of 0.001 per step would be lost to rounding, so the
    moment would never decrease.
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


_BUCKET_BYTES = 128 << 20


class ReplicatedOptimizer(Optimizer):
    """DDP: gradients are summed over the ranks once per update.

    torch's DistributedDataParallel sums in every backward pass, so it needs all ranks to run the same passes. This
    class lets ranks run different passes.
    """

    def _gradients(self) -> dict[str, Tensor]:
        gradients = super()._gradients()
        for bucket in _buckets(gradients.values()):
            flat = torch.cat([gradient.flatten().float() for gradient in bucket])
            dist.all_reduce(flat)
            for gradient, summed in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
                gradient.copy_(summed.view_as(gradient))
        return gradients


def _buckets(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    yield bucket
