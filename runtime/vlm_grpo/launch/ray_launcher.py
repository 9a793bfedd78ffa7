"""`--launcher ray`: an actor on each node starts the ranks, and they are restarted if a rank is lost."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlm_grpo import __version__
from vlm_grpo.config.schema import Settings
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Finding, InputError, Outcome, RunError, describe
from vlm_grpo.core.interrupts import StopRequest
from vlm_grpo.launch.job import Job, NodeState, Slot
from vlm_grpo.launch.ray_cluster import LOCAL_VARIABLES, Demand, connected, is_local, offered_resources, reserved
from vlm_grpo.launch.ray_node import RayNode, Survey
from vlm_grpo.launch.shipping import Shipment, redirected, shipments
from vlm_grpo.launch.supervision import LOSSES, Ending, supervise

_FREE_RESOURCES_SECONDS = 15
# These environment variables are forwarded to each node, unless the node sets them itself.
_FORWARDED = ("HF_", "WANDB_", "MLFLOW_", "SWANLAB_", "OPENAI_", "NCCL_", "HCCL_", "VLLM_", "PYTORCH_")
_FORWARDED_NAMES = ("DEBUG_MODE", "LOG_PATH", "VLM_GRPO_ROUTER_KEY", "VLM_GRPO_GATEWAY_KEY")
_INSTALL = f"Install vlm-grpo {__version__} in the Python that runs `ray start`, on every node."


def run_on_ray(job: Job, settings: Settings, console: Console) -> Outcome:
    folder = Path(settings.output_dir).expanduser().absolute() if settings.output_dir else None
    job = replace(job, settings=job.settings | {"output_dir": folder and str(folder)})
    files, stop = shipments(job.settings), StopRequest()
    with connected(settings) as ray, stop.listening():  # in this order, since Ray sets its own signal handler
        offered = offered_resources(ray)
        demand = Demand.of(settings, offered)
        demand.require(offered)
        console.say(f"Reserving {demand}.")
        launch = _Launch(ray, settings, demand, folder, files, stop, console)
        ending = launch.run_with_restarts(_on_reserved_devices(job, settings, demand))
    return ending.report(console)


def _on_reserved_devices(job: Job, settings: Settings, demand: Demand) -> Job:
    # Ray tells each actor which devices are its own.
    variables = {name: value for name, value in job.environment.items() if not name.endswith("_VISIBLE_DEVICES")}
    variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(demand.cores_per_rank))
    if is_local(settings):
        variables |= {name: os.environ.get(name, os.environ.get(name.upper(), "")) for name in LOCAL_VARIABLES}
    return replace(job.changed({"use_cpu": True}) if demand.device == "CPU" else job, environment=variables)


class _Launch:
    def __init__(
        self,
        ray: Any,
        settings: Settings,
        demand: Demand,
        folder: Path | None,
        files: list[Shipment],
        stop: StopRequest,
        console: Console,
    ) -> None:
        self._ray, self._settings, self._demand, self._folder = ray, settings, demand, folder
        self._files, self._stop, self._console = files, stop, console
        self._shipped: list[Shipment] | None = None  # decided once, so that a restart has the same settings

    def run_with_restarts(self, job: Job) -> Ending:
        start_time, max_restarts = self._last_start_time(), self._settings.ray_max_restarts
        if not (ending := self._attempt(job, _FREE_RESOURCES_SECONDS)):
            message = f"The run needs {self._demand}, but other jobs are using those resources."
            raise InputError("resources-short", message, "`ray status` shows what is in use.")
        for restart in range(1, max_restarts + 1):
            if not ending.errors or ending.errors[0].code not in LOSSES:
                break
            self._stop.check()
            message = (
                f"{ending.errors[0].message} Restart {restart} of {max_restarts} resumes from the last checkpoint."
            )
            self._console.report(
                Finding("warning", "worker-lost", message, "Lower --save_steps to lose less work.")
            )
            self._wait_for_the_folder()
            if self._last_start_time() != start_time:  # otherwise the folder's contents are from another launch
                job = job.changed(self._resume_settings())
            if not (again := self._attempt(job, wait := self._settings.ray_restart_wait)):
                message = f"The cluster did not have {self._demand} again within {wait:g} s."
                raise RunError(
                    "resources-short", message, "Run the command again to resume, on fewer nodes if necessary."
                )
            ending = again
        return ending

    def _attempt(self, job: Job, seconds: float) -> Ending | None:
        """Returns None if the resources do not become free within `seconds`."""
        with reserved(self._ray, self._demand, seconds, self._stop) as group, ExitStack() as stack:
            if group is None:
                return None
            actors = [stack.enter_context(self._actor(group, index)) for index in range(self._demand.nodes)]
            surveys = self._surveys(actors)
            if self._shipped is None:
                self._shipped = [file for file in self._files if any(file.path in s.lacks for s in surveys)]
                for file in self._shipped:
                    self._console.say(f"Shipping {file.path} to {file.destination} on each node.")
            job = replace(job.changed(redirected(job.settings, self._shipped)), shown=self._console.findings)
            slot = Slot(self._demand.ranks, self._demand.cores_per_rank, nodes=len(actors))
            if len(actors) > 1:
                slot = replace(slot, master_addr=surveys[0].address, master_port=surveys[0].free_port)
            self._get(
                [a.start.remote(job, replace(slot, node_rank=i), self._shipped) for i, a in enumerate(actors)]
            )
            nodes = [_RemoteNode(self._ray, a, survey.address) for a, survey in zip(actors, surveys, strict=True)]
            return supervise(nodes, self._stop, self._console)

    @contextmanager
    def _actor(self, group: Any, index: int) -> Iterator[Any]:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        others = self._demand.bundle
        options = {"num_cpus": others.pop("CPU"), "num_gpus": others.pop("GPU", 0), "resources": others}
        # These are not passed in a runtime_env, because Ray would log it, including any secret keys.
        variables = {k: v for k, v in os.environ.items() if k.startswith(_FORWARDED) or k in _FORWARDED_NAMES}
        actor_class = self._ray.remote(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, index), **options
        )
        actor = actor_class(RayNode).remote(os.getcwd(), variables)
        try:
            yield actor
        finally:
            with suppress(self._ray.exceptions.RayError):  # the actor is lost, which was already reported
                self._ray.get(actor.close.remote())

    def _surveys(self, actors: Sequence[Any]) -> list[Survey]:
        with _marker_near(self._folder) as marker:
            surveys: list[Survey] = self._get([actor.survey.remote(marker, self._files) for actor in actors])
        for survey in surveys:
            if survey.version != __version__:
                raise InputError("bad-cluster", f"Node {survey.address} has vlm-grpo {survey.version}.", _INSTALL)
            if not survey.sees_run_folder:
                message = f"Node {survey.address} does not see the same run folder as this machine."
                fix = "Put --output_dir on a file system that this machine and every node mount at the same path."
                raise InputError("folder-not-shared", message, fix, str(self._folder))
        return surveys

    def _get(self, calls: list[Any]) -> Any:
        try:
            while self._ray.wait(calls, num_returns=len(calls), timeout=1)[1]:
                self._stop.check()
            return self._ray.get(calls)
        except self._ray.exceptions.RayError as error:
            cause = " ".join(str(error).strip().splitlines()[-1:])[:300]
            raise RunError("launch-failed", f"A node could not start its ranks ({cause}).", _INSTALL) from error

    def _last_start_time(self) -> int | None:
        """When a run last started in the folder. A run writes config.yaml when it takes over the folder."""
        written = self._folder and self._folder / "config.yaml"
        return written.stat().st_mtime_ns if written and written.exists() else None

    def _resume_settings(self) -> dict[str, Any]:
        assert self._folder
        named = self._settings.resume_from_checkpoint
        is_only_source = isinstance(named, str) and not any(self._folder.glob("checkpoint-*"))
        return {"overwrite_output_dir": False, "resume_from_checkpoint": named if is_only_source else True}

    def _wait_for_the_folder(self) -> None:
        """Wait for the folder's lock. Ranks that outlive their actor save a checkpoint before they exit."""
        deadline = time.monotonic() + self._settings.ddp_timeout
        while self._folder and (lock := self._folder / ".lock").exists() and time.monotonic() < deadline:
            self._stop.check()
            with suppress(Timeout), FileLock(lock, timeout=1):
                return


class _RemoteNode:
    def __init__(self, ray: Any, actor: Any, address: str) -> None:
        self._ray, self._actor, self._address = ray, actor, address

    def state(self) -> NodeState:
        try:
            state, printed = self._ray.get(self._actor.state.remote())
        except self._ray.exceptions.RayError as error:
            message = f"The worker on node {self._address} was lost ({describe(error, 200)})."
            return NodeState([], True, Finding("error", "rank-lost", message, "Run the command again to resume."))
        print(printed, end="", file=sys.stderr, flush=True)
        return state

    def stop(self) -> None:
        self._actor.stop.remote()

    def kill(self) -> None:
        self._actor.kill.remote()


@contextmanager
def _marker_near(folder: Path | None) -> Iterator[str | None]:
    """Yields a file that a node sees only if it shares the folder's file system. The folder need not exist."""
    nearest = next(path for path in (folder, *folder.parents) if path.is_dir()) if folder else None
    if nearest is None or not os.access(nearest, os.W_OK):  # the ranks report an unusable folder
        yield None
        return
    with tempfile.NamedTemporaryFile(prefix=".vlm-grpo-", dir=nearest) as marker:
        yield marker.name
