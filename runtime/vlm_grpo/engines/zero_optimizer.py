"""DeepSpeed's optimizer state, by weight name, as every other engine stores it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vlm_grpo.engines.shards import Dtypes
from vlm_grpo.learner.optimizer import PendingTensor, Update, require_known_weights
from vlm_grpo.models.weights_sample import sample_of

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroOptimizer:
    def __init__(
        self, weights: dict[str, nn.Parameter], dtypes: Dtypes, adam: torch.optim.AdamW, step: Callable[[], float]
    ) -> None:
        self._weights, self._dtypes, self._adam, self._step = weights, dtypes, adam, step
        # ZeRO-2 links weights to their state after its first group's step, and would miss the second group's.
        for flat in (flat for group in adam.param_groups for flat in group["params"]):
            adam.state[flat] = {"step": flat.new_zeros(()), **{key: torch.zeros_like(flat) for key in _MOMENTS}}
        self._before: list[Tensor] = []
        self._after: list[Tensor] = []
        adam.register_step_pre_hook(partial(_take_samples, self._before))
        adam.register_step_post_hook(partial(_take_samples, self._after))

    def step(self, learning_rate: float) -> Update:
        for group in self._adam.param_groups:
            group["lr"] = learning_rate
        norm = self._step()
        changed = float((torch.cat(self._before) != torch.cat(self._after)).float().mean()) if self._after else 0.0
        self._before.clear()
        self._after.clear()
        return Update(norm, changed)

    def zero_grad(self) -> None:
        """DeepSpeed clears them in `step`."""

    def whole_state(self) -> dict[str, PendingTensor]:
        from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

        steps = [state["step"] for state in self._adam.state.values() if state.get("step")]
        tensors = {}
        for name, weight in self._weights.items():
            pending = partial(PendingTensor, getattr(weight, "ds_shape", weight.shape), torch.float32)
            if self._dtypes[name] != torch.float32:
                tensors[f"master/{name}"] = pending(partial(safe_get_full_fp32_param, weight))
            if steps:
                tensors[f"step/{name}"] = PendingTensor.of(steps[0])
                for key in _MOMENTS:
                    tensors[f"{key}/{name}"] = pending(partial(safe_get_full_optimizer_state, weight, key))
        return tensors

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        require_known_weights(tensors, self._weights)
        if steps := [value for key, value in tensors.items() if key.startswith("step/")]:
            self.step(0.0)  # changes no weight, and makes the state that is to be filled
            for state in self._adam.state.values():
                state["step"].copy_(steps[0])
        for key, value in tensors.items():
            kind, _, name = key.partition("/")
            if kind != "step":
                set_optimizer_value(self._weights[name], value, None if kind == "master" else kind)


def set_optimizer_value(weight: Any, whole: Tensor, key: str | None = None) -> None:
    """The master, or a moment."""
    from deepspeed import utils

    if hasattr(weight, "ds_tensor"):
        # DeepSpeed's setter of a whole value fails when its size does not divide by the ranks.
        size = weight.ds_tensor.numel()
        own = whole.flatten()[size * dist.get_rank() :][:size]
        value = nn.functional.pad(own, (0, size - len(own)))
        setters = (utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state)
    else:
        value, setters = whole, (utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state)
    if key is None:
        setters[0](weight, value)
    else:
        setters[1](weight, value, key)


def _take_samples(samples: list[Tensor], adam: torch.optim.Optimizer, *_: Any) -> None:
    samples += [sample_of(flat).to("cpu", copy=True) for group in adam.param_groups for flat in group["params"]]
