"""How the model is spread over the ranks."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import BeforeValidator

from vlm_grpo.config.fields import Section, setting
from vlm_grpo.config.vllm_settings import wanted_rollout
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings

_FSDP = "fsdp_size fsdp_full_shard fsdp_cpu_offload fsdp_reference_offload fsdp_reduce_dtype"


def _deepspeed_name(value: Any) -> Any:
    if isinstance(value, dict):
        return json.dumps(value)
    return None if str(value).lower() in ("false", "f", "no", "n", "0", "0.0", "none", "null", "") else value


class EngineSettings(Section):
    """Engine (none changes the update beyond rounding)"""

    accelerator: Literal["cpu", "cuda", "npu", "xpu"] | None = setting(
        None, "The kind of device. Default: the one that torch finds.", free=True
    )
    engine: Literal["ddp", "fsdp"] | None = setting(
        None, "ddp keeps a whole model on every rank; fsdp shards it. Default: ddp.", free=True
    )
    deepspeed: Annotated[str | None, BeforeValidator(_deepspeed_name)] = setting(
        None, "Shard with DeepSpeed: zero2, zero3, zero3_offload or a JSON file.", free=True
    )
    fsdp_size: int | None = setting(
        None, "Ranks that share one copy of the model (hybrid sharding). Default: all.", ge=1, free=True
    )
    fsdp_full_shard: bool = setting(True, "false keeps gathered layers until the backward pass.", free=True)
    fsdp_cpu_offload: bool = setting(False, "Keep the shards and the optimizer on the host.", free=True)
    fsdp_reference_offload: bool = setting(False, "Keep the reference model's shards on the host.", free=True)
    fsdp_reduce_dtype: Literal["fp32", "bf16"] = setting("fp32", "Precision of the gradients' sum.", free=True)
    offload_optimizer: bool = setting(False, "Keep AdamW's moments on the host between updates.", free=True)
    ds3_gather_for_generation: bool = setting(
        True, "Gather sharded weights once for sampling. false gathers them for every token.", free=True
    )
    ddp_timeout: float = setting(1800.0, "Seconds without progress after which all ranks exit.", gt=0, free=True)


def check(settings: Settings) -> Iterator[Finding]:
    s, ranks = settings, settings.nproc_per_node * settings.nnodes
    conflicts = (
        (
            s.use_cpu and s.accelerator not in (None, "cpu"),
            f"use_cpu and accelerator {s.accelerator} name different devices.",
            "Keep one of them.",
        ),
        (
            s.engine == "fsdp" and s.fsdp_size and ranks > s.fsdp_size and ranks % s.fsdp_size,
            f"{ranks} ranks do not divide into sets of fsdp_size {s.fsdp_size}.",
            "Use the number of devices in a node.",
        ),
    )
    for applies, message, fix in conflicts:
        if applies:
            yield Finding("error", "settings-conflict", message, fix)
    if _shards_weights(s) and not s.ds3_gather_for_generation and wanted_rollout(s) == "builtin":
        message = f"Every step will gather all weights for each of up to {s.max_completion_length} tokens."
        fix = "Remove --ds3_gather_for_generation false. If the weights do not fit one device, sample with vLLM."
        yield Finding("warning", "slow-generation", message, fix)


def _shards_weights(settings: Settings) -> bool:
    return settings.deepspeed != "zero2" if settings.deepspeed else settings.engine == "fsdp"


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    s = settings
    return [
        (s.deepspeed, "engine", "deepspeed is set"),
        (s.engine != "fsdp" or s.deepspeed, _FSDP, "the engine is not fsdp"),
        (not s.beta or s.use_peft, "fsdp_reference_offload", "there is no second model"),
        (s.deepspeed, "offload_optimizer", "DeepSpeed's config says what is offloaded"),
        (not _shards_weights(s), "ds3_gather_for_generation", "the weights are not sharded"),
    ]
