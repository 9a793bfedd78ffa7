"""DeepSpeed's ZeRO-2 and ZeRO-3."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from pydantic import ValidationError
from torch import Tensor, nn

from vlm_grpo.config.schema import Settings
from vlm_grpo.config.zero import Zero
from vlm_grpo.engines.shards import Dtypes, Root
from vlm_grpo.engines.stand_in import move_buffers
from vlm_grpo.engines.zero_optimizer import ZeroOptimizer, set_optimizer_value
from vlm_grpo.findings import InputError, describe
from vlm_grpo.learner.optimizer import decay_groups
from vlm_grpo.models.device import Placement
from vlm_grpo.ranks.process_group import wait_without_limit

_OFFLOADS = ("offload_optimizer", "offload_param")


class ZeroShards:
    def __init__(self, model: Any, dtypes: Dtypes, placement: Placement, settings: Settings, zero: Zero) -> None:
        self._deepspeed = deepspeed = _import_deepspeed(placement.device)
        self._dtypes, self._dtype, self._stage = dtypes, placement.dtype, zero.stage
        self._root, self._weights = Root(model), dict(model.named_parameters())
        config = _config(zero, settings, placement, model)
        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        betas = (settings.adam_beta1, settings.adam_beta2)
        groups = decay_groups(trained.values(), settings)
        self._adam = torch.optim.AdamW(groups, betas=betas, eps=settings.adam_epsilon, fused=True)
        # DeepSpeed takes its masters from the bfloat16 weights, which would round a LoRA adapter.
        exact = {name: weight.data for name, weight in trained.items() if dtypes[name] != placement.dtype}
        plain_linear = nn.functional.linear
        try:
            self._prepare_weights(model, config, placement)
            self._engine, *_ = deepspeed.initialize(model=self._root, optimizer=self._adam, config=config)
        except (ValidationError, deepspeed.DeepSpeedConfigError) as error:
            message = f"DeepSpeed rejects its config ({describe(error)})."
            raise InputError("bad-config", message, "Mend it, or use a preset.", settings.deepspeed) from error
        finally:
            # ZeRO-3 replaces `linear` for the whole process, by one that does not pin gathered weights.
            self._linear, nn.functional.linear = nn.functional.linear, plain_linear
        wait_without_limit(self._engine.seq_data_parallel_group)
        for name, value in exact.items():
            set_optimizer_value(self._weights[name], value)
        self._has_gradients = False

    def run(self, compute: Callable[[], Any]) -> Any:
        self._root.compute = compute
        with self._own_linear():
            return self._engine()

    def backward(self, compute: Callable[[], Tensor]) -> None:
        loss = self.run(compute)
        with self._own_linear():
            self._engine.backward(loss, scale_wrt_gas=False)
        self._has_gradients = True

    def rest(self) -> None:
        if self._stage == 3:
            self._engine.optimizer.empty_partition_cache()  # the engine's own also collects garbage, slowly

    def weight(self, name: str) -> Tensor:
        weight = self._weights[name]
        if weight.requires_grad and self._dtypes[name] != self._dtype:
            return self._deepspeed.utils.safe_get_full_fp32_param(weight).to(self._dtypes[name])
        with self._deepspeed.zero.GatheredParameters([weight]):
            return weight.data.to(self._dtypes[name], copy=self._stage == 3)

    def make_optimizer(self, idle_backward: Callable[[], None]) -> ZeroOptimizer:
        def step() -> float:
            if not self._has_gradients:  # DeepSpeed cannot step without a backward pass
                idle_backward()
            self._has_gradients = False
            self._engine.step()
            self.rest()
            return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else torch.nan

        trained = {name: weight for name, weight in self._weights.items() if weight.requires_grad}
        return ZeroOptimizer(trained, self._dtypes, self._adam, step)

    def _prepare_weights(self, model: Any, config: dict[str, Any], placement: Placement) -> None:
        """Under ZeRO-3 weights go to the device and are cut up one by one; `initialize` would move them all."""
        zero, first = self._deepspeed.zero, None
        move_buffers(model, placement.device)
        for weight in self._weights.values():
            weight.data = weight.data.to(placement.dtype)
            if self._stage == 3 and first is None:
                first = weight
                zero.Init(module=nn.ParameterList([weight]), config_dict_or_path=config, dtype=placement.dtype)
            elif first is not None:
                first.convert_to_zero_parameters(param_list=[weight])
        if self._stage == 3:
            for weight in model.get_output_embeddings().parameters():
                zero.register_external_parameter(self._root, weight)

    @contextmanager
    def _own_linear(self) -> Iterator[None]:
        plain, nn.functional.linear = nn.functional.linear, self._linear
        try:
            yield
        finally:
            nn.functional.linear = plain


def _import_deepspeed(device: torch.device) -> Any:
    os.environ["DS_ACCELERATOR"] = device.type
    # DeepSpeed takes this for the device's index, which is 0 where a scheduler shows each rank one device.
    os.environ["LOCAL_RANK"] = os.environ.get("LOCAL_RANK", "0") if device.index is None else str(device.index)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")  # DeepSpeed's own calls
    import deepspeed

    # On the CPU it would spend minutes compiling a shared-memory all-reduce.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_default_backend_for_device(device), verbose=False)
    return deepspeed


def _config(zero: Zero, settings: Settings, placement: Placement, model: Any) -> dict[str, Any]:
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
        "gradient_clipping": settings.max_grad_norm,
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # an update is however many passes come before `step`
        "zero_force_ds_cpu_optimizer": False,
    }
