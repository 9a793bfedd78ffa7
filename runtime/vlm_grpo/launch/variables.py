"""The environment variables that make a process a rank."""

import os
import re
from collections.abc import Mapping

from vlm_grpo.core.findings import InputError
from vlm_grpo.core.network import interface_towards
from vlm_grpo.core.processes import is_under_torchrun

_FIRST_PORT, _PORTS = 20000, 10000  # below Linux's range of ephemeral ports


def adopt_scheduler() -> None:
    """Turn an srun task into a rank, and make gloo use the network interface that reaches the master."""
    variables = os.environ
    if not is_under_torchrun():
        variables.update(slurm_rank(variables))
    on_several_nodes = is_under_torchrun() and variables.get("LOCAL_WORLD_SIZE") != variables["WORLD_SIZE"]
    # By default gloo uses the address of the host name, which many systems map to loopback.
    if on_several_nodes and (interface := interface_towards(variables.get("MASTER_ADDR", "localhost"))):
        variables.setdefault("GLOO_SOCKET_IFNAME", interface)


def slurm_rank(variables: Mapping[str, str]) -> dict[str, str]:
    """torchrun's variables, if this process is one of several srun tasks. Empty for any other process.

    sbatch's shell has SLURM_PROCID and SLURM_NTASKS too, but no step. `srun --pty` has a step and one shell.
    """
    if variables.get("SLURM_STEP_NUM_TASKS", "1") == "1" or "SLURM_PTY_PORT" in variables:
        return {}
    try:
        tasks, node, local, job, step = (
            int(variables[f"SLURM_{name}"])
            for name in ("STEP_NUM_TASKS", "NODEID", "LOCALID", "JOB_ID", "STEP_ID")
        )
        layout, hosts = variables["SLURM_STEP_TASKS_PER_NODE"], variables["SLURM_STEP_NODELIST"]
        counts = {int(part.partition("(")[0]) for part in layout.split(",")}
    except (KeyError, ValueError) as error:
        message = f"This looks like a task of srun, but its SLURM_ variables are incomplete ({error})."
        raise InputError("bad-cluster", message, "Unset SLURM_STEP_NUM_TASKS to run it alone.") from error
    if len(counts) > 1:
        message = f"srun gave the nodes unequal numbers of tasks: {layout}."
        raise InputError(
            "bad-cluster", message, "Pass --nodes and --ntasks-per-node to srun, with one task per device."
        )
    (per_node,) = counts
    rank = {
        "RANK": node * per_node + local,  # SLURM_PROCID would scatter a node's ranks under a cyclic distribution
        "WORLD_SIZE": tasks,
        "LOCAL_RANK": local,
        "LOCAL_WORLD_SIZE": per_node,
        "MASTER_ADDR": variables.get("MASTER_ADDR") or ("127.0.0.1" if tasks == per_node else _first_host(hosts)),
        "MASTER_PORT": variables.get("MASTER_PORT") or _FIRST_PORT + (job * 16 + step) % _PORTS,
    }
    return {name: str(value) for name, value in rank.items()}


def _first_host(hosts: str) -> str:
    """The first host of a list such as `gpu[03-04,07],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).split(",")[0]
