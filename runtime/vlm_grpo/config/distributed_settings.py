"""The settings for how ranks are started, and how the model is distributed over them."""

import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from vlm_grpo.config.fields import Section, setting


def _deepspeed_name(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value)
    return None if str(value).lower() in ("false", "f", "no", "n", "0", "0.0", "none", "null", "") else value


class EngineSettings(Section):
    """Engine (these settings change the update only by rounding)"""

    accelerator: Literal["cpu", "cuda", "npu", "xpu"] | None = setting(
        None, "The kind of device to run on. Default: the kind that torch finds.", may_change=True
    )
    engine: Literal["ddp", "fsdp"] | None = setting(
        None,
        "How the ranks hold the model: ddp keeps a complete copy on every rank, and fsdp shards the model with "
        "FSDP2. Default: ddp.",
        may_change=True,
    )
    deepspeed: Annotated[str | None, BeforeValidator(_deepspeed_name)] = setting(
        None,
        "Shard with DeepSpeed. Pass a preset (zero2, zero3 or zero3_offload) or a DeepSpeed JSON file.",
        may_change=True,
    )
    fsdp_size: int | None = setting(
        None,
        "The number of ranks that FSDP shards one copy of the model over (hybrid sharding). Default: all ranks.",
        ge=1,
        may_change=True,
    )
    fsdp_full_shard: bool = setting(
        True,
        "If true, FSDP frees each gathered layer after its forward pass. If false, FSDP keeps the gathered "
        "layers until the backward pass, which uses more memory.",
        may_change=True,
    )
    fsdp_cpu_offload: bool = setting(
        False, "Keep FSDP's weight shards and the optimizer state in host memory.", may_change=True
    )
    fsdp_reference_offload: bool = setting(
        False, "Keep the FSDP shards of the reference model in host memory.", may_change=True
    )
    fsdp_reduce_dtype: Literal["fp32", "bf16"] = setting(
        "fp32", "The precision in which FSDP sums gradients over the ranks.", may_change=True
    )
    sequence_parallel_size: int = setting(
        1,
        "With FSDP, the number of ranks that divide the tokens and images of each pass among them (Ulysses). It "
        "saves memory on long sequences.",
        ge=1,
        may_change=True,
    )
    expert_parallel_size: int = setting(
        1,
        "With FSDP, the number of ranks that divide the experts of a MoE model among them. Tokens go to their "
        "experts, so the experts are not gathered.",
        ge=1,
        may_change=True,
    )
    offload_optimizer: bool = setting(
        False, "Keep AdamW's moments in host memory between updates.", may_change=True
    )
    ds3_gather_for_generation: bool = setting(
        True,
        "If true, sharded weights are gathered once per rollout for the built-in sampler. If false, they are "
        "gathered again for every token, which uses less memory and is much slower.",
        may_change=True,
    )
    ddp_timeout: float = setting(
        1800.0, "All ranks exit if no rank makes progress for this many seconds.", gt=0, may_change=True
    )


class LaunchSettings(Section):
    """Launching"""

    nproc_per_node: int = setting(
        1,
        "The number of ranks per node, with one rank per device. If it is above 1, vlm-grpo starts the ranks "
        "itself, by default with torchrun.",
        ge=1,
        may_change=True,
    )
    nnodes: int = setting(
        1,
        "The number of nodes. To use several nodes, start the run with torchrun on each node, with srun, or with "
        "Ray.",
        ge=1,
        may_change=True,
    )
    launcher: Literal["torchrun", "ray"] = setting(
        "torchrun", "The program that starts the ranks.", may_change=True
    )
    ray_address: str | None = setting(
        None,
        "The Ray cluster to use: HOST:PORT, auto or local. Default: RAY_ADDRESS if it is set, otherwise local "
        "for one node and auto for several.",
        min_length=1,
        may_change=True,
    )
    ray_cpus_per_rank: int | None = setting(
        None,
        "The number of CPU cores that each rank reserves from Ray and uses. Default: 1, or an equal share of the "
        "cores on a local cluster.",
        ge=1,
        may_change=True,
    )
    ray_max_restarts: int = setting(
        3, "Maximum number of times that the run resumes after a Ray worker is lost.", ge=0, may_change=True
    )
    ray_restart_wait: float = setting(
        600.0, "The number of seconds to wait for Ray to replace a lost node.", ge=0, may_change=True
    )
