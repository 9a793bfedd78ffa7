"""Whether a command runs in this process or on ranks, and starting those."""

import os
from collections.abc import Sequence
from contextlib import closing

from vlm_grpo.cli.command import Outcome
from vlm_grpo.config.resolve import Resolved, is_under_torchrun
from vlm_grpo.config.schema import Settings
from vlm_grpo.cores import usable_cores
from vlm_grpo.findings import Finding
from vlm_grpo.interrupts import StopRequest
from vlm_grpo.launch.job import Job, Seat
from vlm_grpo.launch.node import Node
from vlm_grpo.launch.ray_launcher import run_on_ray
from vlm_grpo.launch.supervision import supervise
from vlm_grpo.tracking.console import Console


def run_on_ranks(command: str, arguments: Sequence[str], resolved: Resolved, console: Console) -> Outcome | None:
    """Run `vlm-grpo COMMAND` on the ranks that the settings name. None: this process should do the work.

    `arguments` are those of the command. The ranks get its flags, and the resolved settings as --config.
    Call `variables.adopt_scheduler` before resolving, for tasks of srun to count as ranks.
    """
    if is_under_torchrun():
        return None
    settings = resolved.settings
    os.environ.update(resolved.environment)  # it may hide devices, or name a cluster
    if settings.launcher == "ray":
        return run_on_ray(Job.of(command, arguments, resolved, console.findings), settings, console)
    if resolved.batch.ranks == 1 or (ranks := _ranks_here(settings)) == 1:
        return None
    if ranks < resolved.batch.ranks:
        message = f"The settings ask for {resolved.batch.ranks} devices. {ranks} ranks here take the same batch."
        fix = "For several nodes, use `vlm-grpo multinode`, srun or --launcher ray."
        fix = fix if settings.nnodes > 1 else f"Pass --nproc_per_node {ranks}, with --prompts_per_step."
        console.report(Finding("warning", "fewer-ranks", message, fix))
    job = Job.of(command, arguments, resolved, console.findings).changed({"nproc_per_node": ranks, "nnodes": 1})
    stop = StopRequest()
    with stop.listening(), closing(Node(job, Seat(ranks, threads=max(1, usable_cores() // ranks)))) as node:
        ending = supervise([node], stop, console)
    return ending.delivered(console)


def ranks_that_start(settings: Settings) -> int:
    """How many ranks a command gets from here, which may be fewer than the settings ask for."""
    has_all = is_under_torchrun() or settings.launcher == "ray"
    return settings.nproc_per_node * settings.nnodes if has_all else _ranks_here(settings)


def _ranks_here(settings: Settings) -> int:
    wanted = settings.nproc_per_node
    if wanted > 1 and not settings.use_cpu and settings.accelerator != "cpu" and (devices := _accelerators()):
        return min(wanted, devices)
    # More ranks than cores is a config that was written for GPUs.
    return wanted if wanted <= usable_cores() else 1


def _accelerators() -> int:
    import torch

    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return torch.accelerator.device_count() if accelerator and accelerator.type != "mps" else 0
