"""DeepSpeed's ZeRO-2 and ZeRO-3."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from vlm_grpo.config.components import EngineConfig
from vlm_grpo.config.zero import Zero
from vlm_grpo.core.findings import InputError, describe
from vlm_grpo.distributed.inference_copy import move_buffers
from vlm_grpo.distributed.optimizer import PendingTensor, Update, decay_groups, require_known_weights
from vlm_grpo.distributed.process_group import wait_without_limit
from vlm_grpo.distributed.shards import Dtypes, Root
from vlm_grpo.models.device import Placement
from vlm_grpo.models.stored_weights import fill, values_of
from vlm_grpo.models.weights_sample import sample_of

# ZeroOptimizer exposes DeepSpeed's optimizer state by weight name, which is how the other engines store it.

_MOMENTS = ("exp_avg", "exp_avg_sq")


class ZeroOptimizer:
    def __init__(
        self, weights: dict[str, nn.Parameter], dtypes: Dtypes, adam: torch.optim.AdamW, step: Callable[[], float]
    ) -> None:
        self._weights, self._dtypes, self._adam, self._step = weights, dtypes, adam, step
        # ZeRO-2 links weights to their state after the step of the first parameter group. Create all state first,
        # or ZeRO-2 would miss the state of the second group.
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
        """DeepSpeed clears the gradients in `step`."""

    def full_state(self) -> dict[str, PendingTensor]:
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

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        require_known_weights(tensors, self._weights)
        if steps := [tensors[key] for key in tensors if key.startswith("step/")]:
            self.step(0.0)  # changes no weight, but creates the state that is filled below
            for state in self._adam.state.values():
                state["step"].copy_(steps[0])
        for key in tensors:
            kind, _, name = key.partition("/")
            if kind != "step":
                set_optimizer_value(self._weights[name], tensors[key], None if kind == "master" else kind)


def set_optimizer_value(weight: Any, full: Tensor, key: str | None = None) -> None:
    """Sets the moment named `key`, or the master weight if `key` is None."""
    from deepspeed import utils

    if hasattr(weight, "ds_tensor"):
        # DeepSpeed's setters for full values fail if the size is not divisible by the number of ranks.
        size = weight.ds_tensor.numel()
        own = full.flatten()[size * dist.get_rank() :][:size]
        value = nn.functional.pad(own, (0, size - len(own)))
        setters = (utils.safe_set_local_fp32_param, utils.safe_set_local_optimizer_state)
    else:
        value, setters = full, (utils.safe_set_full_fp32_param, utils.safe_set_full_optimizer_state)
    if key is None:
        setters[0](weight, value)
    else:
        setters[1](weight, value, key)


def _take_samples(samples: list[Tensor], adam: torch.optim.Optimizer, *_: Any) -> None:
    samples += [sample_of(flat).to("cpu", copy=True) for group in adam.param_groups for flat in group["params"]]


_OFFLOADS = ("offload_optimizer", "offload_param")


class ZeroShards:
    def __init__(self, model: Any, dtypes: Dtypes, placement: Placement, config: EngineConfig, zero: Zero) -> None:
        self._deepspeed = deepspeed = _import_deepspeed(placement.device)
        self._dtypes, self._dtype, self._stage = dtypes, placement.dtype, zero.stage
        self._root, self._weights = Root(model), dict(model.named_parameters())
        options = _deepspeed_config(zero, config, placement, model)
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        betas = (config.optimizer.adam_beta1, config.optimizer.adam_beta2)
        groups = decay_groups(trained.values(), config.optimizer)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=config.optimizer.adam_epsilon, fused=True)
        # DeepSpeed creates its master weights from the bfloat16 weights, which would round a LoRA adapter.
        exact = {name: values_of(weight) for name, weight in trained.items() if dtypes[name] != placement.dtype}
        plain_linear = nn.functional.linear
        try:
            self._prepare_weights(model, options, placement)
            self._engine, *_ = deepspeed.initialize(model=self._root, optimizer=self._adam, config=options)
        except (ValidationError, deepspeed.DeepSpeedConfigError) as error:
            message = f"DeepSpeed rejects its config ({describe(error)})."
            raise InputError(
                "bad-config", message, "Fix the DeepSpeed config, or use a preset.", config.deepspeed
            ) from error
        finally:
            # ZeRO-3 replaces `linear` in the entire process with a version that does not keep gathered weights
            # alive. Use that version only in this model's passes.
            self._linear, nn.functional.linear = nn.functional.linear, plain_linear
        wait_without_limit(self._engine.seq_data_parallel_group)
        for name, value in exact.items():
            set_optimizer_value(self._weights[name], value)
        self._has_gradients = False

    def run(self, compute: Callable[[], Any]) -> Any:
        self._root.compute = compute
        with self._deepspeed_linear():
            return self._engine()

    def backward(self, compute: Callable[[], Tensor]) -> None:
        loss = self.run(compute)
        with self._deepspeed_linear():
            self._engine.backward(loss, scale_wrt_gas=False)
        self._has_gradients = True

    def reshard(self) -> None:
        if self._stage == 3:
            # The engine's method of this name also runs a slow garbage collection.
            self._engine.optimizer.empty_partition_cache()

    def weight(self, name: str) -> Tensor:
        weight = self._weights[name]
        if weight.requires_grad and self._dtypes[name] != self._dtype:
            return self._deepspeed.utils.safe_get_full_fp32_param(weight).to(self._dtypes[name])
        with self._deepspeed.zero.GatheredParameters([weight]):
            return weight.data.to(self._dtypes[name], copy=self._stage == 3)

    def make_optimizer(self, dummy_backward: Callable[[], None]) -> ZeroOptimizer:
        def step() -> float:
            if not self._has_gradients:  # DeepSpeed cannot step without a backward pass
                dummy_backward()
            self._has_gradients = False
            self._engine.step()
            self.reshard()
            return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else torch.nan

        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        return ZeroOptimizer(trained, self._dtypes, self._adam, step)

    def _prepare_weights(self, model: Any, options: dict[str, Any], placement: Placement) -> None:
        """Under ZeRO-3, moves the weights to the device and shards them one at a time.

        `initialize` would move all weights at once.
        """
        zero, first = self._deepspeed.zero, None
        move_buffers(model, placement.device)
        for weight in self._weights.values():
            fill(weight, values_of(weight).to(placement.dtype))
            if self._stage == 3 and first is None:
                first = weight
                zero.Init(module=nn.ParameterList([weight]), config_dict_or_path=options, dtype=placement.dtype)
            elif first is not None:
                first.convert_to_zero_parameters(param_list=[weight])
        if self._stage == 3:
            for weight in model.get_output_embeddings().parameters():
                zero.register_external_parameter(self._root, weight)

    @contextmanager
    def _deepspeed_linear(self) -> Iterator[None]:
        plain, nn.functional.linear = nn.functional.linear, self._linear
        try:
            yield
        finally:
            nn.functional.linear = plain


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    # DeepSpeed uses LOCAL_RANK as the device index. If a scheduler shows each rank one device, that index is 0.
    os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK", "0") if device.index is None else str(device.index)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's own calls
    import deepspeed

    # On the CPU, DeepSpeed would spend minutes compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_default_backend_for_device(device), verbose=False)
    return deepspeed


def _deepspeed_config(zero: Zero, config: EngineConfig, placement: Placement, model: Any) -> dict[str, Any]:
    hidden = model.config.get_text_config().hidden_size
    options = {"reduce_bucket_size": hidden**2, "overlap_comm": False}
    if zero.stage == 3:
        options |= {
            "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
            "stage3_param_persistence_threshold": 10 * hidden,
            # Which modules run inside a block of experts depends on the tokens, and so differs between ranks.
            "leaf_module": {"names": [f"model.{n}" for n, _ in model.named_modules() if n.endswith(".experts")]},
        }
    options |= zero.options
    if placement.device.type == "cpu":
        options |= {k: v | {"pin_memory": False} for k, v in options.items() if k in _OFFLOADS}
    return {
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        **zero.others,
        "zero_optimization": options | ({"overlap_comm": False} if zero.stage == 3 else {}),
        "bf16": {"enabled": placement.dtype == torch.bfloat16},
        "gradient_clipping": config.optimizer.max_grad_norm,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # an update covers all passes since the last `step`
        "zero_force_ds_cpu_optimizer": False,
    }
