"""The blocks of experts of a MoE model, as transformers' plan for expert parallelism names them."""

from fnmatch import fnmatchcase
from typing import Any

from vlm_grpo.core.findings import InputError
from vlm_grpo.models.families.base import ModelFamily

DISPATCH = "ep_dispatch_experts"  # the plan's style for a module whose tokens go to their experts' ranks


def expert_blocks(model: Any) -> dict[str, Any]:
    """By name. Each weight of a block has one row per expert."""
    patterns = [pattern for pattern, style in (getattr(model, "ep_plan", None) or {}).items() if style == DISPATCH]
    return {name: one for name, one in model.named_modules() if any(fnmatchcase(name, p) for p in patterns)}


def expert_parallel_sizes(family: ModelFamily) -> list[int]:
    text = family.config.get_text_config()
    has_plan = DISPATCH in (getattr(text, "base_model_ep_plan", None) or {}).values()
    counts = (getattr(text, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    experts = next(filter(None, counts), 1) if has_plan else 1
    return [size for size in range(1, experts + 1) if experts % size == 0]


def require_expert_parallel(family: ModelFamily, size: int) -> None:
    if size > 1 and size not in (sizes := expert_parallel_sizes(family)):
        reason = f"it has {sizes[-1]} experts" if sizes[1:] else "it has no experts that transformers can divide"
        message = f"This {family.config.model_type} model cannot use expert_parallel_size {size}: {reason}."
        raise InputError("setting-unsupported", message, f"The sizes that work: {', '.join(map(str, sizes))}.")
