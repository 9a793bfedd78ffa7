"""Sharding with FSDP2. Each layer is one FSDP unit. The embeddings, head and projector are in the root unit."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as ShardedAxis
from transformers.modeling_layers import GradientCheckpointingLayer

from vlm_grpo.config.components import EngineConfig, OptimizerConfig
from vlm_grpo.distributed.expert_parallel import DividedExperts, can_divide_experts
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.optimizer import Optimizer, PendingTensor, ReadsRows, Shard, is_compensated
from vlm_grpo.distributed.shards import Dtypes, Root
from vlm_grpo.models.device import Placement
from vlm_grpo.models.stored_weights import fill, values_of


@dataclass(frozen=True)
class ShardedWeight:
    """FSDP splits the first axis of `parameter`. With `experts`, that has only this rank's experts."""

    parameter: DTensor
    experts: DividedExperts | None

    @property
    def local(self) -> Tensor:
        return self.parameter.to_local()

    @property
    def shape(self) -> tuple[int, ...]:
        rows, *rest = self.parameter.shape
        return (rows * (self.experts.size if self.experts else 1), *rest)

    @property
    def own_rows(self) -> range:
        count = self.parameter.shape[0]
        rows, first = _chunk(count, self.parameter.device_mesh), self.experts.rank * count if self.experts else 0
        return range(first + rows.start, first + rows.stop)

    @property
    def is_first_copy(self) -> bool:
        return not any((self.parameter.device_mesh.get_coordinate() or [])[:-1])

    def own_part(self, complete: Tensor) -> Tensor:
        return complete[self.own_rows.start : self.own_rows.stop]

    def gather(self, local: Tensor) -> Tensor:
        """The complete tensor, from each rank's `local`, which has the shape of its shard."""
        like = self.parameter
        parts = DTensor.from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        if not self.experts:
            return parts.full_tensor()
        return DTensor.from_local(parts.full_tensor(), self.experts.mesh, [ShardedAxis(0)]).full_tensor()


class FsdpShards:
    def __init__(
        self,
        model: Any,
        dtypes: Dtypes,
        *,
        mesh: Mesh,
        placement: Placement,
        config: EngineConfig,
        offload: bool,
        trains: bool,
    ) -> None:
        self._dtypes, self._device, self._config = dtypes, placement.device, config
        self._mesh, self._root = mesh.device_mesh(placement.device.type), Root(model)
        meshes = dict.fromkeys((*layers_of(model), self._root), self._mesh)
        self.experts = None
        # A teacher may have no experts, or a number that the ranks do not divide.
        if mesh.expert_size > 1 and can_divide_experts(model, mesh.expert_size):
            expert_mesh = mesh.expert_mesh(placement.device.type)
            self.experts = DividedExperts(model, expert_mesh)
            meshes = dict.fromkeys(self.experts.blocks.values(), expert_mesh[tuple(mesh.axes)]) | meshes
        trained = {name: dtypes[name] for name, weight in model.named_parameters() if weight.requires_grad}
        # A trained weight is sharded in fp32, so its shards also serve as its master weight.
        masters = trained if trains and not is_compensated(config.optimizer, trained.values()) else {}
        stored = {w: torch.float32 if name in masters else dtypes[name] for name, w in model.named_parameters()}
        reduced = torch.bfloat16 if config.fsdp_reduce_dtype == "bf16" else torch.float32
        options: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(placement.dtype, reduced, cast_forward_inputs=False),
            "offload_policy": CPUOffloadPolicy(placement.device.type != "cpu") if offload else OffloadPolicy(),
        }
        for unit, own_mesh in meshes.items():
            for weight in unit.parameters():  # one layer at a time, so the complete model is never in fp32
                if weight in stored:
                    _read_own_rows(weight, stored.pop(weight), own_mesh, self._device)
            reshards = unit is not self._root and (config.fsdp_full_shard or not trains)
            fully_shard(unit, mesh=own_mesh, reshard_after_forward=reshards, **options)
        cast(FSDPModule, self._root).set_reshard_after_backward(False, recurse=False)
        self.run(tuple)  # FSDP finishes its setup in the first pass, and must see which weights train
        self.reshard()
        blocks = self.experts.blocks if self.experts else {}
        self._weights = {
            name: ShardedWeight(weight, self.experts if name.rpartition(".")[0] in blocks else None)
            for name, weight in model.named_parameters()
        }

    def run(self, compute: Callable[[], Any]) -> Any:
        self._root.compute = compute
        return self._root()

    def backward(self, compute: Callable[[], Tensor]) -> None:
        self.run(compute).backward()

    def reshard(self) -> None:
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def weight(self, name: str) -> Tensor:
        sharded = self._weights[name]
        return sharded.gather(sharded.local.detach().to(self._device, self._dtypes[name]))

    @torch.no_grad()
    def assign(self, name: str, value: Tensor) -> None:
        self._weights[name].local.copy_(self._weights[name].own_part(value))

    def make_optimizer(self, dummy_backward: Callable[[], None]) -> Optimizer:
        trained = {name: weight for name, weight in self._weights.items() if weight.parameter.requires_grad}
        return ShardOptimizer(trained, self._dtypes, self._device, self._mesh, self._config.optimizer)


class ShardOptimizer(Optimizer):
    """AdamW is elementwise, so the plain optimizer works on a rank's shards.

    Only the gradient norm needs communication between ranks.
    """

    def __init__(
        self,
        sharded: dict[str, ShardedWeight],
        dtypes: Dtypes,
        device: torch.device,
        mesh: DeviceMesh,
        config: OptimizerConfig,
    ) -> None:
        self._sharded, self._dtypes, self._device, self._mesh = sharded, dtypes, device, mesh
        super().__init__({name: nn.Parameter(one.local.detach()) for name, one in sharded.items()}, config)

    def zero_grad(self) -> None:
        super().zero_grad()
        for weight in self._sharded.values():
            weight.parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        masters = {f"master/{n}": m for n, m in self.masters.items() if m.dtype != self._dtypes[n]}
        return super().state() | masters

    def full_state(self) -> dict[str, PendingTensor]:
        def pending(key: str, local: Tensor) -> PendingTensor:
            like = self._sharded[key.partition("/")[2]]
            if key.startswith("step/"):
                return PendingTensor.of(local)
            shard = Shard(local, like.own_rows.start, like.is_first_copy)
            return PendingTensor(
                like.shape, local.dtype, lambda: like.gather(local.detach().to(self._device)), shard
            )

        return {key: pending(key, local) for key, local in self.state().items()}

    def _own_part(self, key: str, tensors: Mapping[str, Tensor]) -> Tensor:
        like = self._sharded[key.partition("/")[2]]
        return tensors.rows(key, like.own_rows) if isinstance(tensors, ReadsRows) else like.own_part(tensors[key])

    def _gradients(self) -> dict[str, Tensor]:
        for name, weight in self._sharded.items():
            gradient = cast(DTensor | None, weight.parameter.grad)
            self.masters[name].grad = local = None if gradient is None else gradient.to_local()
            if weight.experts and local is not None:
                # An expert gets the tokens of several ranks, which FSDP's average counts as those of one.
                local.div_(weight.experts.size)
        return super()._gradients()

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """The ranks on the axis `shard` hold each value once, those of the experts too."""
        own = super()._norm(gradients)
        square = own.square().to(self._device)
        dist.all_reduce(square, group=self._mesh.get_group("shard"))
        return square.sqrt().to(own.device)


def layers_of(module: nn.Module, names: frozenset[str] = frozenset()) -> Iterator[nn.Module]:
    names |= set(getattr(module, "_no_split_modules", None) or ())
    for child in module.children():
        is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in names
        if is_layer and isinstance(module, nn.ModuleList):
            yield child
        else:
            yield from layers_of(child, names)


def _read_own_rows(weight: Tensor, dtype: torch.dtype, mesh: DeviceMesh, device: torch.device) -> None:
    """The other rows stay empty, because `fully_shard` keeps only this rank's."""
    rows, values = _chunk(len(weight), mesh), torch.empty(weight.shape, dtype=dtype, device=device)
    values[rows.start : rows.stop] = values_of(weight, rows).to(device)
    fill(weight, values)


def _chunk(rows: int, mesh: DeviceMesh) -> range:
    """FSDP splits the first axis as torch.chunk does, so the last ranks may have fewer rows or none."""
    each = math.ceil(rows / mesh.size(-1))
    return range(rows)[each * mesh.get_local_rank("shard") :][:each]
