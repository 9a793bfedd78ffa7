"""A world of several processes, over torch.distributed."""

import hashlib
import json
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.distributed as dist

from vlm_grpo.config.components import WorldConfig
from vlm_grpo.core import interrupts as outcomes
from vlm_grpo.core.console import Console
from vlm_grpo.core.findings import Failure, RunError, describe
from vlm_grpo.core.interrupts import Interrupted, as_failure
from vlm_grpo.distributed.watchdog import Verdict, Watchdog, silence_limit
from vlm_grpo.distributed.world import World
from vlm_grpo.models.device import choose_device

# A collective may wait for as long as another rank makes progress. The watchdog ends a stalled run.
_NO_TIMEOUT = timedelta(days=7)
_MIN_JOIN_SECONDS = 300  # some ranks take much longer than others to import torch
_MIN_CONNECT_SECONDS = 300
# NCCL chooses its algorithm by a message's size, and connects each algorithm when it is first used.
_FIRST_ALL_REDUCE_SIZES = (1, 1 << 24)


class ProcessGroupWorld(World):
    def __init__(self, device: torch.device, timeout: float, console: Console) -> None:
        self._device, self._timeout, self._console = device, timeout, console
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        # Control messages use their own process group on the host, separate from the engines' collectives.
        self._control = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=_NO_TIMEOUT))
        self._shared_cause: BaseException | None = None
        job = torch.tensor(secrets.randbits(62))  # a restarted job may reuse the previous job's store
        dist.broadcast(job, 0, group=self._control)

        def connect() -> Any:
            address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            client = dist.TCPStore(*address, timeout=timedelta(seconds=silence_limit(timeout)))
            return dist.PrefixStore(f"vlm-grpo/{int(job)}", client)

        self.watchdog = Watchdog(connect, self.rank, self.size, timeout, console.abandon)
        self._posts = connect()
        dist.barrier(self._control)
        self.watchdog.start()

    def gather(self, value: Any) -> list[Any]:
        message = json.dumps(value).encode()
        digest = int.from_bytes(hashlib.sha256(message).digest()[:7])
        longest, highest, lowest = self._all_reduce(torch.tensor([len(message), digest, -digest]), "max")
        if highest == -lowest:  # usually all ranks have the same value, which then need not be sent
            return [json.loads(message) for _ in range(self.size)]
        return [json.loads(padded) for padded in self._gather_bytes(message, longest)]

    def reduce(self, values: Sequence[float], operation: Literal["sum", "max"] = "sum") -> list[float]:
        return self._all_reduce(torch.tensor(values, dtype=torch.float64), operation)

    def exchange(self, messages: Mapping[int, bytes]) -> dict[int, bytes]:
        others = [b"" if rank == self.rank else messages.get(rank, b"") for rank in range(self.size)]
        sizes, expected = torch.tensor([len(one) for one in others]), torch.empty(self.size, dtype=torch.int64)
        self._finish(dist.all_to_all_single(expected, sizes, group=self._control, async_op=True))
        sent = torch.from_numpy(np.frombuffer(bytearray().join(others), np.uint8))
        received, splits = torch.empty(int(expected.sum()), dtype=torch.uint8), expected.tolist()
        self._finish(dist.all_to_all_single(received, sent, splits, sizes.tolist(), self._control, async_op=True))
        found = {rank: part.numpy().tobytes() for rank, part in enumerate(received.split(splits)) if len(part)}
        return found | ({self.rank: messages[self.rank]} if self.rank in messages else {})

    def post(self, key: str, value: Any) -> None:
        self._posts.set(key, json.dumps(value))

    def take(self, keys: Sequence[str]) -> list[Any] | None:
        if keys and not self._posts.check(list(keys)):
            return None
        values = [json.loads(self._posts.get(key)) for key in keys]
        for key in keys:
            self._posts.delete_key(key)
        return values

    def run_and_gather(self, work: Callable[[], Any]) -> list[Any]:
        own: Verdict | None = None
        try:
            outcome = {"value": work()}
        except (Failure, Interrupted) as cause:
            if cause is self.watchdog.verdict:
                raise
            own, outcome = cause, {"cause": outcomes.to_json(cause)}
        found = self.gather(outcome)
        if failed := [rank for rank, one in enumerate(found) if "cause" in one]:
            first = own if own and failed[0] == self.rank else outcomes.from_json(found[failed[0]]["cause"])
            self._shared_cause = first
            raise first
        return [one["value"] for one in found]

    def raised_on_all_ranks(self, cause: BaseException) -> bool:
        return cause is self._shared_cause or self.size == 1

    def connect_devices(self) -> None:
        self.announce("connecting devices")
        limit = max(_MIN_CONNECT_SECONDS, self._timeout / 6)
        # A collective that hangs cannot be interrupted.
        timer = threading.Timer(limit, self._console.abandon, [self._connect_error(f"no answer in {limit:g} s")])
        timer.start()
        try:
            for size in _FIRST_ALL_REDUCE_SIZES[:1] if self._device.type == "cpu" else _FIRST_ALL_REDUCE_SIZES:
                ones = torch.ones(size, device=self._device)
                dist.all_reduce(ones)
                if not (ones == self.size).all():
                    raise self._connect_error("the sum is wrong")
        except RuntimeError as error:
            raise self.watchdog.await_verdict() or self._connect_error(describe(error)) from error
        finally:
            timer.cancel()

    def announce(self, phase: str) -> None:
        self.tick()
        self.watchdog.announce(phase)

    @contextmanager
    def using_disk(self) -> Iterator[None]:
        self.watchdog.set_disk_user(self.rank)
        try:
            yield
        finally:
            self.watchdog.set_disk_user(None)

    def tick(self) -> None:
        self.watchdog.ticks += 1
        if self.watchdog.verdict:
            raise self.watchdog.verdict

    def _connect_error(self, problem: str) -> RunError:
        message = (
            f"The rendezvous succeeded, but the first all-reduce failed on rank {self.rank}, "
            f"device {self._device} ({problem})."
        )
        fix = (
            "Set NCCL_DEBUG=INFO to see the transport. Set NCCL_SOCKET_IFNAME to the network interface, or try "
            "NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1. If you use a container, start it with --shm-size 16g."
        )
        return RunError("nccl-failed", message, fix)

    def _all_reduce(self, values: torch.Tensor, operation: str) -> list[Any]:
        self.tick()
        kind = getattr(dist.ReduceOp, operation.upper())
        self._finish(dist.all_reduce(values, kind, group=self._control, async_op=True))
        return values.tolist()

    def _gather_bytes(self, own: bytes, length: int) -> list[bytes]:
        parts = list(torch.empty(self.size, length, dtype=torch.uint8))
        padded = torch.frombuffer(bytearray(own.ljust(length)), dtype=torch.uint8)
        self._finish(dist.all_gather(parts, padded, group=self._control, async_op=True))
        return [part.numpy().tobytes() for part in parts]

    def _finish(self, work: Any) -> None:
        """Waits for a collective, or until the watchdog finds that another rank has failed."""
        done = threading.Event()
        work.get_future().add_done_callback(lambda _: done.set())
        self.watchdog.is_waiting = True
        while not done.wait(0.2):
            if self.watchdog.verdict:
                raise self.watchdog.verdict
        self.watchdog.is_waiting = False
        work.wait()


def wait_without_limit(group: Any) -> None:
    """Removes torch's default timeout from a process group that a library created."""
    dist.distributed_c10d._set_pg_timeout(_NO_TIMEOUT, group)


def backend_for(device: torch.device) -> str:
    return (
        "gloo" if device.type == "cpu" else f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    )


@contextmanager
def joined_process_group(config: WorldConfig, console: Console) -> Iterator[World]:
    owns_group, device = not dist.is_initialized(), choose_device(config.device)
    if owns_group:
        _join(device, config.ddp_timeout)
    world = ProcessGroupWorld(device, config.ddp_timeout, console)
    console.on_progress = world.tick
    try:
        yield world
        world.barrier()
    except BaseException as error:
        if threading.current_thread() is threading.main_thread():
            # torchrun sends SIGTERM before this rank has reported its error.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A dead rank causes a backend error, which names neither the rank nor its phase.
        verdict = world.watchdog.await_verdict() if isinstance(error, RuntimeError) else None
        world.watchdog.leave(verdict or _as_verdict(error, world.rank))
        if verdict:
            raise verdict from error
        raise
    finally:
        console.on_progress = lambda: None
    world.watchdog.stop()
    if owns_group:
        dist.destroy_process_group()


def _join(device: torch.device, timeout: float) -> None:
    master = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    try:
        wait = timedelta(seconds=max(timeout, _MIN_JOIN_SECONDS))
        store, rank, size = next(dist.rendezvous("env://", timeout=wait))
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        store.set(f"here/{rank}", "")
        store.wait([f"here/{other}" for other in range(size)], wait)
        dist.init_process_group(backend_for(device), store=store, rank=rank, world_size=size, timeout=_NO_TIMEOUT)
    except (RuntimeError, ValueError) as error:
        fix = (
            "Start every node with the same master address and node count. "
            "`vlm-grpo env --help` shows how to test the connection."
        )
        raise RunError(
            "rendezvous-failed", f"The rendezvous of the ranks at {master} failed ({describe(error)}).", fix
        ) from error


def _as_verdict(error: BaseException, rank: int) -> Verdict:
    if isinstance(error, (Failure, Interrupted)):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(signal.SIGINT)
    message = f"Rank {rank} crashed ({describe(error)})."
    return as_failure(error) or RunError("rank-crashed", message, "See the traceback in that rank's log.")
