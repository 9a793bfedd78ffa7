"""How ranks are started."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from vlm_grpo.config.fields import Section, setting
from vlm_grpo.findings import Finding

if TYPE_CHECKING:
    from vlm_grpo.config.schema import Settings


class LaunchSettings(Section):
    """Launching"""

    nproc_per_node: int = setting(1, "Ranks a node, one a device. Above 1, torchrun is started.", ge=1, free=True)
    nnodes: int = setting(1, "Nodes. Several need torchrun on each, srun or Ray.", ge=1, free=True)
    launcher: Literal["torchrun", "ray"] = setting("torchrun", "What starts the ranks.", free=True)
    ray_address: str | None = setting(
        None, "HOST:PORT, auto or local. Default: RAY_ADDRESS, else local for one node.", min_length=1, free=True
    )
    ray_cpus_per_rank: int | None = setting(
        None, "Cores to reserve and use. Default: 1, or an equal share on a local cluster.", ge=1, free=True
    )
    ray_max_restarts: int = setting(3, "Times to resume after a worker is lost.", ge=0, free=True)
    ray_restart_wait: float = setting(600.0, "Seconds to wait for a lost node's replacement.", ge=0, free=True)


def check(settings: Settings) -> Iterator[Finding]:
    if settings.launcher == "ray" and settings.ray_address == "local" and settings.nnodes > 1:
        message = f"A local Ray cluster is one node, and nnodes is {settings.nnodes}."
        yield Finding("error", "settings-conflict", message, "Name a cluster in --ray_address, or use --nnodes 1.")


def unused(settings: Settings) -> list[tuple[object, str, str]]:
    """When which settings cannot matter, and why."""
    from vlm_grpo.config.resolve import is_under_torchrun  # which imports this module

    ray_settings = " ".join(name for name in LaunchSettings.model_fields if name.startswith("ray_"))
    return [
        (not settings.ray_max_restarts, "ray_restart_wait", "ray_max_restarts is 0"),
        (settings.launcher != "ray", ray_settings, "the launcher is not ray"),
        (is_under_torchrun(), f"launcher {ray_settings}", "torchrun or srun has started the ranks already"),
    ]
