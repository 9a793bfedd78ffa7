"""Decides whether a command runs in this process or on several ranks, and starts the ranks."""

import os
from collections.abc import Sequence
from contextlib import closing

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, Outcome
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.processes import is_under_torchrun, usable_cores
from vlm_grpo.launch.job import Job, Slot
from vlm_grpo.launch.node import Node
from vlm_grpo.launch.ray_launcher import run_on_ray
from vlm_grpo.launch.supervision import supervise
from vlm_grpo.resolver.resolve import Resolved


def run_on_ranks(command: str, arguments: Sequence[str], resolved: Resolved, console: Console) -> Outcome | None:
    """Run `vlm-grpo COMMAND` on the ranks that the settings ask for.

    Returns None if this process should do the work itself.
    `arguments` are the command's arguments. The ranks get their flags, and the resolved settings as --config.
    Call `variables.adopt_scheduler` before resolving, so that srun tasks count as ranks.
    """
    if is_under_torchrun():
        return None
    settings = resolved.settings
    os.environ.update(resolved.environment)  # these variables may hide devices, or name a cluster
    if settings.launcher == "ray":
        return run_on_ray(Job.of(command, arguments, resolved, console.findings), settings, console)
    if resolved.batch.ranks == 1 or (ranks := _ranks_here(settings)) == 1:
        return None
    if ranks < resolved.batch.ranks:
        message = (
            f"The settings ask for {resolved.batch.ranks} devices, but only {ranks} ranks run on this machine. "
            "The batch stays the same."
        )
        fix = "For several nodes, use `vlm-grpo multinode`, srun or --launcher ray."
        fix = fix if settings.nnodes > 1 else f"Pass --nproc_per_node {ranks}, with --prompts_per_step."
        console.report(Finding("warning", "fewer-ranks", message, fix))
    job = Job.of(command, arguments, resolved, console.findings).changed({"nproc_per_node": ranks, "nnodes": 1})
    stop = StopRequest()
    with stop.listening(), closing(Node(job, Slot(ranks, threads=max(1, usable_cores() // ranks)))) as node:
        ending = supervise([node], stop, console)
    return ending.report(console)


def ranks_that_start(settings: Settings) -> int:
    """How many ranks a command started here will have. This may be fewer than the settings ask for."""
    has_all = is_under_torchrun() or settings.launcher == "ray"
    return settings.nproc_per_node * settings.nnodes if has_all else _ranks_here(settings)


def _ranks_here(settings: Settings) -> int:
    wanted = settings.nproc_per_node
    if wanted > 1 and not settings.use_cpu and settings.accelerator != "cpu" and (devices := _accelerators()):
        return min(wanted, devices)
    # A config that asks for more ranks than there are cores was written for GPUs, so only one rank runs.
    return wanted if wanted <= usable_cores() else 1


def _accelerators() -> int:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if accelerator and accelerator.type != "mps" else 0
