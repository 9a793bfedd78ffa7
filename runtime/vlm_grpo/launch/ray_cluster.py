"""Reaching or starting a Ray cluster, and reserving a job's devices on it."""

import importlib.util
import logging
import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from vlm_grpo.config.schema import Settings
from vlm_grpo.core.findings import InputError, MissingDependency, describe, excerpt
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.core.processes import usable_cores

_CONNECT_SECONDS = 10
_RESOURCES = {"cpu": "CPU", "cuda": "GPU", "xpu": "GPU", "npu": "NPU"}
# For the processes of a cluster that we start. The first variable keeps them on loopback.
# Even with usage reporting off, Ray queries cloud metadata addresses to find out where it runs.
# A proxy URL without a host makes those requests fail before they are sent.
LOCAL_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "http_proxy": "http://", "no_proxy": ""}


@dataclass(frozen=True)
class Demand:
    """What each of a job's nodes reserves."""

    nodes: int
    ranks: int
    device: str  # Ray's name: CPU, GPU or NPU
    cores_per_rank: int

    @classmethod
    def of(cls, settings: Settings, offered: Sequence[Mapping[str, float]]) -> "Demand":
        found = next((name for name in ("GPU", "NPU") if any(node.get(name) for node in offered)), "CPU")
        device = "CPU" if settings.use_cpu else _RESOURCES.get(settings.accelerator or "", found)
        ranks = settings.nproc_per_node
        share = min(usable_cores(), int(offered[0].get("CPU", 0))) // ranks if is_local(settings) else 1
        return cls(settings.nnodes, ranks, device, settings.ray_cpus_per_rank or max(1, share))

    @property
    def bundle(self) -> dict[str, int]:
        return {self.device: self.ranks} | {"CPU": self.ranks * self.cores_per_rank}

    def __str__(self) -> str:
        return f"{self.nodes} node(s) with {self._amounts(self.bundle)} each"

    def require(self, offered: Sequence[Mapping[str, float]]) -> None:
        fitting = [node for node in offered if all(node.get(name, 0) >= n for name, n in self.bundle.items())]
        if len(fitting) < self.nodes:
            have = "; ".join(self._amounts(node) for node in offered[:8]) + ("; ..." if len(offered) > 8 else "")
            message = f"The run needs {self}. Ray's {len(offered)} node(s) have {have}."
            fix = "Add nodes, or lower --nnodes (trainer.nnodes) or --nproc_per_node (trainer.n_gpus_per_node)."
            raise InputError("resources-short", message, fix)

    def _amounts(self, resources: Mapping[str, float]) -> str:
        return " and ".join(f"{resources.get(name, 0):g} {name}" for name in self.bundle)


def address_of(settings: Settings) -> str:
    return settings.ray_address or os.environ.get("RAY_ADDRESS") or ("auto" if settings.nnodes > 1 else "local")


def is_local(settings: Settings) -> bool:
    return address_of(settings) == "local"


@contextmanager
def connected(settings: Settings) -> Iterator[Any]:
    """Yields the `ray` module. It is imported late, because Ray reads its environment variables on import."""
    if not importlib.util.find_spec("ray"):
        fix = "python -m pip install ray"
        raise MissingDependency("dependency-missing", "--launcher ray needs the package ray.", fix)
    address = address_of(settings)
    if address not in ("auto", "local"):
        _require_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    local = {"include_dashboard": False, "object_store_memory": 100 * 2**20}  # nothing large goes through Ray
    with _variables(LOCAL_VARIABLES if is_local(settings) else {}):
        import ray

        try:
            ray.init(address, logging_level=logging.ERROR, **(local if is_local(settings) else {}))
        except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise _unreachable(address, describe(error, 300)) from error
    try:
        yield ray
    finally:
        ray.shutdown()


def offered_resources(ray: Any) -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@contextmanager
def reserved(ray: Any, demand: Demand, seconds: float, stop: StopRequest) -> Iterator[Any]:
    """Yields a placement group with one bundle per node, or None if the resources are not free in time."""
    group = ray.util.placement_group([demand.bundle] * demand.nodes, strategy="STRICT_SPREAD")
    deadline = time.monotonic() + seconds
    try:
        while not (is_ready := group.wait(1)) and time.monotonic() < deadline:
            stop.check()
        yield group if is_ready else None
    finally:
        ray.util.remove_placement_group(group)


def _require_reachable(address: str) -> None:
    """Fail early if nothing listens at the address. Ray itself would keep retrying for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port) or parts.scheme not in ("", "ray"):
            raise ValueError("it is not HOST:PORT, auto or local")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise _unreachable(address, str(error)) from error


def _unreachable(address: str, problem: str) -> InputError:
    fix = "Set --ray_address to the HOST:PORT that `ray start --head` printed, or to `local` for one node."
    return InputError("ray-unreachable", f"Cannot use Ray at {excerpt(address)}: {problem.rstrip('.')}.", fix)


@contextmanager
def _variables(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
