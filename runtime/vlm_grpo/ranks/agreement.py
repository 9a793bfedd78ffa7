"""Ranks that were started with different settings, rows or weights would train on, wrongly."""

from typing import Any

from vlm_grpo.config.schema import Settings
from vlm_grpo.findings import InputError
from vlm_grpo.ranks.world import World

# Each node may keep its files elsewhere. What is in the rows and the model is compared apart.
_PATHS = (
    *("model_name_or_path", "processor_name_or_path", "data_file_paths", "image_folders", "val_file_paths"),
    *("val_image_folders", "chat_template", "format_prompt", "model_adapter", "output_dir"),
)
_OWN_TO_A_NODE = (*_PATHS, "nproc_per_node", "nnodes", "run_name")


def require_same_on_all_ranks(world: World, what: str, value: Any) -> None:
    values = world.gather(value)
    for rank in (rank for rank, other in enumerate(values) if other != values[0]):
        raise _differing(rank, f"its {what}")


def require_same_settings_on_all_ranks(world: World, settings: Settings) -> None:
    values = world.gather(settings.model_dump(mode="json", exclude=set(_OWN_TO_A_NODE)))
    for rank, other in enumerate(values):
        if names := [name for name in other if other[name] != values[0].get(name)]:
            raise _differing(rank, ", ".join(names))


def _differing(rank: int, what: str) -> InputError:
    fix = "Give every node the same settings, the same files and the same version of vlm-grpo."
    return InputError("ranks-differ", f"Rank {rank} differs from rank 0 in {what}.", fix)
