"""Starting the engine that a run's plan names."""

from functools import partial

import torch.distributed as dist

from vlm_grpo.config.components import EngineConfig
from vlm_grpo.config.engine_plan import EnginePlan
from vlm_grpo.core.findings import InputError
from vlm_grpo.distributed.engine import Engine
from vlm_grpo.distributed.mesh import Mesh
from vlm_grpo.distributed.process_group import backend_for
from vlm_grpo.distributed.world import World
from vlm_grpo.models.device import Placement
from vlm_grpo.models.encoding import Encoder
from vlm_grpo.models.policy import Policy


def start_engine(
    plan: EnginePlan, policy: Policy, encoder: Encoder, placement: Placement, config: EngineConfig, world: World
) -> Engine:
    if not plan.is_sharded:
        return Engine(policy, config, Mesh.replicated(world))
    from vlm_grpo.distributed.fsdp import FsdpShards
    from vlm_grpo.distributed.sharded import ShardedEngine, Sharder
    from vlm_grpo.distributed.zero import ZeroShards

    samples_on_shards = not config.ds3_gather_for_generation and plan.name != "zero2"
    if samples_on_shards and config.sampler == "builtin" and not policy.shares_prompt:
        message = (
            "Sampling on sharded weights needs prompt sharing, "
            "but the model does not support it or --share_prompt is false."
        )
        raise InputError("setting-unsupported", message, "Remove --ds3_gather_for_generation false, or use vLLM.")
    if not dist.is_initialized():
        dist.init_process_group(backend_for(placement.device), store=dist.HashStore(), rank=0, world_size=1)
    zero = plan.zero
    ranks_per_copy = None if zero else config.fsdp_size  # DeepSpeed always shards over all ranks
    mesh = Mesh.sharded(world, ranks_per_copy, plan.sequence_parallel_size, plan.expert_parallel_size)
    fsdp = partial(FsdpShards, mesh=mesh, placement=placement, config=config)
    offloads = zero.offloads_weights if zero else config.fsdp_cpu_offload
    shard_policy: Sharder = partial(fsdp, offload=offloads, trains=plan.trains)
    if zero and plan.trains:
        shard_policy = partial(ZeroShards, placement=placement, config=config, zero=zero)
    return ShardedEngine(
        policy,
        config,
        mesh,
        shard_policy=shard_policy,
        # A model that only runs forward needs nothing from DeepSpeed, so FSDP shards it under both engines.
        shard_frozen=partial(fsdp, offload=offloads or config.fsdp_reference_offload, trains=False),
        encoder=encoder,
        placement=placement,
        samples_on_shards=samples_on_shards,
    )
