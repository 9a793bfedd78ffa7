"""Sends weights to servers over NCCL. Each server has its own group, so the others outlive its failure."""

import socket
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from multiprocessing.pool import ThreadPool
from queue import Queue
from typing import Any
from urllib.parse import urlsplit

import torch
from torch import Tensor
from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

from vlm_grpo.generation.vllm.remote import Remote, RemoteError
from vlm_grpo.generation.vllm.weights import Stream
from vlm_grpo.models.device import use_in_this_thread

Layout = list[ParamMeta]
SYNC_ERRORS = (RemoteError, RuntimeError, OSError)
BUCKET_BYTES = 256 << 20  # vLLM keeps two buckets in flight, on the sender and on the server


def layout_of(stream: Stream) -> Layout:
    return [ParamMeta(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in stream]


def send_to_all(
    transfers: Sequence["Transfer"], stream: Stream, layout: Layout, label: str
) -> list[Exception | None]:
    """Reads the stream once, and sends it to all servers at the same time. Returns each one's error."""
    queues: list[Queue[tuple[str, Tensor] | None]] = [Queue(maxsize=2) for _ in transfers]

    def send(transfer: Transfer, queue: Queue[Any]) -> Exception | None:
        own = iter(queue.get, None)
        try:
            transfer.send(own, layout, label)
        except SYNC_ERRORS as error:
            return error
        finally:
            deque(own, maxlen=0)
        return None

    with ThreadPool(max(1, len(transfers))) as threads:
        sending = threads.starmap_async(send, zip(transfers, queues, strict=True), chunksize=1)
        try:
            for item in stream:
                for queue in queues:
                    queue.put(item)
        finally:
            for queue in queues:
                queue.put(None)
        return sending.get()


class _Source(WeightSource):
    def __init__(self) -> None:
        self.stream: Stream = iter(())

    @cached_property
    def metadata(self) -> Layout:
        return []

    def iter_full(self) -> Stream:
        return self.stream


class Transfer:
    """The last four methods are the client interface that vLLM's sender calls."""

    def __init__(self, server: Remote, device: torch.device) -> None:
        self._server, self._device, self._source, self._label = server, device, _Source(), ""
        address, port = _rendezvous_address(server.url)
        size = 1 + server.get("/get_world_size")["world_size"]
        init_info = NCCLTrainerInitInfo(address, port, size, packed_buffer_size_bytes=BUCKET_BYTES, rank=0)
        use_in_this_thread(self._device)
        self._sender = WeightTransferTrainerFactory.trainer_init(init_info, client=self, source=self._source)

    def send(self, stream: Stream, layout: Layout, label: str) -> None:
        self._source.stream, self._source.metadata, self._label = stream, layout, label
        use_in_this_thread(self._device)
        self._sender.send_weights()

    def close(self) -> None:
        self._sender.shutdown()
        with suppress(RemoteError):  # a server that is gone has nothing to release
            self._server.post("/shutdown_weight_transfer_engine", timeout=10)

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._server.post("/init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        try:
            self._server.post("/start_weight_update")
        except RemoteError:
            # A trainer that was killed may have left an update open. This call fails too, but closes the update.
            with suppress(RemoteError):
                self._server.post("/finish_weight_update")
            self._server.post("/start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        try:
            self._server.post("/update_weights", {"update_info": update_info})
        except RemoteError:
            # This runs concurrently with the broadcast, which would wait forever for a dead server.
            if group := self._sender.model_update_group:
                group.destroy()
            raise

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._server.post("/finish_weight_update", {"weight_version": weight_version or self._label})


def _rendezvous_address(url: str) -> tuple[str, int]:
    """A free port on the address from which this machine reaches the server (loopback for a local server)."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((urlsplit(url).hostname, 9))  # for a datagram socket this only looks up the route
        address = route.getsockname()[0]
    with socket.create_server((address, 0)) as listener:
        return address, listener.getsockname()[1]
